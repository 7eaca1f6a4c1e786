"""How far behind a reader falls that can take only a quarter of a stream."""

import argparse
import itertools
import time
from collections.abc import Iterator

import numpy as np
from websockets.sync.client import connect

from benchmarks.harness.serving import serving
from testkit.link import slow_link
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client
from worldsvc.protocol.codec import pack, unpack

SECONDS = 20
SHARE = 0.25
CHUNK_SECONDS = 4 / 30
CHUNK_BYTES = 4 * 64 * 64 * 3

Reading = Iterator[tuple[int, int]]  # Each chunk's index, and how many were skipped.


def our_client(url: str, session_id: str) -> Reading:
    with Client(url) as client:
        for chunk in client.attach(session_id).watch():
            yield chunk.index, chunk.skipped_chunks


def bare_socket(url: str, session_id: str, acknowledges: bool = False) -> Reading:
    with connect(f"{url.replace('http', 'ws', 1)}/v1/session", max_size=None, close_timeout=0) as socket:
        socket.send(pack({"type": "watch", "session": session_id, "acknowledges": acknowledges}))
        chunks = (message for message in map(unpack, socket) if message["type"] == "chunk")
        for count, chunk in enumerate(chunks, start=1):
            yield chunk["index"], chunk["skipped_chunks"]
            if acknowledges:
                socket.send(pack({"type": "ack", "session": session_id, "chunks": count}))


def _lag(reading: Reading, first_chunk_at: float, pause: float = 0) -> str:
    """A promised stream keeps its pace, so a chunk's index says when it was made."""
    end = time.monotonic() + SECONDS
    lags = []
    for index, skipped in itertools.takewhile(lambda _: time.monotonic() < end, reading):  # noqa: B007
        lags.append(time.monotonic() - first_chunk_at - index * CHUNK_SECONDS)
        time.sleep(pause)
    late_half = lags[len(lags) // 2 :]
    return (
        f"{np.median(late_half):5.2f} s behind in the second half, and at most {max(lags):5.2f} s; "
        f"{len(lags)} chunks read, {skipped} skipped"
    )


def run(arguments: argparse.Namespace) -> None:
    print(f"a watcher of a tabletop stream with chunks of {CHUNK_SECONDS:.2f} s, for {SECONDS} s")
    with serving() as (url, _), Client(url) as client:
        session = client.open("play", image=TabletopEnv().reset(seed=0)[0]["image"])
        stream = session.stream()
        stream.push(actions=np.full((4, 2), 0.1))
        first_chunk_at = time.monotonic() if next(stream) else 0
        pause = CHUNK_SECONDS / SHARE
        with slow_link(url, bytes_a_second=SHARE * CHUNK_BYTES / CHUNK_SECONDS) as narrow:
            print("  a link for a quarter, a bare socket:   ", _lag(bare_socket(narrow, session.id), first_chunk_at))
            print("  the same, our client:                  ", _lag(our_client(narrow, session.id), first_chunk_at))
        with slow_link(url, round_trip=0.467, jitter=0.3) as long:
            print("  a wide link of 467 ms ±30%:            ", _lag(our_client(long, session.id), first_chunk_at))
        print("  a slow program, our client:            ", _lag(our_client(url, session.id), first_chunk_at, pause))
        for name, acknowledges in {"a bare socket that sends `ack`:": True, "one that does not:": False}.items():
            print(f"  {name:39}", _lag(bare_socket(url, session.id, acknowledges), first_chunk_at, pause))
