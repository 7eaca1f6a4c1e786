"""Readers get new frames soon, and old ones not at all."""

import numpy as np
import pytest

from tests.support.servers import until
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client
from worldsvc.protocol.backlog import Backlog, Kind

START = TabletopEnv().reset(seed=0)[0]
MOVES = np.tile([0.1, 0], (4, 1))


def test_a_reader_that_acknowledges_is_sent_the_newest_chunk_when_it_is_ready(client, wire):
    session = client.open("play", image=START["image"])
    wire.ask({"type": "watch", "session": session.id, "acknowledges": True})
    for _ in range(40):
        session.step(actions=MOVES)
    received = [wire.receive()]
    while received[-1]["index"] < 39:
        wire.send({"type": "ack", "session": session.id, "chunks": len(received)})
        received.append(wire.receive())
    *early, newest = received
    assert [chunk["index"] for chunk in early] == list(range(len(early)))
    assert newest["skipped_chunks"] == 39 - len(early) > 0


def test_a_program_that_falls_behind_its_client_gets_the_newest_chunk(server, client):
    session = client.open("play", image=START["image"])
    watching = session.watch()
    for _ in range(20):
        session.step(actions=MOVES)
    chunks = [next(watching)]
    while chunks[-1].index < 19:
        chunks.append(next(watching))
    assert len(chunks) <= 2 and chunks[-1].skipped_chunks == 20 - len(chunks)


def test_a_backlog_skips_parts_with_their_chunk_and_keeps_notices():
    backlog = Backlog(limit=2)
    for number in range(3):
        backlog.add(Kind.PART, f"part {number}")
        backlog.add(Kind.NOTICE, f"notice {number}")
        backlog.add(Kind.CHUNK, f"chunk {number}")
    assert [backlog.pop() for _ in range(5)] == ["notice 0", "notice 1", "part 2", "notice 2", "chunk 2"]
    assert backlog.skipped == 2 and not backlog


@pytest.mark.parametrize("model", ["self_forcing", "universal"])
def test_a_chunk_comes_a_latent_frame_at_a_time_and_the_parts_are_the_whole(worlds, model):
    start = {"image": np.zeros((32, 48, 3), np.uint8)} if model == "universal" else {"prompt": "a cat"}
    with Client(worlds.url) as client, Client(worlds.url) as other:
        session = client.open(model=model, seed=1, **start)
        plain = session.fork()
        watching = other.attach(session.id).watch(partial=True)
        for index, sizes in enumerate([(1, 4, 4), (4, 4, 4)]):
            whole = session.step().frames
            parts = [next(watching) for _ in sizes]
            expected = [(index, sum(sizes[:number]), size, number < 2) for number, size in enumerate(sizes)]
            assert [(part.index, part.offset, len(part.frames), part.partial) for part in parts] == expected
            assert np.array_equal(np.concatenate([part.frames for part in parts]), whole)
            assert np.array_equal(plain.step().frames, whole)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_watchers_are_told_when_a_stream_stops(server, client, wire, hangs_up):
    session = client.open("play", image=START["image"])
    wire.ask({"type": "watch", "session": session.id})
    watching = session.watch(until_stopped=True)
    with Client(server.url) as player:
        stream = player.attach(session.id).stream()
        stream.push(actions=MOVES)
        next(stream)
        if not hangs_up:
            stream.stop()
    last = list(watching)[-1]
    notice = until(lambda: (message := wire.receive())["type"] == "session" and message)
    assert (notice["streaming"], notice["next_step"]) == (False, last.index + 1)
