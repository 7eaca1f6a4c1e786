"""Streams through the socket: TAEHV against the Wan VAE's decoder, and the frames a second that a player gets."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.harness.comparing import Figures, Machine, ratio, report
from benchmarks.harness.serving import serving
from benchmarks.random_models.released import environment, option_flags
from worldsvc.client import Client, Session

_PROMPT = "a cat walks on the grass"
_CHUNKS_TO_FILL = 8  # Then the window is full, and a chunk takes longest.


def decoders(machine: Machine) -> Figures:
    """Two sessions of one server step in turn. The transformer has one layer, so a step is mostly decoding."""
    size = machine.size(gpu="832x480", cpu="416x240", tiny="16x16")
    flags = option_flags(layers=1, size=size, thin_text_encoder=True, decoder="taehv,wan", timesteps=1000, window=3)
    with _client("random-self-forcing", machine, flags) as client:
        sessions = {name: client.open(prompt=_PROMPT, decoder=name) for name in ("taehv", "wan")}
        decoding: dict[str, list[float]] = {name: [] for name in sessions}

        def step(name: str) -> None:
            decoding[name].append(sessions[name].step().timing["decode_ms"] / 1000)

        for name in 2 * list(sessions):  # A stream's first chunk is shorter.
            step(name)
        whole = machine.alternate({name: lambda name=name: step(name) for name in sessions})
    stage = {name: np.array(seconds[-machine.rounds :]) for name, seconds in decoding.items()}
    report(f"Decoding 12 frames of {size} at the released widths, as the server reports it", stage)
    report("The whole step, until the client has the frames", whole)
    return {"decoding": ratio(*stage.values()), "step": ratio(*whole.values())}


def self_forcing(machine: Machine) -> Figures:
    return {"rate": _rate("random-self-forcing", machine, "--option=decoder=taehv")}


def lingbot_world(machine: Machine) -> Figures:
    return {"rate": _rate("random-lingbot-world", machine, "--option=decoder=taehv")}


def decoding_beside(machine: Machine) -> Figures:
    """Self-Forcing with the Wan VAE, whose decoding is worth hiding."""
    places = ["stream", "cuda:1"] if torch.cuda.device_count() > 1 else ["stream"]
    plain = _rate("random-self-forcing", machine)
    return {place: _rate("random-self-forcing", machine, f"--decode-on={place}") / plain for place in places}


@contextmanager
def _client(model: str, machine: Machine, flags: list[str]) -> Iterator[Client]:
    with serving(model, *machine.server_flags, *flags, **environment()) as (url, _), Client(url) as client:
        yield client


def _rate(model: str, machine: Machine, *flags: str) -> float:
    """Of a stream that runs as fast as it can, with a full window."""
    layers, width, height = machine.size(gpu=(30, 832, 480), cpu=(2, 96, 64), tiny=(1, 16, 16))
    is_released = machine.size(gpu=True, cpu=False, tiny=False)
    reductions = option_flags(layers=layers, size=f"{width}x{height}", thin_text_encoder=not is_released)
    start = {"image": np.zeros((height, width, 3), np.uint8)} if "lingbot" in model else {}
    with _client(model, machine, [*reductions, *flags]) as client, client.open(prompt=_PROMPT, **start) as session:
        rate = _frames_a_second(session, chunks=4 * machine.rounds)
    print(f"{model} {' '.join(flags)}, {layers} layers, {width}x{height}: {rate:.1f} frames a second", flush=True)
    return rate


def _frames_a_second(session: Session, chunks: int) -> float:
    with session.stream(fps=0) as stream:
        next(chunk for chunk in stream if chunk.index >= _CHUNKS_TO_FILL)
        started = time.perf_counter()
        frames = sum(len(chunk.frames) for chunk in itertools.islice(stream, chunks))
        return frames / (time.perf_counter() - started)
