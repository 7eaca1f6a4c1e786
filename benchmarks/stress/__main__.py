"""Kill sockets, workers and the server at random, on loopback, and check that no answered step is lost or changed.

Every session's chunks must equal, bit for bit, those of a run that nothing disturbed.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass

import httpx
import numpy as np

from benchmarks.harness.serving import free_port, serving
from benchmarks.random_models.released import environment
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import AsyncClient, AsyncSession, Chunk, Client

SMALL_SESSIONS = 4
LARGE_SESSIONS = 2
SESSIONS = SMALL_SESSIONS + LARGE_SESSIONS
PAUSES_S = 0.15, 2  # Before a kill: within a small session's step, or within a large one's move.
MODELS = "tabletop", "rolling"


@dataclass(frozen=True)
class Script:
    """What each session is sent. A session's number is its seed."""

    large_mib: int

    @property
    def budget(self) -> str:
        """Room for one large session and two small ones, so that sessions are moving when the kills come."""
        return f"cpu={self.large_mib + 3}MiB"

    def opening(self, seed: int) -> dict:
        if seed >= SMALL_SESSIONS:
            return {"model": "rolling", "mib": self.large_mib, "seed": seed}
        image = TabletopEnv().reset(seed=seed)[0]["image"]
        return {"model": "tabletop", "mode": "policy" if seed == 0 else "play", "image": image, "seed": seed}

    def inputs(self, seed: int, step: int) -> dict:
        if seed >= SMALL_SESSIONS:
            return {"mib": self.large_mib}
        if seed == 0:
            return TabletopEnv().reset(seed=step)[0] | {"return_frames": True}
        return {"actions": np.random.default_rng([seed, step // 3]).uniform(-1, 1, 2)[None].repeat(4, axis=0)}


def result_of(chunk: Chunk) -> np.ndarray:
    return chunk.actions if chunk.frames is None else chunk.frames


class Target:
    """A server that is started again on the same port and folder."""

    def __init__(self, folder: str, script: Script) -> None:
        self.script = script
        self.port = free_port()
        self._folder = folder
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        flags = ["--port", str(self.port), "--state-dir", self._folder, "--memory-budget", self.script.budget]
        command = [sys.executable, "-m", "worldsvc", "serve", *MODELS, *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | environment())

    def stop(self, number: int) -> None:
        self.process.send_signal(number)
        self.process.wait()

    async def worker(self) -> int:
        """Its process id, once it is ready."""
        async with asyncio.timeout(120), httpx.AsyncClient(base_url=self.url) as http:
            while True:
                with contextlib.suppress(httpx.TransportError):
                    if (worker := (await http.get("/stats")).json()["workers"][0])["alive"]:
                        return worker["pid"]
                await asyncio.sleep(0.1)


async def disturbed_run(target: Target, kills: list[str], rng: random.Random) -> list[list[np.ndarray]]:
    await target.worker()
    chunks: list[list[np.ndarray]] = [[] for _ in range(SESSIONS)]
    stopping = asyncio.Event()

    async def play(session: AsyncSession, seed: int) -> None:
        while not stopping.is_set():
            chunk = await session.step(**target.script.inputs(seed, len(chunks[seed])))
            if chunk.index != len(chunks[seed]):
                raise SystemExit(f"session {seed}: step {len(chunks[seed])} was answered as {chunk.index}")
            chunks[seed].append(result_of(chunk))

    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as players:
        clients = [await stack.enter_async_context(AsyncClient(target.url)) for _ in range(SESSIONS)]
        sessions = [await client.open(**target.script.opening(seed)) for seed, client in enumerate(clients)]
        for seed, session in enumerate(sessions):
            players.create_task(play(session, seed))
        for done, kill in enumerate(kills):
            if done % 20 == 0:
                print(f"{done} of {len(kills)} kills", file=sys.stderr)
            pid = await target.worker()
            before = sum(map(len, chunks))
            async with asyncio.timeout(120):
                while sum(map(len, chunks)) < before + 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            await asyncio.sleep(rng.uniform(0, rng.choice(PAUSES_S)))
            if kill == "socket":
                rng.choice(clients)._connection._socket.transport.abort()
            elif kill == "worker":
                os.kill(pid, signal.SIGKILL)
            else:
                target.stop(signal.SIGKILL)
                target.start()
        stopping.set()
    return chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--large-mib", type=int, default=400, help="the size of each of the two large sessions")
    arguments = parser.parse_args()
    script = Script(arguments.large_mib)
    rng = random.Random(arguments.seed)
    kills = [("worker", "server", *["socket"] * 3)[index % 5] for index in range(arguments.kills)]
    rng.shuffle(kills)
    with tempfile.TemporaryDirectory() as folder:
        target = Target(folder, script)
        try:
            answered = asyncio.run(disturbed_run(target, kills, rng))
        finally:
            target.stop(signal.SIGTERM)
    with serving(*MODELS, "--no-persist", **environment()) as (url, _), Client(url) as client:
        for seed, chunks in enumerate(answered):
            session = client.open(**script.opening(seed))
            for step, result in enumerate(chunks):
                if not np.array_equal(result_of(session.step(**script.inputs(seed, step))), result):
                    raise SystemExit(f"session {seed}: step {step} differs from the undisturbed run")
    steps = sum(map(len, answered))
    large = sum(map(len, answered[SMALL_SESSIONS:]))
    print(f"{dict(Counter(kills))}: all {steps} answered steps, {large} of large sessions, equal the undisturbed run")


if __name__ == "__main__":
    main()
