"""The steps whose time the server has promised. The earliest deadline runs first."""

import math
from collections.abc import Mapping
from typing import Protocol

from worldsvc.clock import Clock
from worldsvc.worker.scheduling.lane import Lane, Task

EXPECTS_NEXT_S = 0.02  # How long the device waits for the next step of a stream that is behind.


class RoomToOvertake(Protocol):
    """A step that overtakes one of the same model needs memory for a second set of activations."""

    def reserve(self, model: str) -> bool: ...

    def release(self, model: str) -> None: ...


class PromisedLanes:
    """One lane for each model, so that promised steps can still be batched."""

    def __init__(self, max_batch: int, clock: Clock, room: RoomToOvertake | None) -> None:
        self._max_batch = max_batch
        self._clock = clock
        self._room = room
        self._lanes: dict[str, Lane] = {}
        self._overtaking: set[str] = set()  # The models for which `room` has a reservation.
        # Until then no other work should begin. One slice of it may be long, and the stream would never catch up.
        self.expected_until = -math.inf

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, task: Task) -> None:
        assert task.deadline is not None
        task.due = task.deadline
        self._lanes.setdefault(task.lane, Lane(0, self._max_batch, self._clock)).add(task)

    def discard(self, task: Task) -> None:
        if task.lane in self._lanes and task in self._lanes[task.lane].tasks:
            self._lanes[task.lane].remove(task)
            self._forget_if_empty(task.lane)

    def choose(self, others: Mapping[str, Lane]) -> tuple[str, Lane]:
        """The most urgent lane. If there is no memory to overtake a step in `others`, that step must end first."""
        model = min(self._lanes, key=lambda name: min(task.due for task in self._lanes[name].tasks))
        lane = self._lanes[model]
        is_in_the_way = model in others and others[model].is_in_mid_step and not lane.is_in_mid_step
        if is_in_the_way and not self._reserve(model):
            return model, others[model]
        return model, lane

    def after_slice(self, model: str, leaving: list[Task]) -> None:
        soon = self._clock.now() + EXPECTS_NEXT_S
        for task in leaving:
            if task.has_ended:
                self.expected_until = soon if task.is_paced and task.due <= soon else -math.inf
        self._forget_if_empty(model)

    def _reserve(self, model: str) -> bool:
        if model not in self._overtaking and (self._room is None or self._room.reserve(model)):
            self._overtaking.add(model)
        return model in self._overtaking

    def _forget_if_empty(self, model: str) -> None:
        if self._lanes[model].tasks:
            return
        del self._lanes[model]
        if self._room is not None and model in self._overtaking:
            self._room.release(model)
        self._overtaking.discard(model)
