"""The scheduler's deadlines, with a clock that only the slices advance."""

import contextlib

import pytest

from worldsvc.worker.scheduling.lane import Task
from worldsvc.worker.scheduling.promised import EXPECTS_NEXT_S
from worldsvc.worker.scheduling.scheduler import JOBS, PATIENCE_S, CancelledError, Scheduler


class Room:
    def __init__(self, is_free):
        self.is_free = is_free
        self.reserved = set()

    def reserve(self, model):
        if self.is_free:
            self.reserved.add(model)
        return self.is_free

    def release(self, model):
        self.reserved.remove(model)


class Bench:
    def __init__(self, room=None):
        self.now = 0.0
        self.ran = ""
        self.scheduler = Scheduler(lambda: self.now, room=room)

    def add(self, lane, name, slices, **urgency):
        def work():
            with contextlib.suppress(CancelledError):
                for index in range(slices):
                    if index:
                        yield
                    self.now += 0.01
                    self.ran += name

        self.scheduler.add(lane, Task(name, work(), **urgency))

    def run(self, slices):
        for _ in range(slices):
            self.scheduler.run_slice()
        return self.ran[-slices:]


def test_promised_steps_come_first_by_deadline_across_models_and_earn_jobs_no_time():
    bench = Bench()
    bench.add(JOBS, "j", 9)
    bench.add("one", "x", 1, deadline=0)
    bench.add("one", "C", 2, deadline=3, is_promised=True)
    bench.add("two", "B", 2, deadline=2, is_promised=True)
    bench.add("one", "A", 2, deadline=1, is_promised=True)
    assert bench.run(8) == "AABBCCxj"


@pytest.mark.parametrize(("is_free", "order"), [(True, "PPxx"), (False, "xxPP")])
def test_a_promised_step_overtakes_one_of_its_model_only_with_memory_for_both(is_free, order):
    room = Room(is_free)
    bench = Bench(room)
    bench.add("model", "x", 3)
    bench.run(1)
    bench.add("model", "P", 2, deadline=1, is_promised=True)
    assert bench.run(1) == order[0] and room.reserved == ({"model"} if is_free else set())
    assert bench.run(3) == order[1:] and not room.reserved


def test_a_cancelled_step_gives_back_the_memory_that_it_overtook_with():
    room = Room(is_free=True)
    bench = Bench(room)
    bench.add("model", "x", 3)
    bench.run(1)
    bench.add("model", "P", 2, deadline=1, is_promised=True)
    bench.run(1)
    bench.scheduler.cancel("P", CancelledError("unknown_session", "closed"))
    assert not room.reserved and bench.run(2) == "xx"


def test_a_deadline_without_a_promise_goes_before_a_step_that_has_not_waited_long():
    bench = Bench()
    bench.add("model", "a", 1)
    bench.now += PATIENCE_S
    bench.add("model", "b", 1)
    bench.add("model", "R", 1, deadline=bench.now + 0.1)
    assert bench.run(3) == "aRb"


@pytest.mark.parametrize(("deadline", "delay"), [(0, EXPECTS_NEXT_S), (1, 0)])
def test_the_device_waits_a_moment_for_a_stream_that_is_behind(deadline, delay):
    bench = Bench()
    bench.add("model", "x", 1)
    bench.add("model", "P", 1, deadline=deadline, is_promised=True, is_paced=True)
    assert bench.run(1) == "P" and bench.scheduler.delay() == pytest.approx(delay)
