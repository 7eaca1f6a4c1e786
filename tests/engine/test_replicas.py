"""Several workers behind one endpoint."""

import asyncio
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from testkit.dreamzero import CHECKPOINT, assert_matches, observation
from tests.support.servers import PUPPET, ROOT, Server, environment, until
from worldsvc.client import Client
from worldsvc.engine.workers.process import WorkerConfig
from worldsvc.engine.workers.replica import Replica
from worldsvc.hub.pins import Pins
from worldsvc.ipc.messages import Pong
from worldsvc.settings import Settings

NAMES = "abcd"


def places(server):
    return [server.session(name)["worker"] for name in NAMES]


def play(robot, calls):
    for index in calls:
        for name in NAMES:
            assert_matches(robot.infer(name, **observation(index)), index)


@pytest.mark.slow
def test_killing_and_draining_workers_changes_no_action(tmp_path):
    with (
        Server(CHECKPOINT, PUPPET, "--workers", 2, "--state-dir", tmp_path / "state") as server,
        server.robot() as robot,
    ):
        play(robot, range(2))
        assert places(server) == [0, 1, 0, 1]
        stats = server.stats()
        assert stats["nbytes:cpu"] == sum(each["devices"]["cpu"]["session_state"] for each in stats["workers"]) > 0
        with Client(server.url) as client, client.attach("b").fork() as twin:
            assert server.session(twin.id)["worker"] == 1

        gate = tmp_path / "gate"
        jobs = [
            server.http.post("/v1/videos", json={"model": "puppet", "prompt": f"wait for {gate}"}) for _ in range(3)
        ]
        until(lambda: [each["status"] for each in server.stats()["jobs"]] == ["in_progress", "in_progress", "queued"])
        os.kill(stats["workers"][1]["pid"], signal.SIGSTOP)  # So that it cannot answer before it is killed.
        robot.send({"endpoint": "infer", "session_id": "b", **observation(2)})
        os.kill(stats["workers"][1]["pid"], signal.SIGKILL)
        assert_matches(robot.receive(), 2)
        gate.touch()
        for name in "acd":
            assert_matches(robot.infer(name, **observation(2)), 2)
        play(robot, [3, 4])
        # "d" was idle, so it stays if its worker is back before its next step.
        assert (before_draining := places(server))[:3] == [0] * 3
        until(
            lambda: (
                {server.http.get(f"/v1/videos/{job.json()['id']}").json()["status"] for job in jobs} == {"completed"}
            )
        )

        until(lambda: server.stats()["workers"][1]["alive"])
        robot.send({"endpoint": "infer", "session_id": "a", **observation(5)})
        drained = server.http.post("/v1/workers/0/drain").json()
        assert drained == {"id": 0, "draining": True, "moved": before_draining.count(0)}
        assert_matches(robot.receive(), 5)
        for name in "bcd":
            assert_matches(robot.infer(name, **observation(5)), 5)
        play(robot, [6])
        assert places(server) == [1] * 4
        assert server.stats()["workers"][0]["devices"]["cpu"]["session_state"] == 0
        assert "no other worker" in server.http.post("/v1/workers/1/drain").text
        assert server.http.post("/v1/workers/0/resume").is_success
        robot.infer("e", **observation(0))
        assert server.session("e")["worker"] == 0
        assert "worldsvc_workers_alive 2.0" in server.http.get("/metrics").text
    with Server(CHECKPOINT, "--state-dir", tmp_path / "state") as server, server.robot() as robot:
        play(robot, [7])
        server.close_sessions()
    assert not [*(tmp_path / "state").rglob("*.journal"), *(tmp_path / "state").rglob("tensors/*")]


@pytest.mark.slow
def test_draining_needs_no_persistence():
    with Server(CHECKPOINT, "--device", "cpu,cpu", "--no-persist") as server, server.robot() as robot:
        play(robot, range(2))
        assert server.http.post("/v1/workers/1/drain").json()["moved"] == 2
        play(robot, [2])


@pytest.mark.slow
def test_a_ray_cluster_follows_its_nodes(tmp_path):
    """In a network namespace of its own, where there is nothing but loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    command = [*isolated, sys.executable, "-m", "tests.support.ray_cluster", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment(cold=True), timeout=400)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]


async def test_a_stop_that_comes_together_with_a_pong_is_not_missed(tmp_path):
    pings = []

    async def call(ping):
        pings.append(ping)
        assert len(pings) == 1, "it goes on watching"
        watching.cancel()
        return Pong(slice_seconds=0)

    worker = SimpleNamespace(ranks=[SimpleNamespace(call=call)], ended=lambda: asyncio.sleep(0))
    watching = asyncio.create_task(
        Replica(0, 0, WorkerConfig(Settings(), tmp_path, Pins(tmp_path)), print)._watch(worker)
    )
    with pytest.raises(asyncio.CancelledError):
        await watching
