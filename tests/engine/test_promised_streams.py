"""Promising streams their rate. One of the metronome takes 47% of a worker, so one fits and two do not."""

import socket

import pytest

from tests.support.servers import PLUGIN, PUPPET, Server, hold, until, worldsvc
from worldsvc.client import Client, ServiceError

METRONOME = PLUGIN / "metronome_model"


@pytest.fixture(scope="module")
def shared_server():
    with Server(METRONOME, PUPPET) as server:
        yield server


def test_the_stream_that_fits_is_promised_and_the_next_is_told_or_refused(server, client):
    first, second, third = (client.open() for _ in range(3))
    promised = first.stream(require_realtime=True)
    left_over = second.stream()
    with pytest.raises(ServiceError, match=r"needs \d\d% of the device's time") as refusal:
        third.stream(require_realtime=True)
    assert (promised.realtime, left_over.realtime, refusal.value.code) == (True, False, "over_capacity")
    assert [next(left_over).index for _ in range(2)] == [0, 1] and third.step().index == 0  # Nobody starves.
    assert f"session {second.id!r} streams on the time that is left" in server.log

    stats = server.stats()
    device = stats["devices"]["cpu"]
    assert 0.47 <= device["committed_time"] < 0.95 and device["wanted_time"] >= 0.94
    assert stats["workers"][0]["step_ms"]["metronome"]["play"] >= 200
    assert [each["realtime"] for each in stats["sessions"]] == [True, False, False]
    assert 'worldsvc_committed_time{device="cpu"} 0.' in server.http.get("/metrics").text
    assert "committed time" in worldsvc("stats", "--port", server.port).stdout

    promised.stop()
    until(lambda: next(left_over) and left_over.realtime)
    left_over.stop()
    assert server.stats()["devices"]["cpu"]["committed_time"] == 0


def test_a_promise_outlasts_a_lost_socket_and_not_a_closed_one(server):
    def committed():
        return server.stats()["devices"]["cpu"]["committed_time"]

    with Client(server.url) as client:
        session_id = client.open().id
    for is_lost in (False, True):
        with server.robot("/v1/session") as wire:
            assert wire.ask({"type": "stream", "session": session_id})["realtime"]
            if is_lost:
                wire.socket.socket.shutdown(socket.SHUT_RDWR)
        until(lambda: not server.session(session_id)["streaming"])
        assert bool(committed()) == is_lost


def test_a_rate_beyond_the_device_is_served_late_and_counted(server, client):
    session = client.open()
    with pytest.raises(ServiceError, match="cannot be promised"):
        session.stream(0, require_realtime=True)
    with session.stream(1000) as stream:
        assert [next(stream).index for _ in range(3)] == [0, 1, 2] and not stream.realtime
    assert server.session(session.id)["late_chunks"] == server.session(session.id)["steps"]
    assert 'worldsvc_late_chunks_total{model="metronome"}' in server.http.get("/metrics").text


def test_a_step_that_waits_for_the_device_takes_the_controls_that_came_meanwhile(server, client, tmp_path):
    session = client.open()
    with server.robot("/?model=puppet") as robot:
        hold(robot, "in the way", tmp_path / "gate", one_slice=True)
        stream = session.stream()
        stream.push(shade=10)
        newest = stream.push(shade=200)
        until(lambda: server.session(session.id)["dropped_inputs"])
        (tmp_path / "gate").touch()
    chunks = [next(stream) for _ in range(2)]
    assert [(chunk.index, chunk.input, chunk.frames.max()) for chunk in chunks] == [(0, newest, 200), (1, newest, 200)]
    assert "input_to_frame_ms" in chunks[0].timing and "input_to_frame_ms" not in chunks[1].timing


@pytest.mark.slow
def test_sessions_and_streams_go_to_the_worker_with_time_to_spare():
    with Server(METRONOME, "--workers", 2) as server, Client(server.url) as client:
        until(lambda: sum(worker["alive"] for worker in server.stats()["workers"]) == 2)
        first, other, second = (client.open() for _ in range(3))
        busy = server.session(first.id)["worker"]
        assert server.session(second.id)["worker"] == busy != server.session(other.id)["worker"]
        first.stream(require_realtime=True)
        assert [server.session(client.open().id)["worker"] for _ in range(3)] == [1 - busy] * 3
        second.step()
        assert next(second.stream(require_realtime=True)).index == 1
        assert server.session(second.id)["worker"] != busy


@pytest.mark.slow
def test_a_stream_that_lost_its_promise_by_a_move_goes_back_when_there_is_time_again():
    with Server(METRONOME, "--workers", 2) as server, Client(server.url) as client:
        until(lambda: sum(worker["alive"] for worker in server.stats()["workers"]) == 2)
        mover, settled = (client.open() for _ in range(2))
        for session in (mover, settled):
            session.stream(require_realtime=True)
        home = server.session(mover.id)["worker"]
        server.http.post(f"/v1/workers/{home}/drain").raise_for_status()
        steps = server.session(mover.id)["steps"]
        until(lambda: server.session(mover.id)["steps"] > steps + 1)
        assert [server.session(each.id)["realtime"] for each in (mover, settled)] == [False, True]
        server.http.post(f"/v1/workers/{home}/resume").raise_for_status()
        until(lambda: server.session(mover.id)["realtime"])
        assert server.session(mover.id)["worker"] == home
