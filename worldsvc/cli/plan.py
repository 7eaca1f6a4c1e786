"""`worldsvc plan`: what fits in memory and in time, from the configuration alone."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from worldsvc.cli import plan_time
from worldsvc.diffusion.acceleration import can_use_fp8
from worldsvc.protocol.errors import ServiceError, StartupError
from worldsvc.protocol.sizes import format_bytes, parse_bytes
from worldsvc.sdk.adapter import Adapter
from worldsvc.settings import Settings
from worldsvc.worker import devices
from worldsvc.worker.models import flags
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.sizing import PlannedModel, Sizing


def print_plan(
    settings: Settings, memory: str | None, prompt: str | None, as_json: bool, tflops: float | None = None
) -> None:
    settings = settings.model_copy(update={"parallel": {}})  # The plan is for one device, whatever a variable says.
    if tflops is not None and not 0 < tflops < math.inf:
        raise StartupError(f"--tflops: expected a positive number; got {tflops:g}")
    try:
        device = _this_device(settings) if memory is None else _described_device(settings, parse_bytes(memory))
        (adapter,) = find_adapters(settings.models, settings.option)
        dtypes = ("bfloat16", "float32") if settings.dtype == "auto" else (settings.dtype,)
        _check_flags(adapter, device, settings)
        plans = {dtype: _plan(adapter, getattr(torch, dtype), prompt, device, settings) for dtype in dtypes}
        for dtype, plan in plans.items():
            time = _plan_time(adapter, getattr(torch, dtype), device, settings, tflops)
            plan |= dataclasses.asdict(time) | {"streams": time.streams(plan["sessions"])}
    except (ValueError, ServiceError) as error:
        raise StartupError(str(error)) from error
    if as_json:
        print(json.dumps(plans, indent=1))
    else:
        Console().print(_table(adapter.describe().name, plans, format_bytes(device.capacity), prompt is None))


class _Device(NamedTuple):
    capacity: int
    usable: int
    is_gpu: bool
    has_fp8: bool
    at_hand: torch.device | None = None  # None if it is only described.


def _this_device(settings: Settings) -> _Device:
    device = devices.choose_device(settings.device.partition(",")[0])
    capacity = devices.capacity(device)
    is_gpu = device.type == "cuda"
    # Plan for the whole card: what runs on it now may be the server that is about to be replaced.
    usable = capacity - devices.CUDA_CONTEXT_BYTES if is_gpu else devices.room(device)
    return _Device(capacity, usable, is_gpu, can_use_fp8(device, torch.bfloat16), device)


def _described_device(settings: Settings, capacity: int) -> _Device:
    """The device that --memory describes. A GPU is assumed to support FP8."""
    kind = re.split("[:,]", settings.device)[0]
    if kind not in ("auto", "cpu", "cuda"):
        raise StartupError(f"--device {settings.device}: expected auto, cpu, cuda or cuda:N")
    is_gpu = kind != "cpu"
    usable = capacity - devices.CUDA_CONTEXT_BYTES if is_gpu else capacity
    return _Device(capacity, usable, is_gpu, has_fp8=is_gpu)


def _check_flags(adapter: Adapter, device: _Device, settings: Settings) -> None:
    """Only --offload and --fp8 are this command's flags. Variables for the server's other flags do not concern it."""
    given = Settings(offload=settings.offload, fp8=settings.fp8)
    if not (given.fp8 or given.asks_for_offload):
        return
    name = adapter.describe().name
    has_fp8 = device.has_fp8 and settings.dtype in ("auto", "bfloat16")
    flags.check_device(given, [name], torch.device("cuda" if device.is_gpu else "cpu"), has_fp8)
    model = PlannedModel(adapter, torch.bfloat16, adapter.plan(torch.bfloat16))
    if model.outline is None:
        flag = "--fp8" if given.fp8 else f"--offload {given.offload}"
        raise flags.refusal(flag, name, "its adapter has no outline(), from which the effect would be planned")
    flags.check_outlines(given, [name], [model])


def _plan(
    adapter: Adapter, dtype: torch.dtype, prompt: str | None, device: _Device, settings: Settings
) -> dict[str, Any]:
    """A server cannot know its prompts beforehand, so the budget always allows for the longest prompt."""
    longest = PlannedModel(adapter, dtype, adapter.plan(dtype))
    plan = longest.plan if prompt is None else adapter.plan(dtype, prompt)
    sizing = Sizing([longest], device.usable, device.is_gpu, device.has_fp8, settings).resolve_offload()
    return dataclasses.asdict(plan) | {
        "capacity": device.capacity,
        "offload": sizing.settings.offload,
        "weights_on_device": sizing.weights_while_serving,
        "working": sizing.working - plan.workspace,
        "budget": sizing.budget,
        "sessions": sizing.budget // plan.session if plan.session else 0,
    }


def _plan_time(
    adapter: Adapter, dtype: torch.dtype, device: _Device, settings: Settings, tflops: float | None
) -> plan_time.TimePlan:
    at_hand = device.at_hand
    is_small = adapter.built_in is not None and adapter.flops_per_second() is None
    if is_small and at_hand and dtype == devices.choose_dtype(settings.dtype, at_hand):
        return plan_time.measure(adapter, dtype, at_hand)
    return plan_time.estimate(adapter, dtype, device.is_gpu, tflops)


def _table(name: str, plans: dict[str, dict[str, Any]], capacity: str, longest_prompt: bool) -> Table:
    note = "Items need not peak together."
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
    if any(plan["weights_on_device"] != sum(plan["weights"].values()) for plan in plans.values()):
        add("weights that stay on the device", lambda plan: plan["weights_on_device"], "bold")
        table.add_row("  with --offload", *(plan["offload"] for plan in plans.values()))
    if first["working"]:
        add("working memory", lambda plan: plan["working"], "bold")
    if not any(plan["session"] for plan in plans.values()):
        rest = "Larger jobs than the default need more." if first["working"] else "A job's activations come on top."
        table.caption = f"This model has no sessions. {rest}"
        return table
    add("attention workspace", lambda plan: plan["workspace"], "bold")
    add("one session, at its peak", lambda plan: plan["session"], "bold")
    add_parts("items")
    add_parts("units", " (for scale)")
    add_parts("on_request", " (on request)")
    add("budget for sessions", lambda plan: plan["budget"], "bold")
    table.add_row(f"sessions that fit in {capacity}", *(str(plan["sessions"]) for plan in plans.values()), style="bold")
    _add_streams(table, list(plans.values()))
    return table


def _add_streams(table: Table, plans: list[dict[str, Any]]) -> None:
    def cells(key: str, form: str) -> list[str]:
        return ["not known" if plan[key] is None else format(plan[key], form) for plan in plans]

    table.add_row("streams in real time", *cells("streams", "d"), style="bold")
    if any(plan["stream_time"] for plan in plans):
        table.add_row("  time that one takes", *cells("stream_time", ".0%"))
    if any(plan["tflops"] for plan in plans):
        table.add_row("  estimated for --tflops", *cells("tflops", "g"))
