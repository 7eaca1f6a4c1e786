"""The server's record of a session. Its tensors are in a worker."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from worldsvc.protocol.description import Description, Mode
from worldsvc.protocol.errors import ServiceError


@dataclass(frozen=True)
class Result:
    """What one step gave."""

    index: int
    epoch: int
    prompt: str
    input: int | None  # The number of the newest input that it reflects.
    dropped_inputs: int
    first_frame: int  # How many frames the earlier steps gave.
    outputs: dict[str, Any]
    performance: dict[str, Any]

    @property
    def timing(self) -> dict[str, float]:
        """Milliseconds by stage."""
        stages = {f"{stage['name']}_ms": stage["execution_time_ms"] for stage in self.performance["stages"]}
        return stages | {"total_ms": self.performance["total_duration_ms"]}


Listener: TypeAlias = Callable[[Result | ServiceError], None]  # It must not block.


@dataclass(eq=False)
class Session:
    id: str
    model: Description
    mode_name: str
    start: Mapping[str, Any]  # Kept so that a reset can go back to it.
    seed: int | None = None
    prompt: str = ""
    epoch: int = 0  # How often it has been reset.
    steps: int = 0
    frames: int = 0
    dropped_inputs: int = 0
    last: Result | None = None  # Kept so that a repeated step can be answered again.
    last_token: str | None = None
    created_at: float = field(default_factory=time.time)
    ended: ServiceError | None = None  # Why it cannot go on. Whoever uses it next is told.
    was_reset: bool = False  # A robot asked for its end, so its id may start afresh without a word.
    stream: object | None = None  # What steps it, while it streams.
    listeners: set[Listener] = field(default_factory=set)
    # The worker's name for it, never reused, so that a late request cannot reach a successor with the same id.
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def mode(self) -> Mode:
        return self.model.modes[self.mode_name]

    @property
    def server_nbytes(self) -> int:
        """The arrays that this record keeps: the start inputs, and the last reply."""
        kept = [*self.start.values(), *(self.last.outputs.values() if self.last else ())]
        return sum(value.nbytes for value in kept if isinstance(value, np.ndarray))

    def announce(self, event: Result | ServiceError) -> None:
        for listener in list(self.listeners):
            listener(event)

    def end(self, reason: ServiceError) -> None:
        if self.ended is None:
            self.ended, self.last, self.start = reason, None, {}
            self.announce(reason)

    def check_alive(self) -> None:
        if self.ended is not None:  # A copy, because raising one error again and again would grow its traceback.
            raise ServiceError(self.ended.code, self.ended.message)
