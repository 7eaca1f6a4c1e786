"""A slow link to a server on loopback. It runs in a process of its own, so that it takes no time from its client."""

import asyncio
import contextlib
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

_PIECE_BYTES = 1 << 20
_NARROW_PIECE_BYTES = 4096


@contextlib.contextmanager
def slow_link(url: str, round_trip: float = 0, jitter: float = 0, bytes_a_second: float = 0) -> Iterator[str]:
    """Yields the address to use in place of `url`.

    `jitter` is the share of the round trip by which a reply may be early or late. `bytes_a_second` limits the replies,
    which then queue without a bound, as in the worst of routers.
    """
    arguments = [urlsplit(url).port, round_trip, jitter, bytes_a_second]
    command = [sys.executable, "-P", Path(__file__), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"ws://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


async def _carry(
    source: asyncio.StreamReader, target: asyncio.StreamWriter, delay: Callable[[], float], bytes_a_second: float
) -> None:
    pieces: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        free_at = 0.0
        while (piece := await pieces.get())[1] and not target.is_closing():
            due, data = piece
            free_at = max(free_at, due) + (len(data) / bytes_a_second if bytes_a_second else 0)
            await asyncio.sleep(free_at - time.monotonic())
            target.write(data)
        target.close()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await source.read(_NARROW_PIECE_BYTES if bytes_a_second else _PIECE_BYTES):
            pieces.put_nowait((time.monotonic() + delay(), data))
    pieces.put_nowait((0, b""))
    await delivering


async def _serve(port: int, round_trip: float, jitter: float, bytes_a_second: float) -> None:
    chance = random.Random(0)

    def way_back() -> float:
        return round_trip * (0.5 + chance.uniform(-jitter, jitter))

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=_PIECE_BYTES)
        except ConnectionError:
            to_client.close()
            return
        await asyncio.gather(
            _carry(from_client, to_server, lambda: round_trip / 2, 0),
            _carry(from_server, to_client, way_back, bytes_a_second),
        )

    server = await asyncio.start_server(connect, "127.0.0.1", 0, family=socket.AF_INET, limit=_PIECE_BYTES)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), *map(float, sys.argv[2:])))
