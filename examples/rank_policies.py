"""Scoring policies inside the model, with a vector environment, and checking the ranking in the real simulator.

The task is to reach the red disc, in as few steps as possible. Start `worldsvc serve` first.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np

from worldsvc.adapters.tabletop import TabletopEnv, world
from worldsvc.client import Client
from worldsvc.client.gym import RemoteVectorEnv

STEPS = 8
TOUCHING = 11.5  # Pixels between the centres.

Policy = Callable[[np.ndarray], np.ndarray]  # From a frame to a velocity.


def offset(frame: np.ndarray) -> np.ndarray:
    """From the pusher to the red disc, as (x, y) in pixels."""
    pusher, disc = (np.argwhere(np.abs(frame - paint).sum(axis=2) < 100).mean(axis=0) for paint in world.PAINTS[:2])
    return (disc - pusher)[::-1]


def straight(frame: np.ndarray) -> np.ndarray:
    heading = offset(frame)
    return heading / np.linalg.norm(heading)


def veering(frame: np.ndarray) -> np.ndarray:
    """It steers 60 degrees off, as with a camera that is mounted askew."""
    return straight(frame) @ np.array([[0.5, -0.866], [0.866, 0.5]])


def touches(frames: np.ndarray) -> bool:
    return any(np.linalg.norm(offset(frame)) < TOUCHING for frame in frames)


def in_the_model(client: Client, policy: Policy, episodes: int) -> float:
    """The mean return. Each step that does not end at the disc costs 1."""
    scenes = itertools.cycle(TabletopEnv().reset(seed=seed)[0]["image"] for seed in range(episodes))
    envs = RemoteVectorEnv(
        client,
        start=lambda random: next(scenes),
        num_envs=episodes,
        reward=lambda frames, actions: [touches(each) - 1 for each in frames],
        terminated=lambda frames: [touches(each) for each in frames],
    )
    frames, _ = envs.reset(seed=0)
    returns = np.zeros(episodes)
    is_running = np.ones(episodes, bool)  # Only each environment's first episode counts.
    for _ in range(STEPS):
        frames, rewards, terminated, _, _ = envs.step(np.stack([policy(frame) for frame in frames]))
        returns += is_running * rewards
        is_running &= ~terminated
    envs.close()
    return float(returns.mean())


def in_the_simulator(policy: Policy, seed: int) -> int:
    env = TabletopEnv()
    frames = [env.reset(seed=seed)[0]["image"]]
    for step in range(STEPS):
        velocity = policy(frames[-1])
        frames = [env.step(velocity)[0]["image"] for _ in range(4)]
        if touches(np.stack(frames)):
            return -step
    return -STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="ws://127.0.0.1:8000")
    parser.add_argument("--episodes", type=int, default=32)
    arguments = parser.parse_args()
    imagined, real = {}, {}
    with Client(arguments.url) as client:
        for policy in (veering, straight):
            name = policy.__name__
            imagined[name] = in_the_model(client, policy, arguments.episodes)
            real[name] = float(np.mean([in_the_simulator(policy, seed) for seed in range(arguments.episodes)]))
            print(f"{name}: a return of {imagined[name]:.2f} in the model, and {real[name]:.2f} in the simulator")
    best = [max(scores, key=scores.__getitem__) for scores in (imagined, real)]
    print("the model prefers {}, and the simulator {}".format(*best))


if __name__ == "__main__":
    main()
