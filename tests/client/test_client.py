import asyncio
import io
import socket

import numpy as np
import pytest
from PIL import Image

from testkit import dreamzero
from testkit.tabletop import psnr
from tests.support.servers import until, worldsvc
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import AsyncClient, Client, ServiceError

START = TabletopEnv().reset(seed=0)[0]
MOVES = np.tile([0.5, -0.5], (4, 1))


def rollout(session, steps=3):
    return np.concatenate([session.step(actions=MOVES).frames for _ in range(steps)])


def test_a_seed_decides_a_rollout_and_a_reset_repeats_it(client):
    first, same, other = (client.open(mode="play", image=START["image"], seed=seed) for seed in (0, 0, 1))
    frames = rollout(first)
    assert (frames.shape, frames.dtype, frames.flags.writeable) == ((12, 64, 64, 3), np.uint8, True)
    assert np.array_equal(frames, rollout(same)) and not np.array_equal(frames, rollout(other))
    other.reset(seed=0)
    assert np.array_equal(frames, rollout(other))


def test_a_start_image_may_be_a_file_a_pillow_image_or_of_another_size(client):
    image = Image.fromarray(START["image"])
    file = io.BytesIO()
    image.convert("RGBA").save(file, "PNG")
    starts = [START["image"], image, file.getvalue(), np.asarray(image.resize((256, 256), Image.Resampling.BICUBIC))]
    clean, from_pillow, from_file, from_large = (rollout(client.open(image=start), 1) for start in starts)
    assert np.array_equal(clean, from_pillow) and np.array_equal(clean, from_file) and psnr(from_large, clean) > 30


@pytest.mark.parametrize("form", ["jpeg", "h264"])
def test_lossy_formats_are_decoded(client, form):
    lossy, exact = (rollout(client.open(image=START["image"], format=each)) for each in (form, "raw"))
    assert 28 < psnr(lossy, exact) < 60


def test_handles_on_one_session_take_turns_and_it_outlives_its_client(server, client):
    with Client(f"127.0.0.1:{server.port}") as other:
        session = other.open(image=START["image"])
        handles = [session, other.attach(session.id), client.attach(session.id)]
        assert [handle.step(actions=MOVES).index for handle in handles * 2] == list(range(6))
    assert handles[2].step(actions=MOVES).index == 6
    handles[2].close()
    handles[2].close()
    with pytest.raises(ServiceError) as refusal:
        client.attach(session.id)
    assert (refusal.value.code, server.stats()["total_nbytes"]) == ("unknown_session", 0)


def test_dreamzero_gives_the_same_actions_here_and_a_prompt_stays_in_force(client):
    session = client.open(model="checkpoint", prompt=dreamzero.EVENTS[0]["prompt"])
    for index in range(12):
        fields = dreamzero.observation(index)
        prompt = fields.pop("prompt")
        if index == 10:
            assert session.set_prompt(prompt) == 10
        chunk = session.step(**fields)
        assert chunk.prompt == prompt
        dreamzero.assert_matches(chunk.actions, index)


def test_a_stream_holds_its_controls_and_watchers_see_the_same_chunks(server, client):
    session = client.open(image=START["image"])
    expected = rollout(client.open(image=START["image"]))
    with Client(server.url) as other:
        watching = other.attach(session.id).watch()
        with session.stream() as stream:
            stream.push(actions=np.zeros(3))
            with pytest.raises(ServiceError, match="actions"):
                next(stream)
            number = stream.push(actions=MOVES)
            for chunks in ([next(stream) for _ in range(3)], [next(watching) for _ in range(3)]):
                assert [(chunk.index, chunk.input) for chunk in chunks] == [(0, number), (1, number), (2, number)]
                np.testing.assert_array_equal(np.concatenate([chunk.frames for chunk in chunks]), expected)
        last = session.step(actions=MOVES)
        session.close()
        assert list(watching)[-1].index == last.index


def test_a_fast_producers_oldest_inputs_are_dropped_and_counted(server, client, tmp_path):
    session = client.open(model="puppet")
    with session.stream(fps=0) as stream:
        stream.push(gate=str(tmp_path / "gate"))
        until((tmp_path / "gate.reached").exists)
        newest = [stream.push(gate=str(tmp_path / "second")) for _ in range(10)][-1]
        until(lambda: server.session(session.id)["dropped_inputs"] == 9)
        (tmp_path / "gate").touch()
        before = next(chunk for chunk in stream if chunk.input is not None)  # The puppet also runs with no input.
        (tmp_path / "second").touch()
        assert (before.dropped_inputs, next(stream).input) == (9, newest)


def test_a_streaming_policy_answers_each_pushed_frame_once(client):
    session = client.open("policy")
    lockstep = client.open("policy")
    with session.stream() as stream:
        for index in range(3):
            number = stream.push(**START)
            chunk = next(stream)
            assert (chunk.index, chunk.input) == (index, number)
            np.testing.assert_array_equal(chunk.actions, lockstep.step(**START).actions)


async def test_the_asyncio_client_steps_many_sessions_at_once(server, client):
    async def one(asynchronous):
        async with await asynchronous.open(mode="play", image=START["image"]) as session:
            return np.concatenate([(await session.step(actions=MOVES)).frames for _ in range(3)])

    async with AsyncClient(server.url) as asynchronous:
        rollouts = await asyncio.gather(*(one(asynchronous) for _ in range(40)))
    expected = rollout(client.open(image=START["image"]))
    assert all(np.abs(np.int16(frames) - expected).max() <= 1 for frames in rollouts)  # They are batched.


def test_no_server_is_a_connection_error():
    with socket.socket() as silent, pytest.raises(ConnectionError, match="cannot connect"):
        silent.bind(("127.0.0.1", 0))
        Client(f"ws://127.0.0.1:{silent.getsockname()[1]}")


async def test_an_async_client_can_be_closed_at_any_time(server):
    await AsyncClient(server.url).close()
    async with AsyncClient(server.url) as client:
        session = await client.open(model="puppet")
        await client.close()
        with pytest.raises(ConnectionError):
            await session.step()
    assert server.session(session.id)


def test_loopback_never_goes_through_a_proxy(server, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        variables |= {"no_proxy": "", "NO_PROXY": ""}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for host in ("127.0.0.1", "localhost"):
            with Client(f"{host}:{server.port}", timeout=5) as client:
                client.open(model="puppet").export(tmp_path / "session")
        assert "cpu" in worldsvc("stats", "--port", server.port, **variables).stdout

        with pytest.raises(TimeoutError):
            Client("ws://robots.invalid", timeout=0.5)
        with proxy.accept()[0] as asked:
            assert asked.recv(100).startswith(b"CONNECT robots.invalid:80")
