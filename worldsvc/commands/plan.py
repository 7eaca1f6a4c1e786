"""`worldsvc plan`."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from worldsvc.engine import devices
from worldsvc.engine.discovery import find_adapters
from worldsvc.protocol.errors import ServiceError, StartupError
from worldsvc.protocol.sizes import format_bytes, parse_bytes
from worldsvc.settings import Settings


def print_plan(settings: Settings, memory: str | None, prompt: str | None, as_json: bool) -> None:
    device = devices.choose_device(settings.device.partition(",")[0])
    (adapter,) = find_adapters(settings.models, settings.option)
    plans: dict[str, dict[str, Any]] = {}
    try:
        capacity = devices.capacity(device) if memory is None else parse_bytes(memory)
        for dtype in ("bfloat16", "float32") if settings.dtype == "auto" else (settings.dtype,):
            plan = adapter.plan(devices.choose_dtype(dtype, device), prompt)
            free = capacity - sum(plan.weights.values()) - plan.workspace
            plans[dtype] = dataclasses.asdict(plan) | {
                "capacity": capacity,
                "sessions": plan.session and max(free // plan.session, 0),
            }
    except (ValueError, ServiceError) as error:
        raise StartupError(str(error)) from error
    if as_json:
        print(json.dumps(plans, indent=1))
    else:
        Console().print(_table(adapter.describe().name, plans, format_bytes(capacity), prompt is None))


def _table(name: str, plans: dict[str, dict[str, Any]], capacity: str, longest_prompt: bool) -> Table:
    note = "Items need not peak together. A step's activations come on top."
    first = next(iter(plans.values()))
    if longest_prompt and "text_context" in first["items"]:
        note += " text_context is for the longest prompt; give yours with --prompt."
    table = Table(escape(name), box=box.SIMPLE_HEAD, caption=f"{note} {escape(first['note'])}", caption_justify="left")
    for dtype in plans:
        table.add_column(dtype, justify="right")

    def add(label: str, nbytes: Callable[[dict[str, Any]], int], style: str = "") -> None:
        table.add_row(label, *(format_bytes(nbytes(plan), "MiB") for plan in plans.values()), style=style)

    def add_parts(group: str, suffix: str = "") -> None:
        for part in first[group]:
            table.add_row(f"  {part}{suffix}", *(format_bytes(plan[group][part], "MiB") for plan in plans.values()))

    add("weights", lambda plan: sum(plan["weights"].values()), "bold")
    add_parts("weights")
    if not any(plan["session"] for plan in plans.values()):
        table.caption = "This model has no sessions. A job's activations come on top."
        return table
    add("attention workspace", lambda plan: plan["workspace"], "bold")
    add("one session, at its peak", lambda plan: plan["session"], "bold")
    add_parts("items")
    add_parts("units", " (for scale)")
    add_parts("on_request", " (on request)")
    table.add_row(f"sessions that fit in {capacity}", *(str(plan["sessions"]) for plan in plans.values()), style="bold")
    return table
