"""Budgets, forks and marks."""

import numpy as np
import psutil
import pytest

from testkit.dreamzero import CHECKPOINT, EVENTS, assert_matches, observation
from tests.support.servers import OMNI, PUPPET, Server, until
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, ServiceError

IMAGE = TabletopEnv().reset(seed=0)[0]["image"]
MOVES = [np.tile(move, (4, 1)) for move in ([1, 0], [0, 1], [-1, -0.5])]
DREAMZERO_BYTES, PUPPET_BYTES = 1_900_000, 4096


def rollout(session):
    return np.concatenate([session.step(actions=move).frames for move in MOVES])


def tiers(server):
    return {session["id"]: session["tier"] for session in server.stats()["sessions"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("persist", "calls"),
    [
        ("--persist", 2),
        ("--no-persist", 6),
        pytest.param("--persist", 19, marks=pytest.mark.long),
    ],
)
def test_twelve_episodes_match_the_vectors_under_a_budget_for_three(persist, calls):
    budget, events = 3 * DREAMZERO_BYTES, EVENTS[:calls]
    with Server(CHECKPOINT, persist, "--memory-budget", f"cpu={budget}") as server, server.robot() as robot:
        for index, event in enumerate(events):
            if event["endpoint"] == "reset":
                robot.ask({"endpoint": "reset"})
                continue
            for episode in range(12):
                assert_matches(robot.infer(f"{event['session_id']}{episode}", **observation(index)), index)
                assert server.stats()["total_nbytes"] <= budget
        assert list(tiers(server).values()).count("disk") >= 8
        server.close_sessions()
        assert (server.stats()["total_nbytes"], server.stats()["disk"]["session_state"]) == (0, 0)


def test_disconnected_sessions_move_first_and_a_newcomer_is_refused_when_nothing_can():
    budgets = "--memory-budget", f"cpu={2 * PUPPET_BYTES}", "--memory-budget", "disk=6000"
    with Server(PUPPET, "--no-persist", *budgets) as server, server.robot(OMNI) as robot:
        robot.infer("oldest")
        with server.robot() as visitor:
            visitor.infer("gone")
        until(lambda: server.session("gone")["connections"] == 0)
        robot.infer("newer")
        assert tiers(server) == {"oldest": "device", "gone": "disk", "newer": "device"}
        assert f"needs {PUPPET_BYTES} more bytes on cpu, and 0 of 8192 are free" in robot.infer("newcomer")["message"]
        assert [robot.infer(name).item() for name in ("oldest", "newer")] == [2, 2]
        robot.ask({"endpoint": "reset", "session_id": "newer"})
        assert robot.infer("gone").item() == 2
        metrics = server.http.get("/metrics").text
    for line in ('moves_total{tier="disk"} 1', 'refusals_total{code="over_budget"} 1', 'sessions{tier="device"} 2'):
        assert f"worldsvc_{line}" in metrics
    assert 'worldsvc_seconds_count{kind="step",model="puppet",stage="total"} 6' in metrics


def test_sixteen_forks_add_nothing_equal_their_parent_and_outlive_it(server, client):
    parent = client.open(image=IMAGE, seed=4)
    rollout(parent)
    alone = server.stats()["total_nbytes"]
    forks = [parent.fork() for _ in range(16)]
    assert server.stats()["total_nbytes"] == alone
    entry = server.session(forks[0].id)
    assert (entry["steps"], entry["shared_nbytes"], entry["exclusive_nbytes"]) == (3, {"cpu": alone}, {"cpu": 0})
    expected = rollout(parent)
    parent.close()
    assert all(np.array_equal(rollout(fork), expected) for fork in forks[:3])


def test_a_dreamzero_fork_matches_the_vectors(client):
    parent = client.open(model="checkpoint")
    for index in range(6):
        fork = parent.fork()
        for session in (parent, fork):
            assert_matches(session.step(**observation(index)).actions, index)
        parent.close()
        parent = fork


def test_shared_storage_stays_shared_through_the_disk():
    with Server("--memory-budget", "cpu=3MiB") as server, Client(server.url) as client:
        parent = client.open(image=IMAGE)
        parent.step(actions=MOVES[0])
        family, alone = [parent, *(parent.fork() for _ in range(4))], server.stats()["total_nbytes"]
        strangers = [client.open(image=IMAGE) for _ in range(2)]
        assert {tiers(server)[session.id] for session in family} == {"disk"}
        assert alone < server.stats()["disk"]["session_state"] < 1.5 * alone
        for stranger in strangers:
            stranger.close()
        for session in family:
            session.set_prompt("this brings it back")
        assert set(tiers(server).values()) == {"device"} and server.stats()["total_nbytes"] == alone
        assert np.array_equal(rollout(family[0]), rollout(family[1]))


def test_rewinding_repeats_the_past_and_a_mark_is_counted(server, client):
    session = client.open(image=IMAGE)
    session.step(actions=MOVES[1])
    early = session.mark()
    first = rollout(session)
    session.mark("late")
    after = session.step(actions=MOVES[0])
    assert server.session(session.id)["items"]["marks"] > 0
    session.rewind(early)
    assert np.array_equal(rollout(session), first)
    session.rewind("late")
    again = session.step(actions=MOVES[0])
    assert (again.index, again.epoch) == (4, 2) and np.array_equal(again.frames, after.frames)
    for name in (early, "late"):
        session.unmark(name)
    assert "marks" not in server.session(session.id)["items"]
    with pytest.raises(ServiceError, match="no mark 'late'"):
        session.rewind("late")


@pytest.mark.slow
@pytest.mark.parametrize("clients", [25, pytest.param(500, marks=pytest.mark.long)])
def test_clients_that_vanish_leave_nothing_behind(tmp_path, clients):
    def footprint():
        processes = psutil.Process(server.process.pid), psutil.Process(server.stats()["workers"][0]["pid"])
        segments = [each.path for process in processes for each in process.memory_maps() if "memfd" in each.path]
        stats, files = server.stats(), sorted(tmp_path.rglob("*"))
        return (
            [each.num_fds() for each in processes],
            segments,
            files,
            stats["total_nbytes"],
            stats["disk"]["session_state"],
        )

    with Server("--memory-budget", "cpu=1700KiB", "--session-ttl", 2, "--state-dir", tmp_path) as server:
        before, seen = footprint(), TabletopEnv().reset(seed=0)[0]
        for visit in range(clients):
            with server.robot() as robot:
                assert robot.infer(f"visit {visit}", **seen).shape == (4, 2)
                robot.socket.socket.shutdown(2)
        until(lambda: footprint() == before)
        with server.robot(OMNI) as late:
            assert "expired after 2 s" in late.infer("visit 7", **seen)["message"]
            assert late.infer("visit 7", **seen).shape == (4, 2)


@pytest.mark.slow
def test_a_fork_steps_in_room_for_one_and_a_tight_disk_takes_a_long_session():
    budgets = "--memory-budget", "cpu=2MiB", "--memory-budget", "disk=3600KiB"
    with Server(*budgets) as server, Client(server.url) as client:
        parent = client.open(image=IMAGE)
        parent.step(actions=MOVES[0])
        fork = parent.fork()
        assert [fork.step(actions=MOVES[1]).index for _ in range(100)] == list(range(1, 101))
        assert "disk budget" not in server.log


@pytest.mark.slow
def test_forks_share_after_a_crash_and_a_reconnected_clients_sessions_do_not_expire():
    with Server("--session-ttl", 3) as server, Client(server.url) as client:
        parent = client.open(image=IMAGE)
        parent.step(actions=MOVES[0])
        family, alone = [parent, parent.fork(), parent.fork()], server.stats()["total_nbytes"]
        server.kill_worker()
        client._loop._loop.call_soon_threadsafe(client._client._connection._socket.transport.abort)
        with Client(server.url) as visitor:
            abandoned = visitor.open(image=IMAGE).id
        until(lambda: server.session(abandoned) is None)
        for session in family:
            session.set_prompt("this brings it back")
        assert server.stats()["total_nbytes"] == alone
