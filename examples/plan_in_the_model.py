"""Model-predictive control: push the red disc to the middle of the real simulator, by trying plans in the model.

Before each move, the session starts over from what the simulator shows. Start `worldsvc serve` first.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

from worldsvc.adapters.tabletop import TabletopEnv, world
from worldsvc.client import Client, Session

GOAL = np.array([0.5, 0.5])  # Positions are in [0, 1].
NEAR = 0.06
MOST_DECISIONS = 25
CANDIDATES = 64
STEPS = 3

Planner = Callable[[Session, np.random.Generator], np.ndarray]


def centres(maps: np.ndarray) -> np.ndarray:
    """The (x, y) of the bright spot in each map [..., h, w]."""
    weights = np.maximum(maps, 0) ** 2 + 1e-9
    places = (np.arange(maps.shape[-1]) + 0.5) / maps.shape[-1]
    return np.stack([weights.sum(-2) @ places, weights.sum(-1) @ places], axis=-1) / weights.sum((-2, -1))[..., None]


def in_frames(frames: np.ndarray) -> np.ndarray:
    """Where the pusher and the red disc are in each frame, by their colours."""
    differences = np.abs(frames[..., None, :, :, :] - world.PAINTS[:2, None, None]).sum(-1)
    return centres(differences < 100)


def in_latents(latents: np.ndarray) -> np.ndarray:
    """The same from latents [..., 16, 1, 8, 8]. This model's have a map for each of four objects in four frames."""
    return centres(latents[..., -4:-2, 0, :, :])


def cost(places: np.ndarray) -> np.ndarray:
    """The disc should be near the goal, and the pusher behind the disc."""
    pusher, disc = places[..., 0, :], places[..., 1, :]
    distance = np.linalg.norm(disc - GOAL, axis=-1, keepdims=True)
    behind = disc + 0.17 * (disc - GOAL) / np.maximum(distance, NEAR)
    return distance[..., 0] + 0.5 * np.linalg.norm(pusher - behind, axis=-1)


def held(angles: np.ndarray, speeds: np.ndarray | float = 1) -> np.ndarray:
    """Actions [..., 4, 2] that keep each heading for a step."""
    velocities = np.stack([speeds * np.cos(angles), speeds * np.sin(angles)], axis=-1)
    return velocities[..., None, :].repeat(4, axis=-2)


def by_rollout(session: Session, random: np.random.Generator) -> np.ndarray:
    """One request tries many curved paths, and decodes no frame."""
    angles = random.uniform(0, 2 * np.pi, (CANDIDATES, 1)) + random.normal(0, 0.8, (CANDIDATES, STEPS)).cumsum(axis=1)
    plans = held(angles, random.uniform(0.3, 1, (CANDIDATES, STEPS)))
    latents = session.rollout(actions=plans, outputs=["latents"])["latents"]
    return plans[cost(in_latents(latents)).sum(axis=1).argmin(), 0]


def by_forks(session: Session, random: np.random.Generator) -> np.ndarray:
    """For comparison: a fork, a step and a close for each of eight moves."""
    moves = held(np.arange(8) * np.pi / 4)
    endings = []
    for move in moves:
        with session.fork() as fork:
            endings.append(fork.step(actions=move).frames[-1])
    return moves[cost(in_frames(np.stack(endings))).argmin()]


def push(client: Client, plan: Planner, seed: int, seconds: list[float]) -> bool:
    """Says whether the disc has reached the goal. Each decision's time is added to `seconds`."""
    env = TabletopEnv()
    frame = env.reset(seed=seed)[0]["image"]
    random = np.random.default_rng(seed)
    with client.open("play", image=frame) as session:
        for _ in range(MOST_DECISIONS):
            started = time.perf_counter()
            session.reset(image=frame)
            actions = plan(session, random)
            seconds.append(time.perf_counter() - started)
            for action in actions:
                frame = env.step(action)[0]["image"]
            if np.linalg.norm(in_frames(frame)[1] - GOAL) < NEAR:
                return True
    return False


def is_far(seed: int) -> bool:
    frame = TabletopEnv().reset(seed=seed)[0]["image"]
    return bool(np.linalg.norm(in_frames(frame)[1] - GOAL) > 2 * NEAR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--episodes", type=int, default=3)
    arguments = parser.parse_args()
    seeds = list(filter(is_far, range(10 * arguments.episodes)))[: arguments.episodes]
    planners = {f"a rollout of {CANDIDATES} plans of {STEPS} steps": by_rollout, "8 forks of 1 step": by_forks}
    with Client(arguments.url) as client:
        for name, plan in planners.items():
            seconds: list[float] = []
            successes = sum(push(client, plan, seed, seconds) for seed in seeds)
            print(f"{name}: {successes} of {len(seeds)} reached the goal; {np.median(seconds):.2f} s a decision")


if __name__ == "__main__":
    main()
