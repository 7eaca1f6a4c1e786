"""`RemoteVectorEnv`, and clients in forked processes."""

import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.support.worlds import PICTURE
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, ServiceError
from worldsvc.client.connection import Connection
from worldsvc.client.gym import RemoteEnv, RemoteVectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def draw(random):
    return TabletopEnv().reset(seed=int(random.integers(1000)))[0]["image"]


def close(ours, theirs):
    return np.abs(np.int16(ours) - theirs).max() <= 1


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    try:
        return results.get(timeout=60)
    finally:
        child.join(5)
        child.kill()


def test_it_does_what_gymnasiums_own_vector_of_single_ones_does(server, client, monkeypatch):
    ours = RemoteVectorEnv(client, draw, 3, max_episode_steps=2, render_mode="rgb_array")
    theirs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(RemoteEnv(client, draw), 2)] * 3)
    assert (ours.action_space, ours.observation_space) == (theirs.action_space, theirs.observation_space)
    assert ours.metadata["autoreset_mode"] == theirs.metadata["autoreset_mode"]
    with pytest.raises(gymnasium.error.ResetNeeded):
        ours.step(ours.action_space.sample())
    np.testing.assert_array_equal(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
    ours.action_space.seed(0)
    sent = []
    send = Connection.send
    monkeypatch.setattr(Connection, "send", lambda self, data: sent.append(data) or send(self, data))
    for index in range(5):
        if index == 1:  # From here on they end at different steps.
            resets = [each.reset(options={"reset_mask": np.array([False, True, False])})[0] for each in (ours, theirs)]
            assert close(*resets)
        actions = ours.action_space.sample()
        sent.clear()
        observations, *flags, info = ours.step(actions)
        assert len(sent) == 1
        expected, *expected_flags, _ = theirs.step(actions)
        assert close(observations, expected) and observations in ours.observation_space
        for flag, expected_flag in zip(flags, expected_flags, strict=True):
            np.testing.assert_array_equal(flag, expected_flag, strict=True)
        np.testing.assert_equal((info["frames"][:, -1], np.stack(ours.render())), (observations, observations))
    ours.close()
    theirs.close()
    assert server.stats()["sessions"] == []


def test_the_users_reward_and_end_reach_gymnasiums_wrappers(client):
    envs = RemoteVectorEnv(
        client, draw, 2, reward=lambda frames, actions: actions[:, 0], terminated=lambda frames: [True, False]
    )
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=[1, 2])
    steps = [envs.step(np.full((2, 2), 0.5)) for _ in range(3)]
    assert [step[1].tolist() for step in steps] == [[0.5, 0.5], [0, 0.5], [0.5, 0.5]]
    assert [step[2].tolist() for step in steps] == [[True, False], [False, False], [True, False]]
    assert steps[2][4]["episode"]["r"][0] == 0.5


def test_bad_actions_and_a_bad_reward_are_named(client):
    envs = RemoteVectorEnv(client, draw, 2, reward=lambda frames, actions: 1.0)
    envs.reset()
    with pytest.raises(ValueError, match="an action for each of the 2 environments; got 3"):
        envs.step(np.zeros((3, 4, 2)))
    with pytest.raises(ServiceError, match="actions: expected finite numbers"):
        envs.step(np.zeros((2, 5, 2)))
    with pytest.raises(ValueError, match="reward: expected a value for each of the 2"):
        envs.step(np.zeros((2, 4, 2)))


def test_after_a_step_that_failed_for_one_all_need_a_reset(client):
    envs = RemoteVectorEnv(client, draw, 3)
    first, _ = envs.reset(seed=np.int64(3))
    actions = np.zeros((3, 4, 2))
    actions[1] = np.nan
    with pytest.raises(ServiceError, match="in environment 1"):
        envs.step(actions)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(np.zeros((3, 4, 2)))
    np.testing.assert_array_equal(envs.reset(seed=3)[0], first)
    assert envs.step(np.zeros((3, 4, 2)))[4]["_frames"].all()


def test_starts_that_do_not_fit_in_one_message_leave_in_several(server, client):
    start = np.zeros((2160, 3840, 3), np.uint8)
    assert 3 * start.nbytes > client._client._connection.hello["limits"]["message_bytes"]
    env = RemoteVectorEnv(client, start, 3)  # Collecting it would close its sessions.
    env.reset()
    assert len(server.stats()["sessions"]) == 3


@pytest.mark.parametrize("change", ["step", "reset", "close"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_forked_process_does_not_go_on_from_what_its_parent_has_changed(client, is_vector, change):
    def step_late():
        assert has_changed.wait(30)
        with pytest.raises(gymnasium.error.ResetNeeded, match="the parent process has changed"):
            env.step(action)
        env.reset()
        env.step(action)

    env = RemoteVectorEnv(client, draw, 2) if is_vector else RemoteEnv(client, draw)
    action = env.action_space.sample()
    env.reset()
    context = multiprocessing.get_context("fork")
    has_changed = context.Event()
    child = context.Process(target=step_late, daemon=True)
    child.start()
    {"step": partial(env.step, action), "reset": env.reset, "close": env.close}[change]()
    has_changed.set()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["templerun", "lingbot"])
def test_a_games_actions_are_its_keys_and_its_mouse(worlds, model):
    with Client(worlds.url) as client:
        check_env(RemoteEnv(client, PICTURE, model), skip_render_check=True)
        envs = RemoteVectorEnv(client, PICTURE, 2, model, prompt="a cat")
        envs.reset(seed=0)
        assert envs.step(envs.action_space.sample())[0] in envs.observation_space


def test_a_forked_process_goes_on_by_itself_and_leaves_its_parents_alone(server, client):
    def go_on():
        observations = envs.step(actions)[0]
        envs.close()
        client.close()
        return observations

    envs = RemoteVectorEnv(client, draw, 2)
    envs.reset()
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    in_a_child(client.close)
    assert close(in_a_child(go_on), envs.step(actions)[0])
    assert [each["steps"] for each in server.stats()["sessions"]] == [1, 1]


def test_an_inherited_client_serves_gymnasiums_subprocesses(client):
    envs = gymnasium.vector.AsyncVectorEnv([partial(RemoteEnv, client, draw)] * 2, context="fork")
    expected = RemoteVectorEnv(client, draw, 2)
    np.testing.assert_array_equal(envs.reset(seed=3)[0], expected.reset(seed=3)[0])
    actions = expected.action_space.sample()
    assert close(envs.step(actions)[0], expected.step(actions)[0])
    envs.close()


def test_an_inherited_stream_raises_in_place_of_waiting(client):
    def read():
        with pytest.raises(ConnectionError, match="forked from"):
            next(stream)
        return True

    with client.open(image=draw(np.random.default_rng(0))).stream() as stream:
        assert in_a_child(read)


def test_a_batch_answers_each_request_by_itself(wire):
    requests = [{"type": "open", "model": "puppet", "request": 1}, {"type": "batch", "requests": [], "request": 2}]
    wire.send({"type": "batch", "requests": requests})
    assert {reply["request"]: reply["type"] for reply in (wire.receive(), wire.receive())} == {1: "session", 2: "error"}
    assert "at most 1024" in wire.ask({"type": "batch", "requests": [{}] * 1025})["message"]
