"""Sending a recording's requests again, and comparing the replies with the recorded ones."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from worldsvc.client.connection import Connection, Message
from worldsvc.client.decoding import decode_frames
from worldsvc.client.recording import INPUT, OUTPUT, TABLE
from worldsvc.client.recording.cells import CellReader
from worldsvc.protocol.errors import ServiceError, one_line

_FIELDS = {
    "open": ("model", "mode", "seed", "prompt"),
    "step": ("prompt", "format", "outputs", "control"),
    "reset": ("seed", "prompt"),
    **dict.fromkeys(("mark", "unmark", "rewind"), ("mark",)),
}


class ReplayError(Exception):
    """The rest of the recording cannot be replayed."""


@dataclass
class Differences:
    """Of one output, with an entry for each step. If a step's shapes differ, its largest difference is infinite."""

    lines: list[int] = field(default_factory=list)  # Of the table.
    largest: list[float] = field(default_factory=list)
    means: list[float] = field(default_factory=list)

    def add(self, line: int, recorded: Any, replayed: Any) -> None:
        recorded, replayed = np.asarray(recorded), np.asarray(replayed)
        if recorded.shape == replayed.shape and {recorded.dtype.kind, replayed.dtype.kind} <= set("biuf"):
            gaps = np.abs(np.subtract(recorded, replayed, dtype=np.float64))
        else:
            gaps = np.array(0 if np.array_equal(recorded, replayed) else np.inf)
        self.lines.append(line)
        self.largest.append(float(gaps.max(initial=0)))
        self.means.append(float(gaps.sum() / max(gaps.size, 1)))

    def first_beyond(self, tolerance: float) -> int | None:
        return next((line for line, gap in zip(self.lines, self.largest, strict=True) if not gap <= tolerance), None)


@dataclass
class Report:
    outputs: dict[str, Differences] = field(default_factory=lambda: defaultdict(Differences))
    milliseconds: list[tuple[float, float]] = field(default_factory=list)  # Of each step: then, and now.
    problem: str = ""  # Why it ended before the recording did.

    @property
    def median_milliseconds(self) -> list[float]:
        return [statistics.median(each) for each in zip(*self.milliseconds, strict=True)]


class Replay:
    """`model` takes the place of the recorded one."""

    def __init__(self, connection: Connection, folder: Path, model: str | None) -> None:
        self._connection = connection
        self._folder = folder
        self._model = model
        self._session: str | None = None
        self._next_step = 0
        self._report = Report()

    async def run(self) -> Report:
        try:
            with CellReader(self._folder) as cells:
                for line, row in self._rows(cells):
                    await self._replay(line, row)
        except ReplayError as error:
            self._report.problem = str(error)
        finally:
            if self._session is not None:
                with suppress(ServiceError, ConnectionError):
                    await self._connection.request("close", session=self._session)
        return self._report

    def _rows(self, cells: CellReader) -> Iterator[tuple[int, Message]]:
        """A table that pandas has saved again has null for what a row lacks, and 3.0 for 3."""
        place = TABLE
        try:
            with (self._folder / TABLE).open(encoding="utf-8-sig") as table:
                for line, text in enumerate(table, start=1):
                    place = f"line {line} of {TABLE}"
                    if text.strip():
                        yield line, {name: value for name, value in cells.row(text).items() if value is not None}
        except Exception as error:  # The video's decoder has errors of its own.
            raise ReplayError(f"{place} cannot be read: {one_line(error)}") from error

    async def _replay(self, line: int, row: Message) -> None:
        kind = str(row.get("request"))
        if kind not in _FIELDS or (kind == "open") != (self._session is None):
            raise ReplayError(f"line {line} of {TABLE} is not a request that can come there; the first must be `open`")
        if kind == "step" and row.get("index") != self._next_step:
            gap = f"line {line} has step {row.get('index')}, where {self._next_step} is next"
            raise ReplayError(f"{gap}: the recording lacks steps, as after a timeout or a slow reader of a stream")
        try:
            reply = await self._connection.request(kind, **self._fields(kind, row))
        except (ServiceError, TypeError, ValueError) as error:
            raise ReplayError(f"line {line} was refused: {error}") from error
        self._session = reply["session"]
        self._next_step = reply["index"] + 1 if kind == "step" else reply["next_step"]
        if kind == "step":
            self._compare(line, row, reply)

    def _fields(self, kind: str, row: Message) -> Message:
        fields: Message = {name: row[name] for name in _FIELDS[kind] if name in row} | {"session": self._session}
        if inputs := _columns(row, INPUT):
            fields["inputs"] = inputs
        if "seed" in fields:
            fields["seed"] = int(fields["seed"])
        if "control" in fields:  # Nothing waits for this step.
            fields["control"] = dict(fields["control"], deadline=None)
        if kind == "open" and self._model is not None:
            fields["model"] = self._model
        return fields | ({"step": self._next_step} if kind == "step" else {})

    def _compare(self, line: int, row: Message, chunk: Message) -> None:
        for name, recorded in _columns(row, OUTPUT).items():
            replayed = chunk["outputs"].get(name)
            is_video = name == "frames" and replayed is not None
            self._report.outputs[name].add(line, recorded, decode_frames(replayed) if is_video else replayed)
        self._report.milliseconds.append((row.get("total_ms", np.nan), chunk["timing"]["total_ms"]))


def _columns(row: Message, prefix: str) -> Message:
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
