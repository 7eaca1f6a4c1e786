"""The tasks of one model that have a turn at the device, and which runs next: one, or a batch of their offers."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from worldsvc import logs
from worldsvc.clock import Clock, Moment
from worldsvc.slices import Offer, Pause, Slices, Turn, Waiting
from worldsvc.timing import Timing
from worldsvc.worker.memory.failures import clear_frames

log = logging.getLogger(__name__)

Attempt = Callable[[], Slices[Any]]

_BATCH_PATIENCE_S = 0.005


@dataclass(eq=False)
class Task:
    """One request's work, which sends its own reply and handles its own errors."""

    owner: str  # The key of its session or job.
    work: Slices[None]
    timing: Timing = field(default_factory=Timing)
    before_slice: Callable[[int], None] = lambda _: None  # It is told how many tasks the slice is for.
    run_batch: Callable[[Attempt], Slices[Any]] = lambda attempt: attempt()  # For a batch that it leads.
    pause: Pause = Turn.TAKE  # What it last yielded. With None, it begins without a turn.
    deadline: float | None = None  # On the scheduler's clock.
    is_promised: bool = False
    is_paced: bool = False  # Its owner's next task is released at this one's deadline.
    lane: str = ""
    due: float = math.inf  # Its place in the lane.
    has_begun: bool = False  # It has run in its present turn, and so may hold activations.
    seconds: float = 0  # The host's, in its turns so far.
    has_ended: bool = False
    batch_candidates: "set[Task] | None" = None  # The tasks that were waiting when it reached its offer.
    request_id: str | None = field(default_factory=logs.request_id.get)

    def advance(self) -> None:
        self.batch_candidates = None
        try:
            with logs.working_on(self.request_id):
                self.pause = next(self.work)
        except StopIteration:
            self.end()

    def end(self) -> None:
        """Drop every reference to its tensors."""
        self.has_ended = True
        self.pause = None
        self.batch_candidates = None

    @property
    def gives_up_turn(self) -> bool:
        return self.has_ended or isinstance(self.pause, Waiting) or self.pause is Turn.GIVE_WAY


class Lane:
    """The first task runs to its end. Taking turns would make every step late, and hold all their activations.

    When the first task reaches a call that can be batched, the tasks behind it run until they reach one too. Calls of
    the same kind then run together. A batch never waits for a task that has yet to arrive.
    """

    def __init__(self, seconds: float, max_batch: int, clock: Clock | None = None) -> None:
        self.seconds = seconds  # Device time spent on it. A new lane starts level with the least served one.
        self.tasks: deque[Task] = deque()
        self._max_batch = max_batch
        self._clock = clock or Clock()
        self._batch: Slices[None] | None = None
        self._members: list[Task] = []

    @property
    def is_in_mid_step(self) -> bool:
        return any(task.has_begun for task in self.tasks)

    def add(self, task: Task) -> None:
        task.has_begun = False
        place = len(self.tasks)
        while place and _goes_before(task, self.tasks[place - 1]):
            place -= 1
        self.tasks.insert(place, task)

    def run_slice(self) -> tuple[Moment, Moment, list[Task]]:
        """Returns its start, its end, and the tasks that have left the lane."""
        tasks = self._members or self._choose()
        start = self._clock.mark()
        for task in tasks:
            task.has_begun = True
            task.timing.begin_slice(self._clock, start, has_turn=True)
            task.timing.largest_batch = max(task.timing.largest_batch, len(tasks))
        tasks[0].before_slice(len(tasks))
        if len(tasks) == 1:
            tasks[0].advance()
        else:
            self._advance_batch(tasks)
        end = self._clock.mark()
        for task in tasks:
            task.timing.end_slice(end)
            task.seconds += end.marked - start.marked
        leaving = [task for task in tasks if task.gives_up_turn]
        for task in leaving:
            self.tasks.remove(task)
            if self.tasks and self.tasks[0].batch_candidates:  # A replay may come back often, and never with an offer.
                self.tasks[0].batch_candidates.discard(task)
        return start, end, leaving

    def remove(self, task: Task) -> None:
        """If it was in a batch, the other members start that call again."""
        self.tasks.remove(task)
        if self._batch is not None and task in self._members:
            self._batch.close()
            self._end_batch()

    def _choose(self) -> list[Task]:
        """One task, or the members of a new batch."""
        first = self.tasks[0]
        offer = first.pause
        if not isinstance(offer, Offer):
            return [first]
        members = [first]
        first.batch_candidates = first.batch_candidates or set(self.tasks)
        for other in itertools.islice(self.tasks, 1, self._max_batch):
            if other not in first.batch_candidates:
                continue
            if not isinstance(other.pause, Offer):
                return [other]  # It runs until it reaches an offer too.
            if other.pause.kind == offer.kind:
                members.append(other)
        return members

    def _advance_batch(self, members: list[Task]) -> None:
        if self._batch is None:
            self._batch = _run_together(members)
            self._members = members
        try:
            pause = next(self._batch)
        except StopIteration:
            for task in members:
                task.pause = None
            self._end_batch()
            return
        if isinstance(pause, Waiting):  # It ran out of memory, and sessions are moving out. A batch keeps its turn.
            futures.wait([pause.future], _BATCH_PATIENCE_S)

    def _end_batch(self) -> None:
        self._batch = None
        self._members = []


def _goes_before(task: Task, other: Task) -> bool:
    if task.pause is other.pause is Turn.GIVE_WAY:  # They share the time, so a short replay waits for no long one.
        return task.seconds < other.seconds
    return task.due < other.due and not other.has_begun


def _run_together(members: list[Task]) -> Slices[None]:
    offers = [task.pause for task in members if isinstance(task.pause, Offer)]
    attempt = partial(offers[0].together, [offer.argument for offer in offers])
    try:
        results = yield from members[0].run_batch(attempt)
    except Exception as error:  # Each then runs alone, and only one that is at fault fails.
        log.warning("a batch of %d failed: %r", len(offers), error)
        clear_frames(error)
        return
    for offer, result in zip(offers, results, strict=True):
        offer.result.append(result)
