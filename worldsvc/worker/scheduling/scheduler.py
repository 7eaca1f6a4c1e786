"""Choosing the next slice of work. It knows nothing of tensors."""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from worldsvc.clock import Clock, Moment
from worldsvc.protocol.errors import ServiceError
from worldsvc.slices import Turn, Waiting
from worldsvc.worker.scheduling.lane import Lane, Task
from worldsvc.worker.scheduling.promised import PromisedLanes, RoomToOvertake

JOBS = ""  # The lane of one-shot jobs. No model has this name.
NO_LANE = "\0"  # For a task that never takes a turn.
JOB_SHARE = 0.15  # The seconds that jobs earn for each second of live work.
LINGER_S = 0.005  # A client in lock-step asks again at once, and a job's slice begun now would make it wait.
PATIENCE_S = 1  # A step without a deadline takes its place in the lane as if it had this one.
LIVE_SLICES_AHEAD = 3  # How many a GPU may have queued, where other work could want its turn.
SHORT_SLICE_S = 0.01  # A job may queue a second slice on a GPU only while its slices are shorter than this.
_JOB_SLICES_REMEMBERED = 16
_MOST_SLICES_WITHOUT_TURN = 64  # In a row, so that they can never starve the lanes.


class CancelledError(ServiceError):
    """It is raised inside a task whose session or job has ended. Code that gets over other errors must let it pass."""


@dataclass(frozen=True)
class _Slice:
    """A slice that has been launched. Its time is charged when the device has finished it."""

    lane: Lane
    start: Moment
    end: Moment
    is_job: bool
    earns_job_credit: bool
    job_was_waiting: bool
    jobs_had_credit: bool


class Scheduler:
    """Steps whose time is promised come first, by their deadlines. All other work shares the time that they leave.

    There, live steps wait in lanes, one for each model, and busy lanes share the time equally. Jobs get the time that
    live steps leave, and a small share even if they leave none. Time is measured on the device, so a GPU needs a
    `device_clock`. `models` is the number of models that take live steps.

    A task is in its lane only while it has a turn. Without one it keeps books or waits for another thread, and its
    slices are so short that they come before any lane's. An owner's tasks run one after another.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.perf_counter,
        max_batch: int = 1,
        device_clock: Clock | None = None,
        models: int = 1,
        room: RoomToOvertake | None = None,
    ) -> None:
        self._clock = device_clock or Clock(clock)
        self._max_batch = max_batch
        self._models = models
        self._lanes: dict[str, Lane] = {}
        self._promised = PromisedLanes(max_batch, self._clock, room)
        self._by_owner: dict[str, deque[Task]] = {}
        self._ready: deque[Task] = deque()  # Tasks without a turn that can go on. Other threads append to it.
        self.on_ready: Callable[[], None] = lambda: None  # Called by such a thread, to end the wait that `delay` gave.
        self._in_flight: deque[_Slice] = deque()
        # A request for a session that is absent, streams or has deadlines must not find a whole step queued on a GPU.
        self.has_impatient_sessions = False
        self._slices_without_turn = 0
        self._job_credit = 0.0
        self._job_slice_seconds: deque[float] = deque(maxlen=_JOB_SLICES_REMEMBERED)
        self._slice_started: float | None = None
        self._live_until = -math.inf

    @property
    def has_tasks(self) -> bool:
        return bool(self._by_owner)

    @property
    def live_tasks(self) -> int:
        """For another thread to read."""
        tasks = [task for queue in self._by_owner.copy().values() for task in queue.copy()]
        return sum(task.lane not in (JOBS, NO_LANE) for task in tasks)

    @property
    def slice_seconds(self) -> float:
        """How long the slice in progress has run. For another thread to read."""
        started = self._slice_started
        return 0 if started is None else self._clock.now() - started

    def now(self) -> float:
        return self._clock.now()

    def add(self, lane: str, task: Task) -> None:
        task.lane = lane
        queue = self._by_owner.setdefault(task.owner, deque())
        queue.append(task)
        if len(queue) == 1:
            self._place(task)

    def cancel(self, owner: str, reason: Exception) -> None:
        """Raise `reason` inside each of the owner's tasks."""
        for task in self._by_owner.pop(owner, ()):
            if task.lane in self._lanes and task in self._lanes[task.lane].tasks:
                self._lanes[task.lane].remove(task)
                self._forget_if_empty(task.lane)
            self._promised.discard(task)
            task.end()
            with contextlib.suppress(StopIteration):
                task.work.throw(reason)
            task.work.close()  # The model may have caught `reason`, and gone on.

    def delay(self) -> float:
        """How long to wait for new requests before the next slice. Infinite if no task can go on."""
        if self._ready or self._promised:
            return 0
        if not self._lanes:
            return math.inf
        not_before = self._promised.expected_until
        if not self._live() and self._job_credit <= 0:
            not_before = max(not_before, self._live_until)
        return max(not_before - self._clock.now(), 0)

    def run_slice(self) -> None:
        self._slice_started = self._clock.now()
        has_turns = bool(self._lanes or self._promised)
        if self._ready and not (has_turns and self._slices_without_turn >= _MOST_SLICES_WITHOUT_TURN):
            self._slices_without_turn += 1
            self._run_without_turn(self._ready.popleft())
        else:
            self._slices_without_turn = 0
            self._run_in_a_lane()
        self._slice_started = None

    def _place(self, task: Task) -> None:
        """Put a task that is in no lane where its last pause asks."""
        if task.has_ended:
            self._begin_next(task.owner)
        elif isinstance(task.pause, Waiting):
            task.pause.future.add_done_callback(partial(self._wake, weakref.ref(task)))
        elif task.pause is Turn.TAKE and task.is_promised:  # A replay gives way, and no time is set aside for it.
            self._promised.add(task)
        elif isinstance(task.pause, Turn):
            deadline = task.deadline if task.pause is Turn.TAKE else None
            task.due = self._clock.now() + PATIENCE_S if deadline is None else deadline
            level = min((other.seconds for other in self._live().values()), default=0.0)
            self._lanes.setdefault(task.lane, Lane(level, self._max_batch, self._clock)).add(task)
        else:
            self._ready.append(task)

    def _begin_next(self, owner: str) -> None:
        queue = self._by_owner[owner]
        queue.popleft()
        if queue:
            self._place(queue[0])
        else:
            del self._by_owner[owner]

    def _wake(self, reference: weakref.ref[Task], future: object) -> None:
        """The reference is weak because the task holds the future, and a cycle would keep tensors alive."""
        if task := reference():
            self._ready.append(task)
            self.on_ready()

    def _run_without_turn(self, task: Task) -> None:
        if task.has_ended:  # It was cancelled.
            return
        task.timing.begin_slice(self._clock, self._clock.mark(), was_waiting=isinstance(task.pause, Waiting))
        task.advance()
        task.timing.end_slice(self._clock.mark())
        self._place(task)

    def _run_in_a_lane(self) -> None:
        name, lane = self._choose_lane()
        is_job = name == JOBS
        is_promised = lane is not self._lanes.get(name)
        start, end, leaving = lane.run_slice()
        if is_promised:
            self._promised.after_slice(name, leaving)
        for task in leaving:
            self._place(task)
        self._forget_if_empty(name)
        launched = _Slice(
            lane,
            start,
            end,
            is_job,
            earns_job_credit=not is_promised,
            job_was_waiting=JOBS in self._lanes,
            jobs_had_credit=self._job_credit > 0,
        )
        self._in_flight.append(launched)
        if not is_job:
            self._live_until = end.marked + LINGER_S
        # Waiting here, and not before the next slice, lets a request that arrives meanwhile take that slice.
        ahead = self._max_slices_ahead(is_job)
        if ahead is not None and len(self._in_flight) > ahead:
            self._clock.wait_for(self._in_flight[-1 - ahead].end)
        self._charge_finished()

    def _choose_lane(self) -> tuple[str, Lane]:
        if self._promised:
            return self._promised.choose(self._lanes)
        live = self._live()
        is_job = JOBS in self._lanes and (not live or self._job_credit > 0)
        name = JOBS if is_job else min(live, key=lambda each: live[each].seconds)
        return name, self._lanes[name]

    def _max_slices_ahead(self, is_job: bool) -> int | None:
        """How many slices may be unfinished when the next is chosen. What a GPU has queued cannot be overtaken."""
        if is_job:  # After a long slice, the gap of one launch costs the job next to nothing.
            longest = max(self._job_slice_seconds, default=math.inf)
            return 1 if longest < SHORT_SLICE_S else 0
        if self._models > 1 or JOBS in self._lanes or self.has_impatient_sessions:
            return LIVE_SLICES_AHEAD
        return None  # One model's steps run oldest first, so nothing could take over.

    def _charge_finished(self) -> None:
        self._clock.poll()
        while self._in_flight:
            oldest = self._in_flight[0]
            if oldest.start.reached is None or oldest.end.reached is None:
                return
            self._charge(self._in_flight.popleft(), oldest.end.reached - oldest.start.reached)

    def _charge(self, finished: _Slice, seconds: float) -> None:
        finished.lane.seconds += seconds
        if finished.is_job:
            self._job_slice_seconds.append(seconds)
            if finished.jobs_had_credit:  # Else it ran in time that no live step wanted.
                self._job_credit -= seconds
        elif finished.earns_job_credit:
            # Credit is not saved up while no job waits, but a debt is paid off.
            earned = self._job_credit + JOB_SHARE * seconds
            self._job_credit = earned if finished.job_was_waiting else min(earned, 0)

    def _live(self) -> dict[str, Lane]:
        return {name: lane for name, lane in self._lanes.items() if name != JOBS}

    def _forget_if_empty(self, name: str) -> None:
        if name in self._lanes and not self._lanes[name].tasks:
            del self._lanes[name]
