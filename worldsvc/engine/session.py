"""The server's record of a session. Its tensors are in a worker."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from worldsvc.engine.workers.process import WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.description import Description, Mode
from worldsvc.protocol.errors import ServiceError


@dataclass(frozen=True)
class Result:
    """What one step gave. With an `early_offset`, it is only some frames of a step that is still running."""

    change: str
    index: int
    epoch: int
    prompt: str
    input: int | None  # The number of the newest input that it reflects.
    input_arrived_at: float | None  # If it is a stream's first chunk to reflect that input.
    dropped_inputs: int
    first_frame: int  # How many frames the earlier steps gave.
    outputs: dict[str, Any]
    is_streamed: bool
    realtime: bool  # Whether the session's time is promised.
    early_offset: int | None = None  # How many of the chunk's frames come before these.
    performance: dict[str, Any] = field(default_factory=dict)

    @property
    def timing(self) -> dict[str, float]:
        """Milliseconds by stage."""
        if not self.performance:
            return {}
        stages = {f"{stage['name']}_ms": stage["execution_time_ms"] for stage in self.performance["stages"]}
        return stages | {"total_ms": self.performance["total_duration_ms"]}


class StreamStopped:
    """The session no longer steps by itself."""


@dataclass(frozen=True)
class InputTaken:
    """A stream's step has begun with this input."""

    number: int | None


Event: TypeAlias = Result | ServiceError | StreamStopped | InputTaken
Listener: TypeAlias = Callable[[Event], None]  # It must not block.


class TurnLock(asyncio.Lock):
    waiting = 0  # How many want it.

    async def acquire(self) -> Literal[True]:
        self.waiting += 1
        try:
            return await super().acquire()
        finally:
            self.waiting -= 1


@dataclass(eq=False)
class Session:
    metadata: SessionMetadata
    model: Description
    frames: int = 0  # How many its steps have given.
    replica: Replica | None = None  # The replica that holds it.
    moving_to: Replica | None = None  # During a move, the replica that is adopting it.
    dropped_inputs: int = 0
    late_chunks: int = 0
    failures: int = 0  # In a row.
    users: set[object] = field(default_factory=set)  # The connections that have used it, and are still there.
    unused_since: float = field(default_factory=time.monotonic)
    ended: ServiceError | None = None  # Why it cannot go on. Whoever uses it next is told.
    was_reset: bool = False  # A robot asked for its end, so its id may start afresh without an error.
    stream: object | None = None  # What steps it, while it streams.
    listeners: set[Listener] = field(default_factory=set)
    early_readers: int = 0  # How many of the listeners want frames as they are decoded.
    input_readers: int = 0  # How many want each `InputTaken`.
    turn: TurnLock = field(default_factory=TurnLock)  # Held for each request, so that they run in order.

    def __post_init__(self) -> None:
        self.id = self.metadata.id
        self.key = self.metadata.key

    @property
    def mode(self) -> Mode:
        return self.model.modes[self.metadata.mode]

    @property
    def worker(self) -> WorkerProcess | None:
        """The worker that has it, while that is up."""
        return None if self.replica is None else self.replica.worker

    def next_metadata(self, **updates: Any) -> SessionMetadata:
        """Its metadata as a new change will leave it. That becomes the session's when the worker has answered."""
        defaults = {"change": secrets.token_hex(8), "token": None, "repeatable": False}
        return self.metadata.model_copy(update=defaults | updates)

    def announce(self, event: Event) -> None:
        for listener in list(self.listeners):
            listener(event)

    def end(self, reason: ServiceError) -> None:
        if self.ended is None:
            self.ended = reason
            self.announce(reason)

    def check_alive(self) -> None:
        if self.ended is not None:  # A copy, because raising one error again and again would grow its traceback.
            raise ServiceError(self.ended.code, self.ended.message)
