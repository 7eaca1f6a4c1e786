import io
import resource
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from testkit.dreamzero import CHECKPOINT, EVENTS, assert_matches, observation
from tests.support.servers import OMNI, PUPPET, ROOT, Server, environment, hold, until
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, ServiceError
from worldsvc.metadata import session_key
from worldsvc.worker.models.discovery import find_adapters

IMAGE = TabletopEnv().reset(seed=0)[0]["image"]
MOVE = np.tile([0.4, 0.3], (4, 1))


@pytest.mark.slow
@pytest.mark.parametrize("history", ["reference", "streaming"])
def test_an_episode_cut_by_kills_matches_the_vectors(tmp_path, history):
    variant = "" if history == "reference" else history
    peak = find_adapters([str(CHECKPOINT)], {})[0].plan(torch.float32, EVENTS[0]["prompt"]).session
    for calls, number in [
        (range(2), signal.SIGKILL),
        (range(2, 7), signal.SIGKILL),
        (range(7, 11), signal.SIGTERM),
        (range(11, 13), signal.SIGTERM),
    ]:
        with (
            Server(CHECKPOINT, "--state-dir", tmp_path, "--option", f"history={history}") as server,
            server.robot() as robot,
        ):
            assert [each["steps"] for each in server.stats()["sessions"]] == [calls[0]] * bool(calls[0])
            for index in calls:
                assert_matches(robot.infer("a", **observation(index, newest_only=bool(variant))), index, variant)
            robot.ask(observation(0))  # A session of the connection's own does not outlive the server.
            if history == "reference":
                assert server.session("a")["disk_nbytes"] < peak / 8
            server.process.send_signal(number)
            server.process.wait()
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, None], ids=["dead", "frozen", "stuck"])
def test_a_failed_worker_is_replaced_and_the_step_in_flight_goes_on(tmp_path, fault):
    with Server(PUPPET, "--hang-timeout", 2) as server, server.robot() as robot:
        robot.infer(None)
        hold(robot, None, tmp_path / "gate", one_slice=fault is None)
        if fault is not None:
            server.kill_worker(fault)
        until(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.get("/healthz").status_code == 200
        (tmp_path / "gate").touch()
        assert robot.receive()["actions"].item() == 2
        assert server.http.get("/readyz").status_code == 200 and server.stats()["workers"][0]["restarts"] == 1


def test_without_persistence_a_lost_session_says_so():
    with Server(PUPPET, "--no-persist") as server, server.robot(OMNI) as robot:
        robot.infer("a")
        server.kill_worker()
        assert "was lost" in robot.infer("a")["message"]
        assert robot.infer("a").item() == 1


def test_a_step_that_keeps_failing_ends_its_session_alone():
    with Server(PUPPET) as server, Client(server.url) as client:
        failing, deadly, bystander = (client.open() for _ in range(3))
        bystander.step()
        codes = []
        for session, fault in [(failing, "bug")] * 3 + [(deadly, "crash"), (failing, None)]:
            with pytest.raises(ServiceError) as refusal:
                session.step(fail=fault)
            codes.append(refusal.value.code)
        assert codes == ["internal", "internal", "session_lost", "session_lost", "session_lost"]
        assert bystander.step().actions.item() == 2 and f"'{failing.id}'" in server.log


def test_a_steps_last_try_has_the_worker_to_itself(tmp_path):
    reached = tmp_path / "gate.reached"
    with Server(PUPPET) as server, server.robot() as unlucky, server.robot() as other:
        other.infer("b")
        hold(unlucky, "a", tmp_path / "gate")
        for is_last in (False, True):
            reached.unlink()
            server.kill_worker()
            if is_last:
                until(lambda: server.http.get("/readyz").status_code == 503 or reached.exists())
                other.send({"session_id": "b"})
            until(reached.exists)
        assert server.stats()["workers"][0]["queued"] == 1
        (tmp_path / "gate").touch()
        assert [each.receive()["actions"].item() for each in (unlucky, other)] == [1, 2]


@pytest.mark.slow
def test_steps_that_shared_two_dead_workers_are_not_blamed_for_a_third(tmp_path):
    def kill_once_reached():
        until(reached.exists)
        reached.unlink()
        server.kill_worker()

    reached = tmp_path / "gate.reached"
    with Server(PUPPET) as server, server.robot() as first, server.robot() as second:
        for robot in (first, second):
            robot.infer(str(id(robot)))
        for robot in (first, second):
            robot.send({"session_id": str(id(robot)), "gate": str(tmp_path / "gate")})
        for restarts in range(3):
            queued = 2 if restarts < 2 else 1
            until(lambda: [server.stats()["workers"][0][key] for key in ("restarts", "queued")] == [restarts, queued])  # noqa: B023
            kill_once_reached()
        (tmp_path / "gate").touch()
        assert [robot.receive()["actions"].item() for robot in (first, second)] == [2, 2]


def test_a_robot_that_never_got_its_reply_gets_it_when_it_asks_again(server, tmp_path):
    request = {"gate": str(tmp_path / "gate")}
    with server.robot(model="puppet") as robot:
        hold(robot, "a", tmp_path / "gate")
    with server.robot(model="puppet") as robot:
        robot.send({"endpoint": "infer", "session_id": "a", **request})
        (tmp_path / "gate").touch()
        assert [robot.receive().item(), robot.infer("a", **request).item()] == [1, 2]


def test_a_stream_resumes_after_a_dropped_socket(client):
    with client.open(image=IMAGE).stream() as stream:
        stream.push(actions=MOVE)
        first = next(stream)
        client._loop._loop.call_soon_threadsafe(client._client._connection._socket.transport.abort)
        assert any(chunk.index > first.index + 10 for chunk in stream)


@pytest.mark.slow
def test_a_short_stress_run():
    command = [sys.executable, "-m", "benchmarks.stress", "--kills", "10", "--seed", "1", "--large-mib", "70"]
    # It compares bit for bit, which batches do not promise on every CPU.
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment(WORLDSVC_MAX_BATCH="1"))
    assert result.returncode == 0 and "equal the undisturbed run" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_session_moves_to_another_server_as_one_file(server, client, tmp_path):
    file, session = tmp_path / "session", client.open(image=IMAGE, seed=2)
    for step in range(40):
        session.step(actions=MOVE * np.cos(step))
        if step == 3:
            session.mark("early")
    session.export(file)
    with Server("--no-persist") as other, Client(other.url) as elsewhere:
        twin = elsewhere.import_session(file, "a/b")
        twin.export(tmp_path / "again")
        copies = [session, twin, client.import_session(tmp_path / "again")]
        for index in (40, 4):
            chunks = [each.step(actions=MOVE) for each in copies]
            assert all(chunk.index == index and np.array_equal(chunk.frames, chunks[0].frames) for chunk in chunks)
            for each in copies:
                each.rewind("early")
        whole = file.read_bytes()
        client.open(model="checkpoint").export(tmp_path / "other model")
        for name, content in [
            ("cut", whole[:-999]),
            ("flipped", whole[:9000] + b"\x55" * 8 + whole[9008:]),
            ("empty", b""),
        ]:
            (tmp_path / name).write_bytes(content)
        for name, code in {
            "cut": "session_damaged",
            "flipped": "session_damaged",
            "empty": "session_damaged",
            "other model": "model_mismatch",
        }.items():
            with pytest.raises(ServiceError) as refusal:
                elsewhere.import_session(tmp_path / name)
            assert refusal.value.code == code
        with pytest.raises(ServiceError, match="already"):
            elsewhere.import_session(file, "a/b")
        assert [each["id"] for each in other.stats()["sessions"]] == ["a/b"]


@pytest.mark.slow
def test_damage_and_another_model_are_named_for_that_session_alone(tmp_path):
    names = ("cut", "flipped", "newer", "tensor", "unanswered", "whole")
    with Server(PUPPET, "tabletop", "--state-dir", tmp_path) as server, server.robot() as robot:
        for name in names:
            for _ in range(33 if name == "tensor" else 2):
                robot.infer(name)
        with server.robot(model="tabletop") as other:
            other.infer("other model", **TabletopEnv().reset(seed=0)[0])
    journals = {name: tmp_path / "sessions" / f"{session_key('', name)}.journal" for name in names}
    for file, change in [
        (journals["cut"], lambda data: data[:-5]),
        (journals["flipped"], lambda data: data[:-5] + b"?" + data[-4:]),
        (journals["newer"], lambda data: data[:8] + b"\x03" + data[9:]),
        (journals["unanswered"], lambda data: data + b"half a record"),
        (next((tmp_path / "tensors").iterdir()), lambda data: b"?" + data[1:]),
    ]:
        file.write_bytes(change(file.read_bytes()))
    with Server(PUPPET, "--state-dir", tmp_path) as server, server.robot(OMNI) as robot:
        causes = {"cut": "cut short", "flipped": "corrupt", "tensor": "tensors is corrupt"}
        for name, cause in causes.items():
            assert cause in robot.infer(name)["message"]
            assert robot.infer(name).item() == 1
        assert all("version 3" in robot.infer("newer")["message"] for _ in range(2)) and journals["newer"].exists()
        assert all("another model" in robot.infer("other model")["message"] for _ in range(2))
        assert [robot.infer(name).item() for name in ("unanswered", "whole")] == [3, 3]
    with Server("--state-dir", tmp_path) as server:
        assert server.session("other model")["steps"] == 1 and server.session("other model")["tier"] == "disk"


def test_a_full_disk_fails_a_step_and_loses_nothing():
    with Server(PUPPET) as server, server.robot(OMNI) as robot:
        robot.infer("a")
        worker = psutil.Process(server.stats()["workers"][0]["pid"])
        worker.rlimit(resource.RLIMIT_FSIZE, (server.session("a")["disk_nbytes"] + 10, resource.RLIM_INFINITY))
        assert "cannot be stored" in robot.infer("a")["message"]
        worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert robot.infer("a").item() == 2
        server.kill_worker()
        assert robot.infer("a").item() == 3


@pytest.mark.slow
def test_h264_timestamps_go_on_across_a_restart_and_in_a_fork(tmp_path):
    import av

    def timestamps(server, session, number):
        with server.robot("/v1/session") as wire:
            request = {"type": "step", "session": session, "step": number, "inputs": {"actions": MOVE}}
            frames = wire.ask(request | {"format": "h264"})["outputs"]["frames"]
        with av.open(io.BytesIO(frames["init"] + frames["fragment"])) as container:
            return [round(frame.time * 30) for frame in container.decode(video=0)]

    with Server("--state-dir", tmp_path) as server, Client(server.url) as client:
        session = client.open(image=IMAGE)
        assert timestamps(server, session.id, 0) == [0, 1, 2, 3]
        session.set_prompt("a change without frames")
        fork = session.fork()
    with Server("--state-dir", tmp_path) as server:
        assert [timestamps(server, each.id, 1) for each in (session, fork)] == [[4, 5, 6, 7]] * 2


@pytest.mark.slow
def test_a_request_in_flight_at_a_crash_does_not_wait_for_anothers_second_try(tmp_path):
    with Server(PUPPET, "tabletop") as server, server.robot() as slow, Client(server.url) as client:
        other = client.open(model="tabletop", image=IMAGE)
        hold(slow, "a", tmp_path / "gate", one_slice=False)
        with other.stream() as stream:
            stream.push(actions=MOVE)
            first = next(stream)
            server.kill_worker()
            assert any(chunk.index > first.index + 10 for chunk in stream)
        (tmp_path / "gate").touch()
        assert slow.receive()["actions"].item() == 1
