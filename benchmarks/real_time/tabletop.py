"""The built-in policy over a slow link: with a controller, and beside it by asking and waiting."""

import argparse
import itertools
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from benchmarks.harness.serving import serving
from benchmarks.real_time.ticks import HZ, ticks
from testkit.link import slow_link
from worldsvc.adapters.tabletop import TabletopEnv, world
from worldsvc.client import Chunk, Client, Controller, Session

LINKS = [(0, 0), *itertools.product((0.2, 0.333, 0.467), (0, 0.3))]  # The round trip's seconds, and its jitter.
CHUNK_TICKS = 4
_PROMPT_TRIALS = 8
_LONG_RUN_TICKS = 300


@dataclass
class Tally:
    successes: int = 0
    ticks: int = 0
    held: int = 0
    act_seconds: list[float] = field(default_factory=list)


def with_a_controller(session: Session, env: TabletopEnv, observation: dict, tally: Tally) -> None:
    with Controller(session, hz=HZ) as robot:
        for tick in ticks():
            started = time.perf_counter()
            action = robot.act(**observation)
            if tick:
                tally.act_seconds.append(time.perf_counter() - started)
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
    tally.successes += info["success"]
    tally.ticks += robot.report.ticks
    tally.held += robot.report.held


def by_asking_and_waiting(session: Session, env: TabletopEnv, observation: dict, tally: Tally) -> None:
    """The world goes on while it waits, except for its first chunk."""
    actions = deque(session.step(**observation).actions)
    frames = []
    answer: Future[Chunk] | None = None
    with ThreadPoolExecutor(1) as asker:
        for _ in ticks():
            if answer is not None and answer.done():
                actions += list(answer.result().actions)
                answer = None
            tally.ticks += 1
            tally.held += not actions
            observation, _, terminated, truncated, info = env.step(actions.popleft() if actions else np.zeros(2))
            frames.append(observation["image"])
            if terminated or truncated:
                break
            if not actions and answer is None:
                answer = asker.submit(session.step, image=np.stack(frames[-CHUNK_TICKS:]), state=observation["state"])
    tally.successes += info["success"]


def ticks_until_a_prompt_shows(session: Session, seed: int) -> int:
    """The scene stands still, with discs far to either side. So the direction of an action tells its prompt."""
    scene = np.float32([[0.5, 0.5], [0.1, 0.5], [0.5, 0.1], [0.9, 0.5]])
    observation = {"image": world.render(scene), "state": scene[0]}
    changed_at = 12 + seed
    session.reset()
    with Controller(session, hz=HZ) as robot:
        for tick in ticks():
            action = robot.act(**observation, prompt=f"reach the {'red' if tick < changed_at else 'blue'} disc")
            if tick >= changed_at and (action[0] > 0.5 or tick > changed_at + 60):
                break
    return tick - changed_at


def held_in_a_long_run(session: Session) -> float:
    """An episode is so short that its first answer covers much of it."""
    env = TabletopEnv()
    observation, _ = env.reset(seed=0)
    session.reset()
    with Controller(session, hz=HZ) as robot:
        for _ in itertools.islice(ticks(), _LONG_RUN_TICKS):
            observation, *_ = env.step(robot.act(**observation))
    return robot.report.held / robot.report.ticks


def run(arguments: argparse.Namespace) -> None:
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.episodes)
    print(f"tabletop at {HZ} ticks a second, {len(seeds)} episodes each")
    ours = f"controller: success    held  in {_LONG_RUN_TICKS} ticks  act p99  new prompt (limit)"
    print(f"round trip      | {ours} | ask and wait: success    held")
    with serving() as (url, _):
        for round_trip, jitter in LINKS:
            with slow_link(url, round_trip, jitter) as address:
                print(f"{1000 * round_trip:3.0f} ms{f', ±{jitter:.0%}' if jitter else '':9}", end=" | ")
                print(_row(address, seeds, round_trip * (1 + jitter)), flush=True)


def _row(address: str, seeds: range, longest_round_trip: float) -> str:
    """The two ways run side by side, so each is also the other's load."""
    with ThreadPoolExecutor(1) as beside, Client(address) as client, client.open("policy") as session:
        waiting = beside.submit(_episodes, address, seeds, by_asking_and_waiting)
        ours = _episodes(address, seeds, with_a_controller)
        theirs = waiting.result()
        prompt_ticks = max(ticks_until_a_prompt_shows(session, trial) for trial in range(_PROMPT_TRIALS))
        held_at_length = held_in_a_long_run(session)
    limit = round(longest_round_trip * HZ) + 2 * CHUNK_TICKS
    return (
        f"{ours.successes / len(seeds):19.0%} {ours.held / ours.ticks:7.1%} {held_at_length:13.1%} "
        f"{1000 * np.percentile(ours.act_seconds, 99):5.2f} ms {prompt_ticks:5} ticks ({limit:2})    | "
        f"{theirs.successes / len(seeds):21.0%} {theirs.held / theirs.ticks:7.1%}"
    )


def _episodes(address: str, seeds: range, drive) -> Tally:
    tally = Tally()
    env = TabletopEnv()
    with Client(address) as client, client.open("policy") as session:
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            session.reset(prompt=observation["prompt"])
            drive(session, env, observation, tally)
    return tally
