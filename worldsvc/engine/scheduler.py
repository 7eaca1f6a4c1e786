"""Choosing the next slice of work. It knows nothing of tensors."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from worldsvc.engine.timing import Timing
from worldsvc.slices import Slices


@dataclass(eq=False)
class Task:
    """`work` deals with its own result and its own errors."""

    owner: str
    work: Slices[None]
    timing: Timing = field(default_factory=Timing)
    before_slice: Callable[[], None] = lambda: None


@dataclass
class _Lane:
    seconds: float  # Spent on this lane, counted from the others' level when it joined them.
    tasks: deque[Task] = field(default_factory=deque)


class Scheduler:
    """Tasks wait in lanes, one for each model, and busy lanes share the time equally.

    Within a lane the oldest task runs to its end. Taking turns there would make every step late rather than some,
    and would hold all their activations at once.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lanes: dict[str, _Lane] = {}

    @property
    def idle(self) -> bool:
        return not self._lanes

    def add(self, lane: str, task: Task) -> None:
        level = min((other.seconds for other in self._lanes.values()), default=0.0)
        self._lanes.setdefault(lane, _Lane(level)).tasks.append(task)

    def cancel(self, owner: str, reason: Exception) -> None:
        """Raise `reason` inside each of the owner's tasks."""
        for name, lane in list(self._lanes.items()):
            for task in [task for task in lane.tasks if task.owner == owner]:
                self._remove(name, task)
                with contextlib.suppress(StopIteration):
                    task.work.throw(reason)

    def run_slice(self) -> None:
        name, lane = min(self._lanes.items(), key=lambda entry: entry[1].seconds)
        task, started = lane.tasks[0], self._clock()
        try:
            with task.timing.running():
                task.before_slice()
                next(task.work)
        except StopIteration:
            self._remove(name, task)
        lane.seconds += self._clock() - started

    def _remove(self, name: str, task: Task) -> None:
        self._lanes[name].tasks.remove(task)
        if not self._lanes[name].tasks:
            del self._lanes[name]
