"""What an operator sees and does: health, memory, failures, and stopping."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from testkit import dreamzero
from testkit.dreamzero import CHECKPOINT, observation
from tests.support.servers import OMNI, PATIENCE_S, PUPPET, ROOT, Server, environment, hold, worldsvc

PUPPET_ROUTE = f"{OMNI}?model=puppet"


def test_pings_health_and_stats_are_answered_during_a_step(server, tmp_path):
    with server.robot(PUPPET_ROUTE) as robot:
        hold(robot, "a", tmp_path / "gate", one_slice=True)
        robot.send({"session_id": "a"})  # A waiting request must not stop the socket from being read.
        for _ in range(2):
            assert robot.socket.ping().wait(PATIENCE_S)
        assert server.http.get("/healthz").text == "OK\n"
        assert server.http.get("/readyz").status_code == 200
        assert server.stats()["workers"][0]["alive"]
        (tmp_path / "gate").touch()
        assert [robot.receive().item() for _ in range(2)] == [1, 2]


def test_a_long_step_does_not_hold_up_another_model_and_stops_when_its_session_is_closed(server, tmp_path):
    with server.robot(PUPPET_ROUTE) as slow, server.robot() as other:
        hold(slow, "slow", tmp_path / "gate")
        dreamzero.assert_matches(other.infer("other", **observation(0)), 0)
        assert server.http.delete("/v1/sessions/slow").json()["deleted"]
        assert "closed" in slow.receive()["message"]


@pytest.mark.parametrize(("failure", "cause"), [("bug", "ZeroDivisionError"), ("memory", "out of memory")])
def test_a_step_that_fails_midway_leaves_the_session_as_it_was(server, failure, cause):
    with server.robot(PUPPET_ROUTE) as robot:
        robot.infer("a")
        message = robot.infer("a", fail=failure)["message"]
        assert cause in message and "secret" not in message
        assert robot.infer("a").item() == 2


def test_a_robot_is_told_that_an_administrator_closed_its_session(server):
    name = "a/../<b>?% ü"
    with server.robot(PUPPET_ROUTE) as robot:
        robot.infer(name)
        assert [each["id"] for each in server.http.get("/v1/sessions").json()["data"]] == [name]
        server.close_sessions()
        assert server.stats()["total_nbytes"] == 0
        assert "administrator" in robot.infer(name)["message"]
        assert robot.infer(name).item() == 1
    missing = server.http.delete("/v1/sessions/nobody")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "unknown_session")


def test_stats_count_a_shared_prompt_once(server):
    with server.robot() as robot:
        for name in ("[red]a", "b"):
            robot.infer(name, **observation(0))
    stats = server.stats()
    first, second = stats["sessions"]
    assert (first["model"], first["tier"], first["steps"]) == ("checkpoint", "device", 1)
    assert first["nbytes"] == {"cpu": sum(first["items"].values())}
    assert first["exclusive_nbytes"]["cpu"] == first["nbytes"]["cpu"] - first["items"]["text_context"]
    total = first["nbytes"]["cpu"] + second["exclusive_nbytes"]["cpu"]
    assert stats["total_nbytes"] == stats["nbytes:cpu"] == stats["devices"]["cpu"]["session_state"] == total
    assert stats["devices"]["cpu"]["resident"] > stats["devices"]["cpu"]["weights"] > 0
    assert psutil.Process(stats["workers"][0]["pid"]).ppid() == server.process.pid
    assert "[red]a" in worldsvc("stats", "--port", server.port).stdout


@pytest.mark.slow
@pytest.mark.parametrize("history", ["reference", "streaming"])
def test_the_plan_agrees_with_stats(history):
    option = ("--option", f"history={history}")
    plan = json.loads(worldsvc("plan", CHECKPOINT, *option, "--prompt", observation(0)["prompt"], "--json").stdout)
    plan, seen = plan["float32"], []
    with Server(CHECKPOINT, *option) as server, server.robot() as robot:
        for index in range(10):
            robot.infer("a", **observation(index, newest_only=True))
            seen.append(server.session("a")["items"])
        robot.infer("a", **observation(0), return_frames=True)
        del plan["on_request"]["decoder_latents"]  # Held only by a session that skips its frames.
        assert plan["on_request"].items() <= server.session("a")["items"].items()
        assert server.stats()["devices"]["cpu"]["weights"] == sum(plan["weights"].values())
    assert {name: max(items.get(name, 0) for items in seen) for each in seen for name in each} == plan["items"]
    # The plan allows for three pending frames at any call, which a client that sends one frame a call never has.
    slack = plan["session"] - max(sum(items.values()) for items in seen)
    assert 0 <= slack <= plan["items"].get("pending_frames", 0)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_bytes_stay_bounded_over_many_steps_and_are_freed(tmp_path, steps):
    head = {"diffusion_model_cfg": {"num_layers": 1, "frame_seqlen": 1}, "image_encoder_cfg": {"vision_layers": 2}}
    folder = dreamzero.write_random_weights(dreamzero.configure(tmp_path / "model", head, view=(8, 8)))
    with Server(folder, "--option", "history=streaming", "--option", "step_cache=5") as server, server.robot() as robot:
        sizes = []
        for step in range(steps):
            assert robot.infer("a", **observation(step % 10, newest_only=True)).shape == (24, 8)
            sizes.append(server.stats()["total_nbytes"])
        assert max(sizes) == max(sizes[:20]) > 0
        robot.ask({"endpoint": "reset"})
        assert server.stats()["total_nbytes"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_server_stopped_in_mid_step_leaves_no_process(tmp_path, number):
    with Server(PUPPET, cold=True) as server, server.robot() as robot:
        worker = psutil.Process(server.stats()["workers"][0]["pid"])
        hold(robot, "a", tmp_path / "gate", one_slice=True)
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE_S) == (0 if number == signal.SIGINT else -number)
        assert not psutil.wait_procs([worker], 10)[1] or worker.status() == psutil.STATUS_ZOMBIE
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_short_soak_run():
    command = [sys.executable, "-m", "benchmarks.soak", "--minutes", "0.4", "--clients", "16", "--steps", "8"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert result.returncode == 0, result.stderr
    assert all(
        f"{role} " in result.stdout for role in ("play", "robot of tabletop", "streaming", "read slowly", "forked")
    )
