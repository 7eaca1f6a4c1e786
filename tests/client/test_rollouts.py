"""Choosing outputs, rollouts and many forks at once, through a real server."""

import asyncio
import itertools
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from testkit.dreamzero import observation
from tests.support.servers import PUPPET, ROOT, Server, until
from tests.support.workers import LocalWorker
from tests.support.worlds import PICTURE
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import AsyncClient, Client, ServiceError
from worldsvc.engine.rollouts import Rollout
from worldsvc.ipc.sessions import RunRollout
from worldsvc.protocol.description import Description
from worldsvc.worker.models.discovery import find_adapters

SCENE = TabletopEnv().reset(seed=0)[0]["image"]
WORLDS = {
    "self_forcing": {"prompt": "a cat"},
    "krea": {"prompt": "a cat"},
    "universal": {"image": PICTURE},
    "lingbot": {"image": PICTURE, "prompt": "a cat"},
}


def plans(candidates, steps):
    return np.random.default_rng(0).uniform(-1, 1, (candidates, steps, 4, 2))


def by_forks(session, actions, name="frames"):
    futures = []
    for plan in actions:
        with session.fork() as fork:
            futures.append([fork.step(actions=each, outputs=[name]).outputs[name] for each in plan])
    return np.array(futures)


@pytest.fixture
def session(client):
    return client.open(image=SCENE, seed=1)


def test_a_chunk_has_the_outputs_that_are_chosen_and_latents_decode_nothing(session):
    (move,) = plans(1, 1)[0]
    plain, latents, both, nothing = (
        session.fork().step(actions=move, outputs=outputs) for outputs in (None, ["latents"], ["latents", "frames"], [])
    )
    assert [list(chunk.outputs) for chunk in (plain, latents, nothing)] == [["frames"], ["latents"], []]
    assert latents.frames is None and "decode_ms" not in latents.timing and "decode_ms" in both.timing
    np.testing.assert_equal(both.outputs, plain.outputs | latents.outputs)
    assert latents.outputs["latents"].shape == (16, 1, 8, 8)
    with pytest.raises(ServiceError, match="outputs: there is no output 'latent'; the outputs are frames, latents"):
        session.step(actions=move, outputs=["latent"])


@pytest.mark.parametrize("skipped", [2, 45])
def test_frames_after_skipped_ones_are_the_same_also_after_a_crash(server, session, skipped):
    twin = session.fork()
    sizes = []
    *moves, last = plans(1, skipped + 1)[0]
    for move in moves:
        twin.step(actions=move)
        session.step(actions=move, outputs=["latents"])
        sizes.append(server.session(session.id)["nbytes"]["cpu"])
    if skipped > 2:
        assert sizes[-1] == sizes[-2] < server.session(twin.id)["nbytes"]["cpu"]
        server.kill_worker()
    np.testing.assert_array_equal(session.step(actions=last).frames, twin.step(actions=last).frames)


def test_a_policy_gives_latents_and_its_video_goes_on_over_them(client):
    robots = [client.open(model="checkpoint") for _ in range(2)]
    for index in range(4):
        outputs = ["actions", "latents"] if index < 3 else ["actions", "frames"]
        chosen = robots[0].step(**observation(index), outputs=outputs)
        plain = robots[1].step(**observation(index), return_frames=True)
        assert sorted(chosen.outputs) == outputs
        np.testing.assert_array_equal(chosen.actions, plain.actions)
    np.testing.assert_array_equal(chosen.frames, plain.frames)


def test_a_goal_is_nearest_in_latent_space_to_the_plan_that_reaches_it(session):
    angles = np.arange(4) * np.pi / 2
    moves = np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, None, None].repeat(4, axis=2)
    futures = session.rollout(actions=moves, outputs=["frames", "latents"])
    for number, frames in enumerate(futures["frames"]):
        goal = session.encode(np.kron(frames[-1, -1], np.ones((2, 2, 1), np.uint8)))
        assert ((futures["latents"][:, -1] - goal) ** 2).sum(axis=(1, 2, 3, 4)).argmin() == number


def test_a_rollout_equals_forks_and_leaves_no_trace(server, session):
    actions = plans(5, 3)
    session.step(actions=actions[0, 0], outputs=[])
    session.mark()
    twin = session.fork()
    expected = {name: by_forks(session, actions, name) for name in ("frames", "latents")}
    before = server.session(session.id), server.stats()["total_nbytes"]
    futures = session.rollout(actions=actions, outputs=["frames", "latents"])
    assert futures["frames"].shape == (5, 3, 4, 64, 64, 3)
    assert np.abs(np.int16(futures["frames"]) - expected["frames"]).max() <= 1
    np.testing.assert_allclose(futures["latents"], expected["latents"], atol=1e-4)
    last = session.rollout(actions=actions.tolist(), last_only=True)
    assert list(last) == ["frames"] and np.abs(np.int16(last["frames"]) - expected["frames"][:, -1:]).max() <= 1
    stats = server.stats()
    for key in ("steps", "nbytes", "items"):
        assert server.session(session.id)[key] == before[0][key]
    assert (stats["total_nbytes"], stats["devices"]["cpu"]["set_aside"]) == (before[1], 0)
    np.testing.assert_array_equal(*(each.step(actions=actions[1, 1]).frames for each in (session, twin)))


@pytest.mark.parametrize("name", WORLDS)
def test_each_family_rolls_out_with_a_seed_for_each_candidate(worlds, name):
    inputs = {"keyboard": [[["forward"], []], [[], ["left"]]]} if name in ("universal", "lingbot") else {}
    with Client(worlds.url) as client, client.open(model=name, seed=1, **WORLDS[name]) as session:
        futures = session.rollout(seeds=[1, 2], steps=2, outputs=["frames", "latents"], **inputs)
        for number, fork in enumerate(session.fork(seeds=[1, 2], temporary=True)):
            first, second = ({key: value[number][step] for key, value in inputs.items()} for step in range(2))
            skipped = fork.step(outputs=["latents"], **first).outputs["latents"]
            np.testing.assert_array_equal(futures["latents"][number, 0], skipped)
            np.testing.assert_array_equal(futures["frames"][number, 1], fork.step(**second).frames)
        assert not np.array_equal(*futures["latents"])
        start = futures["frames"][0, 0]  # A stream's first chunk is shorter, and so its first frame is repeated.
        frames = session.step(**{key: value[0][0] for key, value in inputs.items()}).frames
        np.testing.assert_array_equal(start, np.concatenate([frames[:1]] * 3 + [frames]))
        assert session.encode(PICTURE).shape == (16, 1, 4, 6)


def test_an_outsiders_model_rolls_out_and_refuses_what_it_lacks(server, client):
    session = client.open(model="puppet")
    session.step()
    assert session.rollout(steps=2)["actions"].tolist() == [[[[2]], [[3]]]]
    for _ in range(4):  # Three failed steps in a row would end a session.
        with pytest.raises(ServiceError, match="the model failed"):
            session.rollout(steps=1, fail="bug")
    for call in (lambda: session.rollout(steps=1, seeds=[1]), lambda: session.fork(seeds=[1, 2])):
        with pytest.raises(ServiceError, match="seeds: this model's sessions have no seed"):
            call()
    with pytest.raises(ServiceError, match="gives no latents"):
        session.encode(SCENE)
    assert len(server.stats()["sessions"]) == 1
    assert session.step().actions == 2


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"actions": plans(3, 2)[0]}, r"actions: expected .*\[4, 2\]; got .*\[2\].*\[candidates, steps, \.\.\.\]"),
        ({"actions": np.zeros(3)}, r"actions: expected the axes \[candidates, steps"),
        ({"actions": plans(0, 2)}, "actions: it has no candidates"),
        ({"actions": [[np.zeros((4, 2))] * 2, [np.zeros((4, 2))]]}, "its candidates have from 1 to 2 steps"),
        ({"actions": plans(3, 2), "seeds": [1]}, "seeds: it has 1 candidates, and actions has 3"),
        ({"actions": plans(3, 2), "steps": 5}, "steps: it has 5 steps, and actions has 2"),
        ({"actions": plans(3, 2) * [[[[1]]], [[[1]]], [[[np.nan]]]]}, "NaN.* candidate 2's step 0"),
        ({"actions": plans(4097, 1)}, "it has 4097 candidates, and the limit is 4096"),
        ({"actions": plans(1, 257)}, "it has 257 steps, and the limit is 256"),
        ({"actions": plans(1000, 33)}, "more than the limit of 32768 steps in all"),
        ({"actions": plans(1, 1), "outputs": ["reward"]}, "there is no output 'reward'"),
        ({"action": plans(1, 1)}, "'action': not an input here"),
        ({}, "steps: give it, or an input"),
        ({"steps": 1}, "actions: missing"),
    ],
    ids=itertools.count(),
)
def test_a_bad_rollout_is_refused_and_names_the_axis_or_the_limit(session, arguments, problem):
    with pytest.raises(ServiceError, match=problem):
        session.rollout(**arguments)


def test_it_moves_an_idle_session_out_of_its_way_and_never_a_stream():
    actions = np.ones((4, 2))
    with Server("tabletop", "--memory-budget=cpu=3600KiB") as server, Client(server.url) as client:  # For two sessions.
        session, other = client.open(image=SCENE), client.open(image=SCENE)
        for _ in range(5):
            session.step(actions=actions)
            other.step(actions=actions)
        with other.stream(fps=10) as stream:
            stream.push(actions=actions)
            next(stream)
            session.rollout(actions=plans(4, 16), outputs=["latents"])
            assert not any(server.stats()["workers"][0]["moves"].values())
        other.step(actions=actions)
        session.rollout(actions=plans(1, 16), outputs=["latents"])
        assert server.session(other.id)["tier"] == "disk"


def test_a_streaming_session_is_refused(session):
    with session.stream(), pytest.raises(ServiceError, match="the session is streaming"):
        session.rollout(actions=plans(1, 1))


def test_a_policys_frames_count_towards_the_limit_though_its_steps_have_none(client):
    mode = Description.model_validate(client.models[0]).modes["policy"]
    engine = SimpleNamespace(time_budget=SimpleNamespace(costs=SimpleNamespace(frames=lambda session: 1)))
    rollout = Rollout(SimpleNamespace(mode=mode), [[{}]], None, ["frames"], last_only=False)
    chunk = client.open("policy").step(image=SCENE, state=[0, 0], outputs=["frames"])
    assert rollout._step_bytes(engine) == chunk.frames.nbytes


@pytest.mark.slow
def test_outputs_beyond_the_limits_are_refused(worlds):
    with (
        Server(worlds.folder / "self_forcing", "--option", "size=256x128", "--option", "timesteps=1000") as server,
        Client(server.url) as client,
    ):
        session = client.open()
        with pytest.raises(ServiceError, match=r"one candidate's outputs would take 288\.0 MiB, and the limit is 256"):
            session.rollout(steps=256)
        with pytest.raises(ServiceError, match=r"the outputs would take .* ask for latents"):
            session.rollout(steps=1, seeds=range(4096))


def test_a_rollout_ends_on_cancel_on_a_timeout_and_with_its_connection(server, client, tmp_path):
    def held(name):
        return {"steps": 1, "gate": str(tmp_path / name)}

    def cancel_once_it_runs():
        until((tmp_path / "a.reached").exists)
        session.cancel()

    session = client.open(model="puppet")
    threading.Thread(target=cancel_once_it_runs).start()
    with pytest.raises(ServiceError, match="cancelled") as caught:
        session.rollout(**held("a"))
    assert caught.value.code == "cancelled"
    with pytest.raises(TimeoutError):
        session.rollout(**held("b"), timeout=0.2)
    assert session.rollout(steps=1)["actions"] == 1
    with server.robot("/v1/session") as wire:
        wire.send({"type": "rollout", "session": session.id, "steps": 1, "inputs": {"gate": str(tmp_path / "c")}})
        until((tmp_path / "c.reached").exists)
    assert session.step().actions == 1


def test_other_sessions_step_between_a_rollouts_steps(server):
    async def main():
        async with AsyncClient(server.url) as client:
            planner, player = [await client.open(image=SCENE) for _ in range(2)]
            rollout = asyncio.create_task(planner.rollout(actions=plans(2, 100), outputs=["latents"]))
            for move in plans(1, 5)[0]:
                await player.step(actions=move, outputs=[])
            assert not rollout.done()
            assert (await rollout)["latents"].shape[:2] == (2, 100)

    asyncio.run(main())


@pytest.mark.slow
def test_many_candidates_keep_within_a_small_budget_and_outlive_the_worker_and_the_socket():
    actions = plans(150, 1)
    with Server("tabletop", "--memory-budget", "cpu=8MiB") as server, Client(server.url) as client:
        session = client.open(image=SCENE)
        futures = []
        rollout = threading.Thread(target=lambda: futures.append(session.rollout(actions=actions)["frames"]))
        rollout.start()
        until(lambda: server.stats()["devices"]["cpu"]["set_aside"])
        server.kill_worker()
        client._loop._loop.call_soon_threadsafe(client._client._connection.drop_socket)
        while rollout.is_alive():
            device = server.stats()["devices"].get("cpu", {})
            assert device.get("set_aside", 0) + device.get("session_state", 0) <= 8 << 20
        chosen = [0, 63, 64, 149]
        assert np.abs(np.int16(futures[0][chosen]) - by_forks(session, actions[chosen])).max() <= 1


def test_beside_a_session_that_fills_the_budget_short_plans_run_and_long_ones_are_refused(worlds, tmp_path):
    options = {"size": "48x32", "window": 60}
    (adapter,) = find_adapters(
        [str(worlds.folder / "self_forcing")], {name: str(each) for name, each in options.items()}
    )
    plan = adapter.plan(torch.float32)
    budget = {"cpu": plan.session + plan.items["kv_cache"] // 4}
    local = LocalWorker(tmp_path, worlds.folder / "self_forcing", options=options, memory_budget=budget)
    local.open("a")
    for _ in range(20):
        local.step("a")
    short, long = (
        RunRollout(local.metadata["a"], [[{"prompt": ""}] * steps] * 2, outputs=["latents"]) for steps in (3, 20)
    )
    assert local.ask(short).outputs["latents"].shape[:2] == (2, 3)
    assert "plan fewer steps" in local.answer(local.send(long)).message
    assert not local.manager.reservations


def test_forks_draw_from_their_own_seeds_also_after_a_rewind_and_a_crash(server, client, session):
    def latents(each):
        return each.step(actions=np.zeros((4, 2)), outputs=["latents"]).outputs["latents"]

    mark = session.mark()
    twins = session.fork(count=2)
    forks = session.fork(count=3, seeds=np.arange(1, 4))
    expected = [latents(client.open(image=SCENE, seed=seed)) for seed in (1, 2, 3)]
    assert not np.array_equal(expected[0], expected[1])
    np.testing.assert_equal([latents(each) for each in twins], expected[:1] * 2)
    np.testing.assert_array_equal(latents(forks[1]), expected[1])
    forks[1].rewind(mark)
    server.kill_worker()
    np.testing.assert_equal([latents(each) for each in forks], expected)
    with pytest.raises(ServiceError, match="seeds: expected one for each of the 3 forks; got 2"):
        session.fork(count=3, seeds=[1, 2])


def test_a_request_for_forks_that_is_sent_again_makes_no_more(server, session, wire):
    request = {"type": "fork", "session": session.id, "seeds": [5, 6], "token": "once"}
    assert wire.ask(request) == wire.ask(request)
    assert len(server.stats()["sessions"]) == 3


def test_temporary_forks_end_when_their_script_is_killed(server, session):
    code = f"""if True:
        import os, worldsvc.client
        session = worldsvc.client.Client({server.url!r}).attach({session.id!r})
        session.fork(count=3, temporary=True)[0].step(actions=[[0, 0]] * 4)
        print(session.fork().id, flush=True)
        os.kill(os.getpid(), 9)"""
    lasting = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
    until(lambda: {each["id"] for each in server.stats()["sessions"]} == {session.id, lasting})


@pytest.mark.slow
def test_forks_beyond_the_limit_of_sessions_are_refused_whole():
    with Server(PUPPET, "--max-sessions", 4) as server, Client(server.url) as client:
        with pytest.raises(ServiceError, match="holds 1, and 4 more would pass its limit of 4 sessions"):
            client.open().fork(count=4)
        assert len(server.stats()["sessions"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "episodes", "expected"),
    [
        ("plan_in_the_model", 1, "3 steps: 1 of 1 reached the goal"),
        ("rank_policies", 6, "the model prefers straight, and the simulator straight"),
    ],
)
def test_the_examples(server, example, episodes, expected):
    command = [sys.executable, ROOT / f"examples/{example}.py", server.url, f"--episodes={episodes}"]
    assert expected in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert server.stats()["sessions"] == []
