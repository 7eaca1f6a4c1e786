"""`--decode-on`, through a real server on a GPU, or on the simulated card."""

import itertools

import numpy as np
import pytest
import torch

from testkit.releases import write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.taehv import write_taehv
from tests.support.servers import Server, worldsvc
from tests.support.workers import LocalWorker, failed, succeeded
from tests.support.worlds import PICTURE
from worldsvc.client import Client
from worldsvc.ipc.sessions import DeferredFrames, RecallStep, RunStep
from worldsvc.slices import finish

TEXT = {"model": "text", "prompt": "red"}
WORLD = {"model": "lingbot", "image": PICTURE, "prompt": "red", "decoder": "taehv"}
OPTIONS = {"size": "48x32", "window": 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_self_forcing(folder / "text")
    write_matrix_game(folder / "game")
    write_lingbot_world(folder / "lingbot")
    write_taehv(folder)
    return folder


def serve(folder, place, *models):
    flags = [f"--option={name}={value}" for name, value in (OPTIONS | {"taehv": folder}).items()]
    flags += ["--device", "cuda", "--dtype", "float32", "--no-compile", "--decode-on", place]
    return Server(*(folder / model for model in models), *flags)


@pytest.mark.gpu
def test_streams_on_a_second_cuda_stream_equal_plain_steps_whatever_interrupts_them(folder):
    with serve(folder, "stream", "text", "lingbot") as server, Client(server.url) as client:
        for start, interrupt in [(TEXT, lambda: session.set_prompt("blue")), (WORLD, server.kill_worker)]:
            with client.open(seed=1, **start) as session:
                with session.stream(fps=0) as stream:
                    chunks = list(itertools.islice(stream, 2))
                    interrupt()
                    chunks += itertools.islice(stream, 3)
                after = session.step()
            with client.open(seed=1, **start) as plain:  # The stream may have gone on while it was being stopped.
                expected = [plain.step(prompt=chunk.prompt) for chunk in chunks]
                expected += [plain.step(prompt=after.prompt) for _ in range(after.index + 1 - len(chunks))]
            assert [(chunk.index, "decode_ms" in chunk.timing) for chunk in chunks] == [(n, False) for n in range(5)]
            for chunk in (*chunks, after):
                np.testing.assert_array_equal(chunk.frames, expected[chunk.index].frames)
        with client.open(seed=1, **TEXT) as session, session.stream(fps=1e4) as stream:  # It falls behind at once.
            assert ["decode_ms" in next(stream).timing for _ in range(3)] == [True, False, False]
        assert server.stats()["total_nbytes"] == server.stats()["devices"]["cuda:0"]["set_aside"] == 0
        assert "Traceback" not in server.log


@pytest.mark.gpu
def test_a_second_device_gives_the_same_frames_and_its_weights_are_counted(folder):
    """Where there is one GPU, the host stands in for the second. Its rounding differs."""
    second, levels = ("cuda:1", 0) if torch.cuda.device_count() > 1 else ("cpu", 1)
    with serve(folder, second, "text") as server, Client(server.url) as client:
        for start in (TEXT, TEXT | {"decoder": "taehv"}):
            with client.open(seed=1, **start) as session, session.stream(fps=0) as stream:
                chunks = list(itertools.islice(stream, 3))
                assert server.session(session.id)["nbytes"].keys() == {"cuda:0"}
            with client.open(seed=1, **start) as plain:
                assert all(np.abs(np.int16(chunk.frames) - plain.step().frames).max() <= levels for chunk in chunks)
        assert server.stats()["devices"][second]["weights"] > 4 * 9_844_611
        assert worldsvc("stats", "--url", server.http.base_url).returncode == 0


class Deferring(LocalWorker):
    def __init__(self, folder, model, place="stream"):
        self.late = []
        self.events = []  # Of each decoder's and each transformer's pass: which it was, and where it ran.
        super().__init__(folder, model, device="cuda:0", options=OPTIONS, decode_on=place)
        networks = self.loaded.model.networks
        networks.vae.decoder.stages[-1].units[-1].register_forward_hook(lambda *_: self._note_pass("decode"))
        networks.transformer.head.register_forward_hook(lambda *_: self._note_pass("denoise"))

    def defer(self, session, follows, **inputs):
        flags = {"may_defer_frames": True, "sends_deferred_frames": follows}
        return self.answer(self.send_change(session, RunStep, inputs={"prompt": ""} | inputs, **flags))

    def recall(self, session):
        return self.ask(RecallStep(self.metadata[session])).outputs["frames"]["data"]

    def _note_pass(self, kind):
        self.events.append((kind, torch.cuda.current_stream() == torch.cuda.default_stream()))

    def _note(self, call, message):
        if isinstance(message, DeferredFrames):
            self.late.append(message.frames["data"])
        else:
            super()._note(call, message)


@pytest.mark.gpu
def test_a_chunk_is_decoded_on_the_second_stream_in_the_midst_of_the_next_ones_denoising(folder, tmp_path):
    local = Deferring(tmp_path, folder / "text")
    local.open("a")
    assert succeeded(local.defer("a", follows=False)).outputs == {"deferred_frame_count": 9}
    assert {kind for kind, _ in local.events} == {"denoise"}
    local.events.clear()
    assert succeeded(local.defer("a", follows=True)).outputs == {"deferred_frame_count": 12}
    assert set(local.events) == {("denoise", True), ("decode", False)}
    assert len(list(itertools.groupby(local.events))) > 2
    assert [len(each) for each in local.late] == [9]


@pytest.mark.gpu
@pytest.mark.parametrize("mishap", ["replay", "snapshot", "failed step", "no room", "out of memory", "never asked for"])
def test_deferred_frames_survive(mishap, folder, tmp_path, monkeypatch):
    local = Deferring(tmp_path, folder / "game")
    for session in ("a", "plain"):
        local.open(session)
    expected = [local.step("plain")["frames"]["data"] for _ in range(3)]
    local.defer("a", follows=False)
    if mishap == "replay":
        local.mover.unload(local.record("a"))
    elif mishap == "snapshot":
        assert finish(local.mover.spill(local.record("a")))
    elif mishap == "failed step":
        assert failed(local.defer("a", follows=True, mouse=np.zeros((5, 2))))
        np.testing.assert_array_equal(local.recall("a"), expected[0])
    elif mishap == "no room":
        monkeypatch.setattr(local.worker.sessions.room, "reserve_if_free", lambda *_: False)
    elif mishap == "out of memory":

        def fail(*_):
            hook.remove()
            raise torch.OutOfMemoryError("CUDA out of memory")

        hook = local.loaded.model.networks.vae.post_quant_conv.register_forward_hook(fail)
    local.defer("a", follows=mishap != "never asked for")
    np.testing.assert_equal(local.late, [] if mishap == "never asked for" else expected[:1])
    np.testing.assert_array_equal(local.recall("a"), expected[1])
    np.testing.assert_array_equal(local.step("a")["frames"]["data"], expected[2])


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--decode-on", "stream", "--device", "cpu"], "--decode-on cannot be used with tabletop: the device is cpu"),
        (["--decode-on", "gpu"], "expected stream, or a device such as cuda:1"),
        (["--decode-on", "stream", "--offload", "layers"], "--offload layers cannot go with --decode-on"),
        (["--decode-on", "cuda:2", "--workers", "2"], "is for one local worker"),
        (["--decode-on", "cuda:1", "--parallel", "ulysses=2"], "a rank of --parallel has that card"),
        pytest.param(["--decode-on", "stream"], "it does not defer its frames", marks=pytest.mark.gpu),
        pytest.param(["--decode-on", "cuda:63"], "--decode-on cuda:63: torch finds", marks=pytest.mark.gpu),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(flags, problem, tmp_path):
    result = worldsvc("serve", "--port", 0, "--state-dir", tmp_path, *flags)
    assert result.returncode and problem in result.stderr
