"""Streams and events. Values are computed at the launch; only the time at which they would be ready is simulated."""

import sys
import threading
import time
import weakref
from pathlib import Path
from types import FrameType
from typing import ClassVar, Self

import torch

from testkit.simulated_gpu.report import Counters

_NOT_CALLERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent), "contextlib.py")


class _OfThread(threading.local):
    stream: "Stream | None" = None
    is_capturing = False
    transferred_bytes = 0


class Clock:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.thread = _OfThread()
        self.streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self.longest_lead_seconds = 0.0
        Stream.clock = Event.clock = self
        self.default_stream = Stream()

    @property
    def stream(self) -> "Stream":
        return self.thread.stream or self.default_stream

    def launch(self, seconds: float) -> None:
        now = time.perf_counter()
        stream = self.stream
        stream.busy_until = max(stream.busy_until, now) + seconds
        self.longest_lead_seconds = max(self.longest_lead_seconds, stream.busy_until - now)

    def wait_until(self, moment: float, cause: str) -> None:
        if self.thread.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self._counters.synchronisations[f"{cause} at {caller()}"] += 1
        time.sleep(max(moment - time.perf_counter(), 0))

    def drain_stream(self, cause: str) -> None:
        self.wait_until(self.stream.busy_until, cause)

    def drain_device(self) -> None:
        self.wait_until(max(stream.busy_until for stream in self.streams), "device")


class Stream:
    clock: ClassVar[Clock]
    device = torch.device("cuda", 0)

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.busy_until = 0.0
        self._outer: list[Stream | None] = []
        self.clock.streams.add(self)

    def __enter__(self) -> Self:
        self._outer.append(self.clock.thread.stream)
        self.clock.thread.stream = self
        return self

    def __exit__(self, *error: object) -> None:
        self.clock.thread.stream = self._outer.pop()

    def query(self) -> bool:
        return time.perf_counter() >= self.busy_until

    def synchronize(self) -> None:
        self.clock.wait_until(self.busy_until, "stream")

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        self.busy_until = max(self.busy_until, event.moment)

    def wait_stream(self, other: "Stream") -> None:
        self.busy_until = max(self.busy_until, other.busy_until)


class Event:
    clock: ClassVar[Clock]

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._has_timing = enable_timing
        self.moment = 0.0  # At which the device reaches it. One that was never recorded counts as reached.

    def record(self, stream: Stream | None = None) -> None:
        self.moment = max((stream or self.clock.stream).busy_until, time.perf_counter())

    def query(self) -> bool:
        return time.perf_counter() >= self.moment

    def synchronize(self) -> None:
        self.clock.wait_until(self.moment, "event")

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self.clock.stream).wait_event(self)

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        if not (self._has_timing and end._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.moment and end.moment):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.moment - self.moment)


def caller() -> str:
    """The nearest line outside torch and this package, as `folder/file.py:12`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not any(part in file for part in _NOT_CALLERS):
            return f"{'/'.join(file.split('/')[-2:])}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"
