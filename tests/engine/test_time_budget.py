"""Promises and pacing, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from worldsvc.engine import pacing, time_budget
from worldsvc.ipc.messages import StepCost


class Replica:
    number = 0
    info = SimpleNamespace(step_costs={"model": {"play": StepCost(0.3, 10, steps_to_steady=4)}})

    def __init__(self):
        self.slot = object()


class Session:
    """By the warm-up, it takes 30% of its worker at 10 frames a second."""

    id = "a"
    model = SimpleNamespace(name="model")

    def __init__(self, replica, steps=100):
        self.replica = replica
        self.metadata = SimpleNamespace(mode="play", steps=steps)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (pacing, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def budget():
    return time_budget.TimeBudget()


def streams(budget, clock, replica, count):
    sessions = [Session(replica) for _ in range(count)]
    for session in sessions:
        clock.now += 1
        budget.claim_for_stream(session, fps=9)
    return sessions


def note_steps(budget, session, *seconds):
    for each in seconds:
        budget.note_step(session, each, frames=10)


def test_each_worker_promises_in_order_of_arrival(budget, clock):
    replica = Replica()
    sessions = streams(budget, clock, replica, 4) + streams(budget, clock, Replica(), 1)
    assert list(map(budget.is_promised, sessions)) == [True, True, True, False, True]
    assert (budget.committed(replica), budget.wanted(replica)) == pytest.approx((0.81, 1.08))


def test_one_slow_step_costs_no_promise_and_a_session_that_outgrows_its_own_loses_it(budget, clock):
    sessions = streams(budget, clock, Replica(), 3)
    note_steps(budget, sessions[0], 0.3, 0.3, 5)
    assert all(map(budget.is_promised, sessions))
    note_steps(budget, sessions[0], 5)
    assert list(map(budget.is_promised, sessions)) == [False, True, True]


def test_if_all_grow_a_little_the_newest_promise_goes(budget, clock):
    sessions = streams(budget, clock, Replica(), 3)
    for session in sessions:
        note_steps(budget, session, 0.37, 0.37)
    assert list(map(budget.is_promised, sessions)) == [True, True, False]


def test_a_costly_step_that_recurs_is_counted(budget, clock):
    (session,) = streams(budget, clock, Replica(), 1)
    note_steps(budget, session, *[*[0.6] * 7, 6] * 3, *[0.6] * 7)
    assert not budget.is_promised(session)


def test_a_session_that_moves_takes_no_promise_from_those_that_were_there(budget, clock):
    (mover,) = streams(budget, clock, Replica(), 1)
    settled = streams(budget, clock, Replica(), 3)
    mover.replica = settled[0].replica
    note_steps(budget, mover, 0.3)
    assert all(map(budget.is_promised, settled)) and not budget.is_promised(mover)


def test_time_is_set_aside_for_a_session_that_is_on_its_way(budget):
    target = Replica()
    with budget.set_aside(Session(Replica()), target, fps=20):
        assert budget.spare(target) == pytest.approx(0.3)
    assert budget.spare(target) == pytest.approx(0.9)


@pytest.mark.parametrize(("away", "fps", "is_kept"), [(1, 9, True), (6, 9, False), (1, 10, False)])
def test_a_promise_waits_a_little_for_the_same_stream(budget, clock, away, fps, is_kept):
    (session,) = streams(budget, clock, Replica(), 1)
    budget.suspend(session)
    clock.now += away
    assert budget.resume(session, fps) == is_kept
    clock.now += 60
    assert budget.is_promised(session) == is_kept


def test_a_young_session_counts_at_what_it_will_cost(budget):
    young = Session(Replica(), steps=2)
    budget.claim_for_stream(young, fps=10)
    note_steps(budget, young, 0.1, 0.1)
    assert budget.load(young) == pytest.approx(0.3)


def test_a_robots_load_is_measured_and_lapses_when_it_stops(budget, clock):
    robot = Session(Replica())
    for clock.now in (0, 0.5, 1):
        budget.claim_for_robot(robot, clock.now)
    assert budget.is_promised(robot) and budget.load(robot) == pytest.approx(0.6)
    clock.now += 4
    assert budget.committed(robot.replica) == 0


def test_a_step_begins_as_late_as_keeps_the_picture_moving(clock):
    pace = pacing.Pace(fps=10, chunk_seconds=1)
    starts = []
    for _ in range(3):
        clock.now = pace.begins_at + 0.3
        pace.note_chunk(10, 0.3, is_promised=True)
        starts.append(pace.begins_at)
    assert starts == pytest.approx([1, 2, 3])


@pytest.mark.parametrize(("is_promised", "catches_up"), [(True, True), (False, False)])
def test_only_a_promised_stream_makes_up_for_a_long_wait(clock, is_promised, catches_up):
    pace = pacing.Pace(fps=100, chunk_seconds=0.1)
    for clock.now in (0.05, 0.9):
        pace.note_chunk(10, 0.05, is_promised)
    assert (pace.begins_at < clock.now) == catches_up


def test_a_promised_stream_makes_up_for_any_wait_for_the_device(clock):
    pace = pacing.Pace(fps=100, chunk_seconds=0.1)
    pace.note_chunk(10, 0, is_promised=True)
    clock.now = 2.95
    pace.note_chunk(10, 2.85, is_promised=True)
    for _ in range(28):
        assert pace.begins_at < clock.now
        pace.note_chunk(10, 0, is_promised=True)
    assert pace.begins_at > clock.now


def test_the_workers_of_one_slot_share_its_time(clock):
    budget = time_budget.TimeBudget()
    first, second = Replica(), Replica()
    second.slot = first.slot
    sessions = streams(budget, clock, first, 2) + streams(budget, clock, second, 2)
    assert [budget.is_promised(each) for each in sessions] == [True, True, True, False]
    assert budget.shares(second) == pytest.approx((0.27, 0.54))
