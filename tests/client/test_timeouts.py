import socket

import pytest

from worldsvc.client import Client


def test_a_step_that_times_out_is_still_carried_out_once_and_the_session_goes_on(client, tmp_path):
    session = client.open(model="puppet")
    with pytest.raises(TimeoutError, match=r"step: the server has not answered within 0\.05 s"):
        session.step(gate=str(tmp_path / "gate"), timeout=0.05)
    with pytest.raises(TimeoutError, match="mark"):
        session.mark(timeout=0.05)
    (tmp_path / "gate").touch()
    assert session.step().actions.item() == 2


def test_a_stream_goes_on_after_a_read_has_timed_out(client):
    with client.open("camera", model="puppet").stream(timeout=1) as stream:
        with pytest.raises(TimeoutError, match="the next chunk"):
            next(stream)
        stream._stream._timeout = None
        stream.push(camera=[[[0, 0, 0]]])
        assert next(stream).index == 0


def test_the_clients_timeout_covers_a_server_that_never_greets():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError, match="connecting"):
        Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
