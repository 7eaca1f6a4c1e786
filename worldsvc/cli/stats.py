"""`worldsvc stats`."""

import contextlib
import json
import time
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from worldsvc.cli.remote import Remote
from worldsvc.protocol.sizes import format_bytes


def print_stats(server: Remote, watch: bool, as_json: bool) -> None:
    def current() -> Group | Text:
        stats = server.ask("GET", "/stats")
        return Text(json.dumps(stats, indent=1)) if as_json else _tables(stats)

    if not watch:
        Console(soft_wrap=as_json).print(current())
        return
    with Live(current(), auto_refresh=False) as live, contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)
            live.update(current(), refresh=True)


def _tables(stats: dict[str, Any]) -> Group:
    columns = "device", "weights", "session state", "budget", "workspace", "process", "unexplained", "committed time"
    devices = Table(*columns, box=box.SIMPLE_HEAD)
    for name, device in stats["devices"].items():
        sizes = [device[key] for key in ("weights", "session_state", "budget", "workspace")]
        process = device.get("reserved", device.get("resident", 0))
        unexplained = format_bytes(device["unexplained"]) if "unexplained" in device else ""
        committed = f"{device['committed_time']:.0%}" if "committed_time" in device else ""
        devices.add_row(name, *map(format_bytes, [*sizes, process]), unexplained, committed)
    if disk := stats["disk"]:
        devices.add_row("disk", "", format_bytes(disk["session_state"]), format_bytes(disk["budget"]))
    headings = "session", "model", "tier", "steps", "bytes", "exclusive", "largest item", "late chunks"
    sessions = Table(*headings, box=box.SIMPLE_HEAD)
    sessions.columns[0].overflow = "fold"  # An id is of no use unless it is whole.
    for session in stats["sessions"]:
        sessions.add_row(
            _plain(session["id"]),
            _plain(session["model"]),
            session["tier"],
            str(session["steps"]),
            format_bytes(sum(session["nbytes"].values())),
            format_bytes(sum(session["exclusive_nbytes"].values())),
            max(session["items"], key=session["items"].get, default=""),
            str(session.get("late_chunks", "")),
        )
    warnings = [
        Text(f"  worker {worker['id']} is loading or does not answer, so its figures are stale")
        for worker in stats["workers"]
        if worker.get("stale")  # An earlier release's server does not say.
    ]
    return Group(*warnings, devices, sessions if stats["sessions"] else Text("  no sessions"))


def _plain(text: str) -> Text:
    """Clients choose ids, so neither markup nor control codes in one may reach the terminal."""
    return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in text))
