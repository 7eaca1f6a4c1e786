"""Planning and learning in `tabletop`, through the socket: rollouts against forks, and many environments."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness.comparing import Figures, Machine, ratio, spread
from benchmarks.harness.serving import serving
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, Session
from worldsvc.client.gym import RemoteEnv, RemoteVectorEnv

STEPS = 4
ENV_STEPS = 8
STREAM_CHUNKS = 20


def run(machine: Machine) -> Figures:
    candidates, environments = machine.size(gpu=(64, 32), cpu=(64, 32), tiny=(2, 2))
    start = TabletopEnv().reset(seed=0)[0]["image"]
    plans = np.random.default_rng(0).uniform(-1, 1, (candidates, STEPS, 4, 2))
    with serving("tabletop", *machine.server_flags) as (url, _), Client(url) as client:
        with client.open(image=start) as session:
            levels = np.abs(np.int16(session.rollout(actions=plans)["frames"]) - by_forks(session, plans)).max()
            if levels > 1:
                raise SystemExit(f"a rollout's frames differ from the forks' by {levels} levels")
            sides = {name: partial(session.rollout, actions=plans, outputs=[name]) for name in ("latents", "frames")}
            planning = machine.alternate(sides | {"forks": partial(by_forks, session, plans)})
            rates = [stream_rate(client, start, sides.get(name)) for name in (None, "frames")]
        envs = {"many": RemoteVectorEnv(client, start, environments), "one": RemoteEnv(client, start)}
        for env in envs.values():
            env.reset(seed=0)
            play(env)
        learning = machine.alternate({name: partial(play, env) for name, env in envs.items()})
    rows = {
        f"{candidates} candidates of {STEPS} steps, latents only": (planning["latents"], planning["forks"], 10),
        "the same with frames": (planning["frames"], planning["forks"], 3),
        f"a step of one among {environments} environments": (
            learning["many"] / (ENV_STEPS * environments),
            learning["one"] / ENV_STEPS,
            3,
        ),
    }
    print(f"{'':42}{'ours':26}{'one at a time':26}{'gain':>6}{'target':>8}")
    for title, (ours, theirs, target) in rows.items():
        print(f"{title:42}{spread(ours):26}{spread(theirs):26}{ratio(ours, theirs):5.1f}x{target:7}x")
    print(f"A rollout's frames differ from the forks' by at most {levels} of 255 levels.")
    print("A stream at 10 frames a second gets {:.1f} alone, and {:.1f} beside rollouts with frames.".format(*rates))
    return {title: ratio(ours, theirs) for title, (ours, theirs, _) in rows.items()}


def by_forks(session: Session, plans: np.ndarray) -> np.ndarray:
    futures = []
    for plan in plans:
        with session.fork() as fork:
            futures.append([fork.step(actions=actions).frames for actions in plan])
    return np.array(futures)


def stream_rate(client: Client, start: np.ndarray, meanwhile: Callable[[], object] | None) -> float:
    with client.open(image=start) as session, session.stream(fps=10) as stream, ThreadPoolExecutor(1) as pool:
        stream.push(actions=np.zeros((4, 2)))
        next(stream)
        started = time.perf_counter()
        reading = pool.submit(
            lambda: (sum(len(next(stream).frames) for _ in range(STREAM_CHUNKS)), time.perf_counter())
        )
        while meanwhile and not reading.done():
            meanwhile()
        frames, ended = reading.result()
    return frames / (ended - started)


def play(env: RemoteEnv | RemoteVectorEnv) -> None:
    for _ in range(ENV_STEPS):
        env.step(env.action_space.sample())
