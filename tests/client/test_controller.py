"""A robot that never waits, against a real server."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest

from testkit import dreamzero
from tests.support.tick_link import HZ, TickLink
from worldsvc.adapters.tabletop import TabletopEnv, world
from worldsvc.client import AsyncClient, AsyncController, Client, Controller, ServiceError
from worldsvc.client.control.delay import Delay

START = TabletopEnv().reset(seed=0)[0]
SETTLED = 24  # The ticks in which a controller learns the link's delay. Its first answer came with none.


@contextlib.contextmanager
def driving(server, delay, model="tabletop", patience_in_ticks=1000, **options):
    with TickLink(server.url, delay) as link, Client(link.url) as client:
        session = client.open("policy", model=model)
        with Controller(session, hz=HZ, timeout=patience_in_ticks / HZ, **options) as robot:
            yield link, session, robot


def settle(link, robot, **inputs):
    """Returns how many ticks were held meanwhile."""
    for _ in range(SETTLED):
        link.act(robot, **inputs)
    return robot.report.held


def droid_inputs(tick):
    """Each pixel is the tick's number."""
    first = dreamzero.observation(0, newest_only=True)
    return first | {camera: np.full_like(first[camera], tick) for camera in dreamzero.CAMERAS}


def assert_promises_were_kept(link, actions):
    """Once the delay is known, an answer begins with what the robot really did while it waited."""
    for step, chunk in zip(link.steps, link.chunks, strict=True):
        if SETTLED <= (tick := step["control"]["tick"]) < len(actions):
            done = actions[tick : tick + step["control"]["promised"]]
            np.testing.assert_array_equal(chunk["outputs"]["actions"][: len(done)], done)


@pytest.mark.parametrize("delay", [1, 3, 7])
def test_the_robot_reaches_its_disc_and_is_not_held_once_the_delay_is_known(server, delay):
    env = TabletopEnv()
    observation, _ = env.reset(seed=delay)
    actions = []
    reports = []
    has_touched = False
    with driving(server, delay) as (link, _, robot):
        for _ in range(SETTLED + 20):
            actions.append(link.act(robot, **observation))
            reports.append(robot.report)
            observation, *_ = env.step(actions[-1])
            has_touched |= world.touches(env._scene, env._colour)
    assert has_touched
    assert (reports[-1].ticks, reports[-1].held, reports[-1].delay) == (len(actions), reports[SETTLED].held, delay)
    assert_promises_were_kept(link, actions)


def test_each_frame_enters_the_history_once_though_the_camera_reuses_its_buffer(server):
    buffer = START["image"].copy()
    with driving(server, delay=6) as (link, _, robot):
        for tick in range(30):
            buffer[0, 0] = tick
            link.act(robot, image=buffer, state=START["state"])
    sent = np.concatenate([step["inputs"]["image"] for step in link.steps])
    assert len(sent) > 24 and sent[:, 0, 0, 0].tolist() == list(range(len(sent)))


def test_a_new_prompt_shows_within_the_delay_and_two_chunks(server):
    scene = np.float32([[0.5, 0.5], [0.1, 0.5], [0.5, 0.1], [0.9, 0.5]])  # Red is to the left, and blue to the right.
    inputs = {"image": world.render(scene), "state": scene[0]}
    with driving(server, delay=5) as (link, _, robot):
        settle(link, robot, **inputs, prompt="reach the red disc")
        assert link.act(robot, **inputs)[0] < 0
        link.act(robot, **inputs, prompt="reach the blue disc")
        assert any(link.act(robot, **inputs)[0] > 0.5 for _ in range(5 + 2 * 4))


def test_dreamzero_gets_the_frames_that_it_was_trained_on_and_holds_what_is_promised(server):
    with driving(server, delay=6, model="checkpoint") as (link, _, robot):
        actions = [link.act(robot, **droid_inputs(tick)) for tick in range(30)]
        held = robot.report.held
        actions += [link.act(robot, **droid_inputs(tick)) for tick in range(30, 70)]
    assert robot.report.held == held
    first, *later = link.steps
    assert len(first["inputs"][dreamzero.CAMERAS[0]]) == 1
    for step in later:
        expected = [max(step["control"]["tick"] - age, 0) for age in (23, 16, 8, 0)]
        assert all(step["inputs"][camera][:, 0, 0, 0].tolist() == expected for camera in dreamzero.CAMERAS)
    assert later[-1]["control"]["promised"] == 6
    assert_promises_were_kept(link, actions)


@pytest.mark.parametrize(("model", "inputs"), [("tabletop", START), ("checkpoint", droid_inputs(0))])
def test_without_answers_a_velocity_is_zero_and_a_position_stays_until_the_timeout(server, model, inputs):
    with driving(server, delay=1000, model=model, patience_in_ticks=4) as (link, _, robot):
        planned = [link.act(robot, **inputs)]
        while not robot.report.held:
            planned.append(link.act(robot, **inputs))
        *_, last, safe = planned
        assert last.any() and np.array_equal(safe, np.zeros(2) if model == "tabletop" else last)
        assert np.array_equal(link.act(robot, **inputs), safe) and robot.report.held == 2
        with pytest.raises(TimeoutError, match="no action has been ready for 40 s: the server does not answer"):
            for _ in range(4):
                link.tick_alone(robot, **inputs)


def test_a_lost_socket_is_mended_and_no_step_runs_twice(server):
    with driving(server, delay=5) as (link, session, robot):
        held = settle(link, robot, **START)
        while not robot._control._episode.requests:
            link.act(robot, **START)
        link.cut()
        assert settle(link, robot, **START) == held
        assert link.connections == 2
        assert server.session(session.id)["steps"] == len({step["control"]["tick"] for step in link.steps})


def test_an_outage_is_not_taken_for_the_usual_delay(server):
    with driving(server, delay=2) as (link, _, robot):
        settle(link, robot, **START)
        link.delay = 1000
        for _ in range(60):
            link.act(robot, **START)
        link.delay = 2
        held = settle(link, robot, **START)
        assert settle(link, robot, **START) == held and robot.report.delay <= 3
    assert max(step["control"]["horizon"] for step in link.steps) <= 24


def test_a_server_that_cannot_keep_up_is_not_asked_to_imagine_ever_further():
    delay = Delay(guess=2)
    delay.note(2, in_server=2)
    for _ in range(30):
        horizon = delay.horizon(delay.shortest_interval, chunk_rows=4)
        delay.note(horizon, in_server=horizon)  # It imagines no faster than the robot moves.
    assert horizon <= 40


def test_a_slow_model_on_a_short_link_is_left_time_between_its_steps():
    delay = Delay(guess=2)
    for _ in range(4):
        delay.note(9, in_server=9)
    assert delay.longest_interval(rows=24) == 13


@pytest.mark.parametrize(("name", "value"), [("state", [np.nan, 0]), ("prompt", "x" * 20_000)], ids=["state", "prompt"])
def test_a_refused_observation_is_raised_and_the_robot_goes_on(server, name, value):
    inputs = {"image": START["image"], "state": START["state"]}
    with driving(server, delay=2) as (link, _, robot):
        settle(link, robot, **START)
        with pytest.raises(ServiceError, match=name):
            settle(link, robot, **inputs | {name: value})
        held = settle(link, robot, **inputs)
        assert settle(link, robot, **inputs) == held


def test_after_a_reset_it_starts_again_from_one_frame(server):
    with driving(server, delay=1) as (link, session, robot):
        first = link.act(robot, **START)
        settle(link, robot, **START)
        while robot._control._episode.requests:
            link.act(robot, **START)
        session.reset()
        assert np.array_equal(link.act(robot, **START), first)
    assert (link.steps[-1]["step"], len(link.steps[-1]["inputs"]["image"])) == (0, 1)


def test_an_adapter_that_knows_nothing_of_controllers_is_driven_but_gets_no_guessed_safe_action(server):
    with pytest.warns(UserWarning, match="action_kind"), driving(server, delay=1, model="puppet") as (link, _, robot):
        assert [link.act(robot).item() for _ in range(5)] == [1, 1, 2, 3, 4]
        link.delay = 1000
        with pytest.raises(TimeoutError, match="action_kind"):
            settle(link, robot)


def test_the_robot_may_say_which_kind_its_actions_are(server):
    with driving(server, delay=1000, model="puppet", action_kind="position") as (link, _, robot):
        assert [link.act(robot).item() for _ in range(5)] == [1] * 5 and robot.report.held == 3


def test_what_cannot_be_controlled_is_refused_at_once(client):
    with pytest.raises(ServiceError, match="gives no actions"):
        Controller(client.open("play", image=START["image"]), hz=15)
    for hz, timeout in [(0, 1), (float("nan"), 1), (15, 0)]:
        with pytest.raises(ValueError, match="positive"):
            Controller(client.open("policy"), hz=hz, timeout=timeout)


async def test_the_asyncio_controller_asks_while_its_caller_awaits(server):
    async with AsyncClient(server.url) as client:
        session = await client.open("policy")
        async with AsyncController(session, hz=50, timeout=60) as robot:
            for tick in itertools.count():
                action = await robot.act(**START)
                await asyncio.sleep(0.02)
                if tick > 40 and action.any():
                    break
    assert action.shape == (2,) and robot.report.ticks == tick + 1
    assert server.session(session.id)["steps"] > 1
