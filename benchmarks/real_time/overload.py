"""Streams that want more time than the device has."""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator

import httpx

from benchmarks.harness.serving import serving
from benchmarks.random_models.released import environment, option_flags
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import AsyncClient, AsyncSession, Chunk, ServiceError

LOAD = 0.6
STREAMS = 4
SECONDS = 30
_TABLETOP = {"image": TabletopEnv().reset(seed=0)[0]["image"]}, {"actions": [[0.1, 0]] * 4}
MODELS = {
    "tabletop": ([], *_TABLETOP),
    "sleeping": (option_flags(denoise_ms=240, decode_ms=150, commit_ms=60), {}, {"mouse": [0, 0]}),
}


async def _frames_a_second(chunks: AsyncIterator[Chunk]) -> float:
    started = time.monotonic()
    frames = 0
    async for chunk in chunks:
        frames += len(chunk.frames)
        if (seconds := time.monotonic() - started) > SECONDS:
            break
    return frames / seconds


async def _in_lock_step(session: AsyncSession, inputs: dict) -> AsyncIterator[Chunk]:
    while True:
        yield await session.step(**inputs)


async def _measure(url: str, model: str, start: dict, inputs: dict, has_others: bool) -> None:
    async with AsyncClient(url) as client, httpx.AsyncClient(base_url=url) as http:
        sessions = [await client.open("play", **start) for _ in range(STREAMS + 2)]
        warm = [await sessions[0].step(**inputs) for _ in range(12)]
        step_ms = (await http.get("/stats")).json()["workers"][0]["step_ms"][model]["play"]
        fps = LOAD * len(warm[-1].frames) / (step_ms / 1000)
        streams = [await session.stream(fps) for session in sessions[:STREAMS]]
        try:
            await sessions[-1].stream(fps, require_realtime=True)
            refusal = "accepted"
        except ServiceError as error:
            refusal = error.code
        promised = [stream.realtime for stream in streams]
        for stream in streams:
            await stream.push(**inputs)
        await anext(streams[0])  # Its rate counts from its first chunk.
        readers: list[AsyncIterator[Chunk]] = [*streams]
        if has_others:
            readers += [_in_lock_step(session, inputs) for session in sessions[STREAMS:]]
            job = (await http.post("/v1/videos", json={"prompt": "reach the red disc", "num_frames": 1000})).json()
        rates = await asyncio.gather(*map(_frames_a_second, readers))
        stats = (await http.get("/stats")).json()
        late = {each["id"]: each["late_chunks"] for each in stats["sessions"]}
        shares = [f"{rate / fps:.1%}" for rate in rates]
        print(f"  {model} at {fps:.0f} fps{', with two clients in lock-step and a job' if has_others else ''}")
        print(f"    promised: {promised}; one more that requires it: {refusal}")
        print(f"    of their rate: {', '.join(shares[:STREAMS])}")
        print(f"    late chunks: {[late[session.id] for session in sessions[:STREAMS]]}")
        if has_others:
            progress = (await http.get(f"/v1/videos/{job['id']}")).json()["progress"]
            print(f"    lock-step, of that rate: {', '.join(shares[STREAMS:])}; the job is {progress}% done")
        for session in sessions:
            await session.close()


def run(arguments: argparse.Namespace) -> None:
    print(f"{STREAMS} streams that each need {LOAD:.0%} of the device, for {SECONDS} s")
    for model, (flags, start, inputs) in MODELS.items():
        with serving(model, *flags, **environment()) as (url, _):
            for has_others in (False, True):
                asyncio.run(_measure(url, model, start, inputs, has_others))
