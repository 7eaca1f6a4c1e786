"""From a player's input until the client has the first frame that shows it, with chunks of three latent frames."""

import argparse
import asyncio
import random
import time

import numpy as np

from benchmarks.harness.serving import serving
from benchmarks.random_models.released import environment, option_flags
from worldsvc.client import AsyncClient, AsyncStream

CHUNKS = 25
_PUSHES_A_CHUNK = 20
_MODELS = {
    # The estimate for Self-Forcing on an H100, whose sizes Matrix-Game's networks have.
    "sleeping for an H100's times": ("sleeping", option_flags(denoise_ms=310, decode_ms=170, commit_ms=80), {}),
    "Matrix-Game at 32x32, with the released VAE and 2 layers": (
        "random-matrix-game",
        option_flags(layers=2, size="32x32"),
        {"image": np.zeros((32, 32, 3), np.uint8)},
    ),
}


async def _push(stream: AsyncStream, pushed_at: dict[int, float], interval: float) -> None:
    chance = random.Random(0)
    while True:
        started = time.monotonic()
        pushed_at[await stream.push(mouse=[0, chance.uniform(-0.1, 0.1)])] = started
        await asyncio.sleep(chance.uniform(0, 2 * interval))


async def _mean_seconds(url: str, start: dict, partial: bool, interval: float) -> tuple[float, float]:
    """Of an input, and of a chunk. An input that a newer one replaces is shown with that one."""
    pushed_at: dict[int, float] = {}
    waits = []
    finished_at = []
    async with AsyncClient(url) as client, await client.open(**start) as session:
        for _ in range(10):  # Until its caches are full.
            await session.step()
        stream = await session.stream(partial=partial)
        pushing = asyncio.create_task(_push(stream, pushed_at, interval))
        async for chunk in stream:
            shown = [number for number in pushed_at if chunk.input is not None and number <= chunk.input]
            waits += [time.monotonic() - pushed_at.pop(number) for number in shown]
            if not chunk.partial:
                finished_at.append(time.monotonic())
            if len(finished_at) == CHUNKS:
                break
        pushing.cancel()
    return float(np.mean(waits)), float(np.mean(np.diff(finished_at)))


def run(arguments: argparse.Namespace) -> None:
    print(f"the mean time from an input to its first frame, at the model's own rate, over {CHUNKS} chunks")
    for name, (model, flags, start) in _MODELS.items():
        with serving(model, *flags, **environment()) as (url, _):
            whole, period = asyncio.run(_mean_seconds(url, start, False, 0.75 / _PUSHES_A_CHUNK))
            in_parts, _ = asyncio.run(_mean_seconds(url, start, True, 0.75 / _PUSHES_A_CHUNK))
        figures = f"whole chunks {1000 * whole:.0f} ms, partial {1000 * in_parts:.0f} ms ({in_parts / whole - 1:+.0%})"
        print(f"  {name}, a chunk every {1000 * period:.0f} ms: {figures}", flush=True)
