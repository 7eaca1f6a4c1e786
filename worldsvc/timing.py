"""Where an operation's time went."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from worldsvc.clock import Clock, Moment


class _Lap(NamedTuple):
    """From the end of the lap before it."""

    stage: str
    end: Moment
    ends_denoising_step: bool = False
    is_replayed: bool = False
    has_turn: bool = False  # At the device.


@dataclass
class _Totals:
    until: float
    milliseconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    denoising_steps: list[float] = field(default_factory=list)
    replayed_seconds: float = 0
    device_seconds: float = 0

    def add(self, lap: _Lap) -> None:
        """A lap that the device has yet to finish counts as far as the host has come."""
        end = max(lap.end.marked if lap.end.reached is None else lap.end.reached, self.until)
        self.milliseconds[lap.stage] += 1000 * (end - self.until)
        if lap.is_replayed:
            self.replayed_seconds += end - self.until
        if lap.has_turn and lap.stage != "restore":
            self.device_seconds += end - self.until
        self.until = end
        if lap.ends_denoising_step:
            self.denoising_steps.append(self.milliseconds["denoise"] - sum(self.denoising_steps))


class Timing:
    """Milliseconds by stage, as the device spent them. Time in which other work ran counts as `queue`."""

    def __init__(self) -> None:
        self._clock = Clock()
        self._totals = _Totals(until=self._clock.now())
        self._unfinished: deque[_Lap] = deque()
        self._skipped = 0
        self._stage = "prepare"
        self._is_replayed = False
        self._has_turn = False
        self.largest_batch = 1  # The largest that this operation has been part of.

    def enter(self, stage: str) -> None:
        """Count time under `stage` from now on."""
        self._book(self._lap())
        self._stage = stage

    def end_denoising_step(self, skipped: bool = False) -> None:
        self._skipped += skipped
        self._book(self._lap()._replace(ends_denoising_step=True))

    @contextmanager
    def aside(self, stage: str) -> Iterator[None]:
        """Count the block under `stage`, and then go on as before."""
        before = self._stage
        self.enter(stage)
        yield
        self.enter(before)

    @contextmanager
    def replayed(self, is_replayed: bool = True) -> Iterator[None]:
        """Say whether a recovery would do the block's work again."""
        before = self._is_replayed
        self._book(self._lap())
        self._is_replayed = is_replayed
        try:
            yield
        finally:
            self._book(self._lap())
            self._is_replayed = before

    def replayed_seconds(self) -> float:
        """Of a batch's time only its share. Else a large batch would make a snapshot due after every step."""
        return self._so_far().replayed_seconds / self.largest_batch

    def device_seconds(self) -> float:
        """What its turns have cost so far, without those that restored its session."""
        return self._so_far().device_seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the block as one slice, where there is no scheduler to call the next two methods."""
        self.begin_slice(self._clock, self._clock.mark())
        try:
            yield
        finally:
            self.end_slice(self._clock.mark())

    def begin_slice(self, clock: Clock, start: Moment, was_waiting: bool = False, has_turn: bool = False) -> None:
        """Time in which another thread worked for it, or made room for it, counts under its own stage."""
        self._clock = clock
        self._book(_Lap(self._stage if was_waiting else "queue", start))
        self._has_turn = has_turn

    def end_slice(self, end: Moment) -> None:
        self._book(_Lap(self._stage, end, is_replayed=self._is_replayed, has_turn=self._has_turn))
        self._has_turn = False

    def start_over(self) -> None:
        """The work so far was in vain, and counts as `retry`."""
        totals = self._so_far()
        queue = totals.milliseconds.pop("queue", 0.0)
        lost = sum(totals.milliseconds.values())
        self._totals = _Totals(totals.until, defaultdict(float, queue=queue, retry=lost))
        self._unfinished.clear()
        self._skipped = 0
        self._stage = "prepare"

    def report(self) -> dict[str, Any]:
        """Call this from within a slice. It never waits for the device."""
        totals = self._so_far()
        return {"stages": dict(totals.milliseconds), "steps": totals.denoising_steps, "skipped": self._skipped}

    def _lap(self) -> _Lap:
        return _Lap(self._stage, self._clock.mark(), is_replayed=self._is_replayed, has_turn=self._has_turn)

    def _book(self, lap: _Lap) -> None:
        self._unfinished.append(lap)
        while self._unfinished and self._unfinished[0].end.reached is not None:
            self._totals.add(self._unfinished.popleft())

    def _so_far(self) -> _Totals:
        """A copy, because the unfinished laps are counted again once the device has finished them."""
        self._book(self._lap())
        self._clock.poll()
        done = self._totals
        totals = replace(done, milliseconds=done.milliseconds.copy(), denoising_steps=done.denoising_steps.copy())
        for lap in self._unfinished:
            totals.add(lap)
        return totals
