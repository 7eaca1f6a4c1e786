"""What the clients that people run do differently from the authors' test client."""

import shutil
import socket
import time

import msgpack
import numpy as np
import pytest

from testkit.dreamzero import CAMERAS, assert_matches, observation
from tests.support.servers import OMNI, PUPPET, Robot, Server, until

FROM_ONE = {CAMERAS[0]: CAMERAS[1], CAMERAS[1]: "observation/exterior_image_2_left"}


def test_roboarenas_evaluator_counts_cameras_from_one_and_reads_a_map(server):
    with server.robot() as robot:
        for index in range(2):
            request = {FROM_ONE.get(key, key): value for key, value in observation(index).items()}
            assert_matches(robot.infer("a", **request)["actions"], index)
        with_a_third_camera = observation(0) | {FROM_ONE[CAMERAS[1]]: observation(1)[CAMERAS[0]]}
        assert_matches(robot.infer("b", **with_a_third_camera), 0)


@pytest.mark.parametrize("path", ["/", OMNI, "/v1/session"])
@pytest.mark.parametrize("spell", [str, str.encode], ids=["text keys", "binary keys"])
@pytest.mark.parametrize(("marker", "dtype"), [("__ndarray__", "dtype"), ("nd", "type")])
def test_a_client_reads_the_reply_with_the_codec_that_it_writes_in(server, path, spell, marker, dtype):
    def encode(array):
        entries = {marker: True, dtype: array.dtype.str, "shape": array.shape, "data": array.tobytes()}
        return {spell(key): value for key, value in entries.items()}

    def decode(entries):
        if entries.get(spell(marker)) is not True:
            return entries
        return np.frombuffer(entries[spell("data")], entries[spell(dtype)]).reshape(entries[spell("shape")])

    with server.robot(path) as robot:
        request = observation(0) | {"endpoint": "infer"}
        if path == "/v1/session":
            session = robot.ask({"type": "open", "model": "checkpoint"})["session"]
            request = {"type": "step", "session": session, "step": 0, "inputs": observation(0)}
        robot.send(msgpack.packb(request, default=encode))
        data = robot.socket.recv()
    reply = msgpack.unpackb(data, object_hook=decode)
    assert_matches(reply["outputs"]["actions"] if path == "/v1/session" else reply, 0)
    assert b"\xc4\x04kind\xc4\x01f" in data  # vLLM-Omni's codec wants the type's own kind.
    assert b"\xc4\x0b__ndarray__" in data  # For programs that read OpenPI's form, whatever they write.


def test_a_robot_is_greeted_while_the_model_loads_and_its_request_waits(tmp_path):
    folder = shutil.copytree(PUPPET, tmp_path / "model")
    (folder / "closed").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    server = Server(folder, "--port", port)
    try:
        until(is_listening)
        with Robot(f"ws://127.0.0.1:{port}") as robot:
            robot.send({"endpoint": "infer", "session_id": "a"})
            assert robot.metadata == {} and "serving" not in server.log
            (folder / "closed").unlink()
            assert robot.receive().item() == 1
    finally:
        (folder / "closed").unlink(missing_ok=True)
        with server:
            pass


def test_finished_episodes_expire_but_the_newest_and_those_that_take_turns_stay():
    with Server(PUPPET, "--session-ttl", 2) as server, server.robot() as evaluator, server.robot() as two_arms:
        assert [two_arms.infer(name).item() for name in ("left", "right") * 2] == [1, 1, 2, 2]
        two_arms.infer("a third")
        for episode in range(3):
            evaluator.infer(f"episode {episode}")
        until(lambda: len(server.stats()["sessions"]) == 4)
        time.sleep(1)
        assert [two_arms.infer(name).item() for name in ("left", "right")] == [3, 3]
        assert evaluator.infer("episode 2").item() == 2
        assert "expired" in evaluator.infer("episode 0")
