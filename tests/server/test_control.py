"""Steps with `control`: what a robot has promised shapes the answer, and never the session's history."""

import numpy as np
import pytest

from testkit import dreamzero
from tests.support.servers import Server
from worldsvc.adapters.tabletop import TabletopEnv

START = TabletopEnv().reset(seed=0)[0]
SEEN = START | {"image": np.stack([START["image"]] * 4)}
DETOUR = np.tile(np.float32([-1, 1]), (6, 1))


def ask(wire, kind, **fields):
    return wire.ask({"type": kind, **fields})


def actions(wire, session, step, inputs, **control):
    fields = {"control": {"tick": 4 * step} | control} if control else {}
    return ask(wire, "step", session=session, step=step, inputs=inputs, **fields)["outputs"]["actions"]


def opened(wire, model="tabletop", mode="policy", **fields):
    return ask(wire, "open", model=model, mode=mode, **fields)["session"]


def test_imagining_begins_with_the_promise_and_leaves_no_trace(wire):
    plain, far, detour = (opened(wire) for _ in range(3))
    first = actions(wire, plain, 0, START)
    planned = actions(wire, far, 0, START, horizon=12)
    rerouted = actions(wire, detour, 0, START, horizon=12, plan=DETOUR, promised=6)
    assert planned.shape == (12, 2) and np.array_equal(planned[:4], first)
    assert np.array_equal(rerouted[:6], DETOUR) and np.abs(rerouted[8:] - planned[8:]).max() > 0.05
    expected = actions(wire, plain, 1, SEEN)
    assert all(np.array_equal(actions(wire, each, 1, SEEN), expected) for each in (far, detour))


def test_an_answer_that_is_under_way_replaces_the_plan_and_a_short_plan_ends_in_standing_still(wire):
    session = opened(wire)
    first = actions(wire, session, 0, START, horizon=8)
    second = actions(wire, session, 1, SEEN, horizon=12, plan=DETOUR, promised=6, pending=0)
    assert np.array_equal(second[:4], first[4:]) and not second[4:6].any() and second[6:].any()


def test_dreamzero_leads_on_from_what_is_promised_and_leaves_no_trace(wire):
    plain, holding = (opened(wire, "checkpoint") for _ in range(2))
    for session in (plain, holding):
        actions(wire, session, 0, dreamzero.observation(0))
    free = actions(wire, plain, 1, dreamzero.observation(1))
    plan = free + 1
    held = actions(wire, holding, 1, dreamzero.observation(1), plan=plan, promised=5)
    assert np.array_equal(held[:5], plan[:5])
    assert np.abs(held[5] - plan[5]).mean() < 0.4 and np.abs(held[-1] - plan[-1]).mean() > 0.6
    dreamzero.assert_matches(free, 1)
    dreamzero.assert_matches(actions(wire, holding, 2, dreamzero.observation(2)), 2)


def test_a_tick_and_a_deadline_change_no_number(wire):
    reply = ask(
        wire,
        "step",
        session=opened(wire, "checkpoint"),
        step=0,
        inputs=dreamzero.observation(0),
        control={"tick": 7, "deadline": 0.0},
    )
    assert reply["tick"] == 7
    dreamzero.assert_matches(reply["outputs"]["actions"], 0)


@pytest.mark.parametrize(
    ("model", "control", "cause"),
    [
        ("tabletop", {"promised": 2}, "plan: missing"),
        ("tabletop", {"plan": [[0, 0, 0]]}, "plan"),
        ("tabletop", {"plan": [[0, float("nan")]]}, "finite"),
        ("tabletop", {"plan": DETOUR, "pending": 5}, "a tick before 5"),
        ("tabletop", {"horizon": 257}, "256"),
        ("tabletop", {"deadline": float("inf")}, "finite"),
        ("checkpoint", {"horizon": 48}, "beyond one chunk"),
        ("checkpoint", {"plan": np.zeros((24, 8)), "promised": 24}, "fewer ticks than"),
        ("puppet", {"plan": [[0]]}, "takes no promised actions"),
    ],
)
def test_a_bad_control_is_refused_with_its_cause(server, wire, model, control, cause):
    session = opened(wire, model)
    inputs = {"tabletop": START, "checkpoint": dreamzero.observation(0), "puppet": {}}[model]
    assert cause in ask(wire, "step", session=session, step=0, inputs=inputs, control={"tick": 5} | control)["message"]
    assert server.session(session)["steps"] == 0


@pytest.mark.slow
def test_a_killed_worker_changes_no_planned_action():
    with Server("tabletop", dreamzero.CHECKPOINT) as server, server.robot("/v1/session") as wire:

        def episode(model, inputs, is_killed, **control):
            session = opened(wire, model)
            answers = []
            for step in range(3):
                if is_killed and step == 2:
                    server.kill_worker()
                pending = 4 * (step - 1) if step else None
                answers.append(actions(wire, session, step, inputs(step), promised=5, pending=pending, **control))
            return answers

        cases = [
            ("tabletop", lambda step: SEEN if step else START, {"plan": DETOUR, "horizon": 16}),
            ("checkpoint", dreamzero.observation, {"plan": np.ones((9, 8), np.float32)}),
        ]
        for model, inputs, control in cases:
            assert np.array_equal(episode(model, inputs, False, **control), episode(model, inputs, True, **control))
