"""Writing down a session's requests and their replies, on a thread of its own, so that no robot waits for it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from worldsvc.client.decoding import Frames, decode_frames
from worldsvc.client.recording import FRAMES, INPUT, OUTPUT, TABLE
from worldsvc.client.recording.cells import CellWriter
from worldsvc.protocol.codec import unpack

_Message: TypeAlias = dict[str, Any]

_CHANGES = ("open", "step", "reset", "mark", "unmark", "rewind")  # A new prompt shows in the step that it applies to.
_SENT_FIELDS = ("seed", "prompt", "mark", "format", "outputs", "control")


def make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty, and a recording needs a folder of its own")


class Recorder:
    """It is given requests as they were sent, so the caller may change its arrays afterwards."""

    def __init__(self, folder: Path, fps: float, inputs: dict[str, _Message]) -> None:
        self._fields = inputs
        self._cells = CellWriter(folder, fps)
        self._table = (folder / TABLE).open("w", buffering=1, encoding="utf-8")
        self._writer = ThreadPoolExecutor(1, "worldsvc recorder")
        self._failure: Exception | None = None
        self._started = time.perf_counter()
        self._pushed: dict[int | None, _Message] = {}  # A stream's inputs, by their numbers.
        self._parts: list[Frames] = []  # Of a chunk that comes in parts.

    def note_reply(self, request: bytes, reply: _Message) -> None:
        self._later(self._write_reply, request, reply, time.perf_counter())

    def note_push(self, request: bytes) -> None:
        self._later(self._keep_push, request)

    def note_streamed(self, chunk: _Message) -> None:
        self._later(self._write_streamed, chunk, time.perf_counter())

    def close(self) -> None:
        """Waits until all is written. Raises what has kept any of it from being written."""
        self._writer.shutdown()
        with self._table:
            self._cells.close()
        if self._failure is not None:
            raise self._failure

    def _later(self, write: Callable[..., None], *arguments: object) -> None:
        def unless_failed() -> None:
            try:
                if self._failure is None:
                    write(*arguments)
            except Exception as error:  # The episode goes on, and `close` tells.
                self._failure = error

        self._writer.submit(unless_failed)

    def _write_reply(self, data: bytes, reply: _Message, at: float) -> None:
        request = unpack(data, trusted=True)
        if request["type"] == "stream":
            self._pushed = {None: {"format": request["format"]}}
        elif request["type"] in _CHANGES:
            self._write(request, reply, at)

    def _keep_push(self, data: bytes) -> None:
        request = unpack(data, trusted=True)
        self._pushed[request["input"]] = self._pushed[None] | {"inputs": request["inputs"]}

    def _write_streamed(self, chunk: _Message, at: float) -> None:
        """A stream's chunk is written as the step that would give it."""
        if "frames" in chunk["outputs"]:
            self._parts = [*(self._parts if chunk["offset"] else ()), decode_frames(chunk["outputs"]["frames"])]
            chunk = chunk | {"outputs": chunk["outputs"] | {"frames": np.concatenate(self._parts)}}
        if chunk["partial"] or not self._pushed:
            return
        number = chunk["input"]
        request = self._pushed.get(number, self._pushed[None])
        self._write(request | {"type": "step"}, chunk, at)
        if number is not None:
            self._pushed = {other: each for other, each in self._pushed.items() if other is None or other > number}
            self._pushed[number] = request | {"inputs": self._held(request.get("inputs", {}))}

    def _held(self, inputs: _Message) -> _Message:
        """A stream goes on with the last row of a control that was given for each frame."""
        return {name: value[-1] if _has_rows(value, self._fields[name]) else value for name, value in inputs.items()}

    def _write(self, request: _Message, reply: _Message, at: float) -> None:
        row = {"request": request["type"], "seconds": at - self._started}
        row |= {name: request[name] for name in _SENT_FIELDS if name in request}
        if request["type"] == "open":
            row |= {"model": reply["model"], "mode": reply["mode"]}
        row |= {"index": reply.get("index", reply.get("next_step")), "prompt": reply["prompt"]}
        inputs = {name: value for name, value in request.get("inputs", {}).items() if name != "prompt"}
        row |= {INPUT + name: self._input_cell(name, value) for name, value in inputs.items()}
        for name, value in reply.get("outputs", {}).items():
            row[OUTPUT + name] = self._cells.add_frames(FRAMES, decode_frames(value)) if name == "frames" else value
        self._table.write(self._cells.line(row | reply.get("timing", {})))

    def _input_cell(self, name: str, value: Any) -> Any:
        """A camera's plain RGB frames go into a video of that camera and size."""
        is_rgb = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim >= 3 and value.shape[-1] == 3
        if not is_rgb or self._fields.get(name, {}).get("kind") != "frames":
            return value
        height, width = value.shape[-3:-1]
        file = f"camera-{list(self._fields).index(name)}-{width}x{height}.mp4"
        return self._cells.add_frames(file, value.reshape(-1, height, width, 3))


def _has_rows(value: Any, field: _Message) -> bool:
    """Rows of keys may be lists of names, of unequal length."""
    axes = 0
    while isinstance(value, list) and value:
        axes += 1
        value = value[0]
    return field["per_frame"] and axes + np.ndim(value) > len(field["shape"])
