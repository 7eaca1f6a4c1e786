"""Choosing the next slice of work. It knows nothing of tensors."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from worldsvc.engine.timing import Timing
from worldsvc.slices import Slices

JOBS = ""  # The lane of one-shot jobs. No model has this name.
JOB_SHARE = 0.15  # The seconds that jobs earn for each second of live work.
LINGER_S = 0.005  # A client in lock-step asks again at once, and a job's slice begun now would make it wait.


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
    """Live steps wait in lanes, one for each model, and busy lanes share the time equally.

    Within a lane the oldest task runs to its end. Taking turns there would make every step late rather than some, and
    would hold all their activations at once. Jobs get the time that is left, and a small share if none is.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lanes: dict[str, _Lane] = {}
        self._job_credit = 0.0
        self._slice_started: float | None = None
        self._live_until = -math.inf

    @property
    def live_tasks(self) -> int:
        return sum(len(lane.tasks) for name, lane in self._lanes.copy().items() if name != JOBS)

    @property
    def slice_seconds(self) -> float:
        """How long the slice in progress has run. For another thread to read."""
        started = self._slice_started
        return 0 if started is None else self._clock() - started

    def add(self, lane: str, task: Task) -> None:
        level = min((other.seconds for other in self._live().values()), default=0.0)
        self._lanes.setdefault(lane, _Lane(level)).tasks.append(task)

    def cancel(self, owner: str, reason: Exception) -> None:
        """Raise `reason` inside each of the owner's tasks."""
        for name, lane in list(self._lanes.items()):
            for task in [task for task in lane.tasks if task.owner == owner]:
                self._remove(name, task)
                with contextlib.suppress(StopIteration):
                    task.work.throw(reason)

    def delay(self) -> float:
        """How long to wait for new requests before the next slice. Infinite if there is no work."""
        if not self._lanes:
            return math.inf
        return 0 if self._live() or self._job_credit > 0 else max(self._live_until - self._clock(), 0)

    def run_slice(self) -> None:
        live = self._live()
        is_job = JOBS in self._lanes and (not live or self._job_credit > 0)
        name = JOBS if is_job else min(live, key=lambda each: live[each].seconds)
        lane, started = self._lanes[name], self._clock()
        task, self._slice_started = lane.tasks[0], started
        try:
            with task.timing.running():
                task.before_slice()
                next(task.work)
        except StopIteration:
            self._remove(name, task)
        seconds, self._slice_started = self._clock() - started, None
        lane.seconds += seconds
        if not is_job:
            self._live_until = started + seconds + LINGER_S
            # Credit is not saved up while no job waits, but a debt is paid off.
            earned = self._job_credit + JOB_SHARE * seconds
            self._job_credit = earned if JOBS in self._lanes else min(earned, 0)
        elif self._job_credit > 0 or self._live():
            self._job_credit -= seconds

    def _live(self) -> dict[str, _Lane]:
        return {name: lane for name, lane in self._lanes.items() if name != JOBS}

    def _remove(self, name: str, task: Task) -> None:
        self._lanes[name].tasks.remove(task)
        if not self._lanes[name].tasks:
            del self._lanes[name]
