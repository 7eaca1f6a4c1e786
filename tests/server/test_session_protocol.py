"""`/v1/session`, spoken by hand as docs/protocol.md describes it."""

import io
import socket

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from PIL import Image
from websockets.sync.client import connect

from testkit.tabletop import psnr
from tests.support.servers import PATIENCE_S, until
from worldsvc.adapters.tabletop import TabletopEnv

START = TabletopEnv().reset(seed=0)[0]
RIGHT = {"actions": np.tile(np.float32([0.3, 0]), (4, 1))}


def open_session(wire, **fields):
    return wire.ask({"type": "open", "inputs": {"image": START["image"]}, **fields})["session"]


def step(wire, session, number, inputs=RIGHT, **fields):
    return wire.ask({"type": "step", "session": session, "step": number, "inputs": inputs, **fields})


def test_hello_describes_the_models(server, wire):
    hello = wire.metadata
    assert (hello["type"], hello["protocol"]) == ("hello", 1)
    assert [model["name"] for model in hello["models"]] == ["tabletop", "checkpoint", "puppet"]
    assert hello["models"][0]["modes"]["play"]["inputs"]["actions"]["shape"] == [4, 2]
    with server.robot("/v1/session?protocol=2") as newer:
        assert newer.metadata["code"] == "unsupported_version"


def test_a_repeated_step_is_answered_again_and_not_run_again(server, wire):
    session = open_session(wire)
    for request in range(2):  # The repeat arrives while the first is running.
        wire.send({"type": "step", "request": request, "session": session, "step": 0, "inputs": RIGHT, "token": "t"})
    first = wire.receive()
    again = wire.receive()
    assert (first["request"], again["request"], again["index"], again["input"]) == (0, 1, 0, 0)
    np.testing.assert_array_equal(first["outputs"]["frames"], again["outputs"]["frames"])
    assert {"queue_ms", "denoise_ms", "decode_ms", "commit_ms", "total_ms"} <= first["timing"].keys()
    assert step(wire, session, 0, token="another")["code"] == "step_out_of_order"
    assert server.session(session)["steps"] == 1


BAD_REQUESTS = [
    ({"type": "open", "model": "nope"}, "unknown_model", "tabletop"),
    ({"type": "open", "mode": "nope"}, "unknown_mode", "play, policy"),
    ({"type": "open"}, "bad_input", "image: missing"),
    ({"type": "open", "inputs": {"image": b"\x89PNG broken"}}, "bad_input", "image"),
    ({"type": "open", "seed": -1}, "bad_message", "seed"),
    ({"type": "reset", "inputs": {"image": b"junk"}}, "bad_input", "image"),
    ({"type": "step", "step": 1, "inputs": {"actions": np.zeros((3, 2))}}, "bad_input", "[4, 2]"),
    ({"type": "step", "step": 1, "inputs": {"actions": np.full((4, 2), np.inf)}}, "bad_input", "finite"),
    ({"type": "step", "step": 1, "inputs": {"actions": {"__ndarray__": True}}}, "bad_input", "actions"),
    ({"type": "step", "step": 1, "inputs": RIGHT | {"action": 1}}, "bad_input", "'action'"),
    ({"type": "step", "step": 5, "inputs": RIGHT}, "step_out_of_order", "next step is 1"),
    ({"type": "step", "step": 1, "inputs": RIGHT, "format": "gif"}, "bad_message", "format"),
    ({"type": "step", "step": 1, "inputs": RIGHT, "session": "nope"}, "unknown_session", "nope"),
    ({"type": "input", "input": 0, "inputs": RIGHT}, "not_streaming", "stream"),
    ({"type": "dance"}, "bad_message", "dance"),
]


def test_bad_requests_get_codes_and_leave_the_session_usable(server, wire):
    session = open_session(wire)
    control = open_session(wire)
    for each in (session, control):
        step(wire, each, 0)
    for number, (request, code, words) in enumerate(BAD_REQUESTS):
        reply = wire.ask({"request": number} | ({} if request["type"] == "open" else {"session": session}) | request)
        assert (reply["type"], reply["request"], reply["code"]) == ("error", number, code) and words in reply["message"]
    assert [wire.ask(junk)["code"] for junk in ("text", b"\xc1", b"\x01")] == ["bad_message"] * 3
    np.testing.assert_array_equal(*(step(wire, each, 1)["outputs"]["frames"] for each in (session, control)))
    assert len(server.stats()["sessions"]) == 2


def test_frames_come_as_jpeg_or_as_h264_fragments_that_join_up(wire):
    import av

    session = open_session(wire)
    raw = []
    fragments = []
    for number in range(3):
        raw.extend(step(wire, session, number)["outputs"]["frames"])
        fragments.append(step(wire, session, number, format="h264")["outputs"]["frames"])
    jpegs = step(wire, session, 2, format="jpeg")["outputs"]["frames"]
    assert psnr(np.stack([Image.open(io.BytesIO(each)) for each in jpegs]), np.stack(raw[-4:])) > 35
    with av.open(io.BytesIO(fragments[0]["init"] + b"".join(each["fragment"] for each in fragments))) as container:
        frames = list(container.decode(video=0))
    assert [round(frame.time * 30) for frame in frames] == list(range(12))
    assert psnr(np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), np.stack(raw)) > 28


def test_an_input_that_follows_a_resumed_stream_goes_to_the_new_one(server, wire):
    session = open_session(wire)
    start = {"type": "stream", "session": session, "fps": 0, "token": "the same client"}
    wire.ask(start)
    wire.send({"type": "input", "session": session, "input": 0, "inputs": RIGHT})
    wire.receive()
    with server.robot("/v1/session") as again:
        again.send(start)
        again.send({"type": "input", "session": session, "input": 1, "inputs": RIGHT})
        assert [again.receive().get("input") for _ in range(3)][-1] == 1


def test_nothing_from_before_a_reset_follows_its_acknowledgement(wire):
    session = open_session(wire)
    wire.ask({"type": "stream", "session": session, "fps": 0, "format": "h264"})
    for epoch in range(8):
        wire.send({"type": "input", "session": session, "input": epoch, "inputs": RIGHT})
        chunk = wire.receive()
        assert (chunk["epoch"], chunk["index"], chunk["input"]) == (epoch, 0, epoch)
        wire.send({"type": "reset", "session": session})
        while (message := wire.receive())["type"] == "chunk":
            assert message["epoch"] == epoch
        assert message["epoch"] == epoch + 1


@pytest.mark.slow
def test_a_watcher_that_does_not_read_skips_chunks_and_slows_no_one(server, client):
    session = client.open("play", image=START["image"])
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", server.port))
    with connect(f"{server.url}/v1/session", sock=narrow, max_queue=1) as watcher:
        watcher.recv()
        watcher.send(msgpack_numpy.packb({"type": "watch", "session": session.id}))
        watcher.recv()
        steps = 200  # 10 MB, which is more than the sockets' buffers hold.
        assert [session.step(**RIGHT).index for _ in range(steps)] == list(range(steps))
        received = [msgpack_numpy.unpackb(watcher.recv())]
        while received[-1]["index"] < steps - 1:
            received.append(msgpack_numpy.unpackb(watcher.recv()))
    assert received[-1]["skipped_chunks"] == steps - len(received) > 0


def test_a_stream_ends_with_its_connection_and_the_session_goes_on(server, wire):
    session = open_session(wire)
    with server.robot("/v1/session") as player:
        player.ask({"type": "stream", "session": session})
        assert step(wire, session, 0)["code"] == wire.ask({"type": "stream", "session": session})["code"] == "streaming"
    until(lambda: not server.session(session)["streaming"])
    assert step(wire, session, 0)["index"] == 0


def test_a_streamed_chunk_is_never_taken_for_the_answer_to_a_step(wire):
    session = open_session(wire)
    wire.ask({"type": "stream", "session": session})
    wire.ask({"type": "input", "session": session, "input": 7, "inputs": RIGHT})
    wire.send({"type": "stop", "session": session})
    while (status := wire.receive())["type"] == "chunk":
        pass
    assert step(wire, session, status["next_step"] - 1)["code"] == "step_out_of_order"


def test_inputs_do_not_block_the_socket_behind_a_request_that_waits_for_a_step(wire, tmp_path):
    session = wire.ask({"type": "open", "model": "puppet"})["session"]
    wire.send({"type": "stream", "session": session})
    held = {"type": "input", "session": session, "input": 0, "inputs": {"gate": str(tmp_path / "gate")}}
    wire.send(held)
    until((tmp_path / "gate.reached").exists)
    for message in [{"type": "prompt", "session": session, "prompt": "new"}, *[held] * 100]:
        wire.send(message)
    for _ in range(2):
        assert wire.socket.ping().wait(PATIENCE_S)
    (tmp_path / "gate").touch()


def test_a_robot_cannot_reset_a_session_of_another_kind(server, wire):
    session = open_session(wire)
    with server.robot() as robot:
        assert "play session" in robot.ask({"endpoint": "reset", "session_id": session})
    assert step(wire, session, 0)["index"] == 0
