"""Large pictures wait for each other, and nothing else waits for them."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.servers import OMNI, PUPPET, Server, until
from tests.support.spy import SpiedServer
from tests.support.videos import as_file, photo, post
from worldsvc.client import Client
from worldsvc.media.scaling import fit

SESSIONS = "/v1/session"
SMALL = np.asarray(photo(64, 64))
MOVES = np.zeros((4, 2))


def blank(width, height=3000):
    """The spy tells large pictures apart by their widths."""
    return as_file(Image.new("1", (width, height)))


@pytest.fixture(scope="module")
def shared_spied():
    with SpiedServer("tabletop", PUPPET) as server:
        yield server


@pytest.fixture
def spied(shared_spied):
    shared_spied.forget_events()
    yield shared_spied
    shared_spied.close_sessions()


def decoded(server):
    return [event.subject for event in server.events("decode")]


def send_and_wait_until_read(wire, request):
    """A socket's messages are read in order, and a faulty one is answered at once."""
    wire.send(request)
    assert wire.ask({"type": "nonsense"})["type"] == "error"


def open_camera(wire):
    return wire.ask({"type": "open", "model": "puppet", "mode": "camera"})["session"]


def test_live_sessions_go_on_while_large_pictures_of_every_route_wait(spied):
    large = blank(3000)
    with Client(spied.url) as client, contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        live = client.open("play", image=SMALL, format="jpeg")
        camera = client.open("camera", model="puppet")
        wires = [stack.enter_context(spied.robot(SESSIONS)) for _ in range(4)]
        robot = stack.enter_context(spied.robot(OMNI))
        to_reset = client.open("play", image=SMALL).id
        with spied.holding("decode"):
            for _ in range(20):  # Together, more than asyncio has threads on any machine.
                for wire in wires[:2]:
                    wire.send({"type": "open", "inputs": {"image": large}})
            wires[2].send({"type": "reset", "session": to_reset, "inputs": {"image": [large]}})
            step = {"type": "step", "session": open_camera(wires[3]), "step": 0}
            wires[3].send(step | {"inputs": {"camera": np.frombuffer(large, np.uint8)}})
            robot.send({"image": [as_file(photo(64, 64))] * 3 + [large], "state": [0, 0]})
            job = pool.submit(post, spied, image=large, prompt="red", num_frames=1)
            until(lambda: decoded(spied))
            for _ in range(3):
                assert len(live.step(actions=MOVES).frames) == 4
                camera.step(camera=[blank(1920, 1080)] * 3)
                live.reset(image=as_file(photo(640, 480)))
            assert post(spied, "/v1/videos/sync", as_file(photo()), prompt="red", num_frames=1).is_success
            assert decoded(spied) == [3000] and not job.done()
            for wire in wires[:2]:
                wire.socket.close()
        assert [wire.receive()["type"] for wire in wires[2:]] == ["session", "chunk"]
        assert "pixels allowed" in robot.receive()["message"]
        assert spied.http.delete(f"/v1/videos/{job.result().json()['id']}").is_success


def test_a_client_that_has_gone_costs_no_decode(spied):
    with spied.robot(SESSIONS) as staying:
        session = staying.ask({"type": "open", "inputs": {"image": SMALL}})["session"]
        with spied.holding("decode"):
            staying.send({"type": "open", "inputs": {"image": blank(3000)}})
            until(lambda: decoded(spied))
            with spied.robot(SESSIONS) as leaving:
                leaving.send({"type": "open", "inputs": {"image": blank(3001)}})
                leaving.send({"type": "reset", "session": session, "inputs": {"image": blank(3002)}})
                send_and_wait_until_read(leaving, {"type": "mark", "session": session, "mark": "after the reset"})
            refused_before = hang_ups(spied)
            with spied.unanswered("/v1/videos", {"prompt": "red", "input_reference": data_url(blank(3003))}):
                spied.stats()
            spied.stats()
        assert staying.receive()["type"] == "session"
        until(lambda: hang_ups(spied) == refused_before + 4)
        assert decoded(spied) == [3000]
        assert staying.ask({"type": "attach", "session": session})["marks"] == {}


def hang_ups(server):
    prefix = 'worldsvc_refusals_total{code="bad_message"} '
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix))


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


@pytest.mark.parametrize("kind", ["step", "input"])
def test_decoded_frames_do_not_pile_up_while_the_worker_is_busy(spied, tmp_path, kind):
    gate = tmp_path / "gate"
    with spied.robot(SESSIONS) as wire:
        sessions = [open_camera(wire) for _ in range(4)]
        if kind == "input":
            for session in sessions:
                wire.ask({"type": "stream", "session": session})
        for session in sessions:
            inputs = {"camera": blank(3000), "gate": str(gate)}
            send_and_wait_until_read(wire, {"type": kind, "session": session, kind: 0, "inputs": inputs})
        until(gate.with_suffix(".reached").exists)
        # This one waits behind all that the thread has been given. It is refused, so it needs no worker.
        with spied.robot(SESSIONS) as other:
            assert other.ask({"type": "open", "inputs": {"image": blank(3001)[:-40]}})["type"] == "error"
        assert decoded(spied) == [3000, 3000, 3001]
        gate.touch()
        assert [wire.receive()["type"] for _ in sessions] == ["chunk"] * 4


@pytest.mark.slow
def test_many_small_files_of_huge_pictures_take_the_memory_of_one():
    side = 8000
    with Server("tabletop") as server, server.robot(SESSIONS) as wire:
        before = psutil.Process(server.process.pid).memory_info().rss
        for _ in range(4):
            wire.send({"type": "open", "inputs": {"image": as_file(Image.new("L", (side, side)))}})
        assert [wire.receive()["type"] for _ in range(4)] == ["session"] * 4
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    one_picture = 4 * side * side  # Pillow pads RGB to four bytes.
    assert peak - before < 1.75 * one_picture


def test_frames_are_scaled_by_the_server_to_the_pixels_that_the_model_would_make(worlds):
    frames = [np.roll(np.asarray(photo(300, 100)), shift, axis=1) for shift in range(9)]
    with Client(worlds.url) as client:
        given_large = client.open(model="self_forcing", seed=0, frames=[as_file(Image.fromarray(x)) for x in frames])
        given_small = client.open(model="self_forcing", seed=0, frames=np.stack([fit(x, 32, 48) for x in frames]))
        assert worlds.session(given_large.id)["kept_nbytes"] == 9 * 32 * 48 * 3
        np.testing.assert_array_equal(given_large.step().frames, given_small.step().frames)
