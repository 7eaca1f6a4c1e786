"""What the clients send, and what a server that nothing disturbs answers."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field

import httpx
import numpy as np

from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client
from worldsvc.protocol.description import Mode
from worldsvc.testing.inputs import random_inputs

SEEDS = range(3)
# The second job's chunks are large enough to cross in shared memory.
JOBS = [
    {"model": "tabletop", "prompt": "reach the red disc", "num_frames": 21},
    {"model": "wan", "prompt": "a cat", "size": "384x256", "num_frames": 5, "num_inference_steps": 1},
]
SKIPPED = "chunks that slow readers skipped"
tally: Counter[str] = Counter()


@dataclass
class Episode:
    opening: dict
    inputs: list[dict]
    answers: list[np.ndarray] = field(default_factory=list)

    def check(self, index: int, answer: np.ndarray, role: str) -> None:
        """Batches may round otherwise than single steps: by a level in frames, and far less in actions."""
        expected = self.answers[index]
        difference = np.abs(answer.astype(float) - expected).max() if answer.shape == expected.shape else np.inf
        if not difference <= (1 if expected.dtype == np.uint8 else 1e-4):
            raise AssertionError(f"{role}: the answer to step {index} is off by {difference}")
        tally.update([role, "steps that differ by rounding"] if difference else [role])


def answer_of(chunk) -> np.ndarray:
    return chunk.actions if chunk.frames is None else chunk.frames


def record_episodes(url: str, steps: int) -> dict[str, list[Episode]]:
    def scene(seed: int) -> dict:
        return TabletopEnv().reset(seed=seed)[0]

    def play(seed: int, moves: int) -> Episode:
        """A move is held for four steps, and the last one to the end."""
        drawn = np.random.default_rng(seed).uniform(-1, 1, (moves, 1, 2)).repeat(4, axis=1)
        inputs = [{"actions": drawn[min(step // 4, moves - 1)]} for step in range(steps)]
        return Episode({"model": "tabletop", "mode": "play", "image": scene(seed)["image"], "seed": seed}, inputs)

    with Client(url) as client:
        (dreamzero,) = (each for each in client.models if each["family"] == "dreamzero")
        fields = Mode.model_validate(dreamzero["modes"]["policy"]).inputs
        episodes = {
            "play": [play(seed, steps) for seed in SEEDS],
            "held": [play(seed, 1) for seed in SEEDS],
            "policy": [
                Episode({"model": "tabletop", "mode": "policy"}, [scene(1000 * seed + step) for step in range(steps)])
                for seed in SEEDS
            ],
            "dreamzero": [Episode({"model": dreamzero["name"]}, [random_inputs(fields, n) for n in range(steps // 4)])],
        }
        for episode in (each for some in episodes.values() for each in some):
            with client.open(**episode.opening) as session:
                episode.answers = [answer_of(session.step(**inputs)) for inputs in episode.inputs]
    return episodes


def record_jobs(url: str) -> list[tuple[dict, str]]:
    """Each request, with a digest of its frames."""
    requests = [job | {"seed": 1, "output_format": "npy"} for job in JOBS]
    answers = [httpx.post(f"{url}/v1/videos/sync", json=each, timeout=120).raise_for_status() for each in requests]
    return [(request, digest(answer.content)) for request, answer in zip(requests, answers, strict=True)]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
