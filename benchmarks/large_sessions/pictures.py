"""Large pictures that are sent with `open`, beside a small session's steps."""

import asyncio
import io
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.large_sessions.bench import Bystander, bench
from worldsvc.client import AsyncClient

SENDERS = 32


def run(device: str) -> None:
    for name, file in {"photos of 12 MP": _photo(), "PNGs of 8000x8000": _blank_png()}.items():
        with bench(1, "tabletop", f"--device={device}") as on, Bystander(on.server.url) as bystander:
            before = _peak_mib(on.server.process.pid)
            with bystander.watching(f"{SENDERS} {name}") as remarks:
                asyncio.run(_open_all(on.server.url, file))
                remarks.append(f"the server's peak grew by {_peak_mib(on.server.process.pid) - before} MiB")


async def _open_all(url: str, file: bytes) -> None:
    async def open_one() -> None:
        async with AsyncClient(url) as client:
            await client.open(model="tabletop", image=file)

    await asyncio.gather(*(open_one() for _ in range(SENDERS)))


def _photo() -> bytes:
    coarse = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    return _saved(Image.fromarray(coarse).resize((4000, 3000)), "JPEG")


def _blank_png() -> bytes:
    return _saved(Image.new("L", (8000, 8000)), "PNG")


def _saved(image: Image.Image, form: str) -> bytes:
    file = io.BytesIO()
    image.save(file, form)
    return file.getvalue()


def _peak_mib(pid: int) -> int:
    line = next(each for each in Path(f"/proc/{pid}/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) >> 10
