"""The time of a DreamZero call on a recording: ours, against the same call from stock modules.

python -m benchmarks.dreamzero_call CHECKPOINT RECORDING
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.stock_dreamzero import StockDreamZero
from examples.replay_recording import observations
from worldsvc.diffusion.workspace import Workspace
from worldsvc.engine import devices
from worldsvc.engine.adapter import Step, find_adapters
from worldsvc.engine.validation import validate
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager

Policy = Callable[[dict[str, Any]], np.ndarray]


def our_sessions(checkpoint: Path) -> Callable[[], Policy]:
    (adapter,) = find_adapters([str(checkpoint)], {})
    model, fields = (
        adapter.load(torch.device("cpu"), torch.float32, Workspace()),
        adapter.describe().modes["policy"].inputs,
    )

    def new_session() -> Policy:
        step = Step("benchmark", SessionStateManager(), "policy")
        finish(model.open(step, {}, None))
        return lambda observation: finish(model.step(step, validate(observation, fields)))["actions"]

    return new_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--calls", type=int, default=4, help="best a whole number of windows of 4")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    devices.prepare(torch.device("cpu"), torch.float32)
    episode = list(observations(arguments.recording, arguments.calls))
    uncached, keeping = (StockDreamZero(arguments.checkpoint, keeps_window) for keeps_window in (False, True))
    new_session = our_sessions(arguments.checkpoint)
    for policy in (keeping.infer, new_session()):
        policy(episode[0])  # Warm-up.
    keeping.reset()

    policies = new_session(), uncached.infer, keeping.infer
    seconds = np.zeros((len(episode), len(policies)))
    print(f"{arguments.threads} threads, float32\ncall    ours  stock, nothing cached  stock, window kept")
    for call, observation in enumerate(episode):
        actions = []
        for side, policy in enumerate(policies):
            started = time.perf_counter()
            actions.append(policy(observation))
            seconds[call, side] = time.perf_counter() - started
        if not np.ptp(actions, axis=0).max() <= 5e-4:
            raise SystemExit("the actions disagree, so the times cannot be compared")
        print_row(str(call), *seconds[call])
    print_row("mean", *seconds.mean(0))


def print_row(label: str, ours: float, uncached: float, keeping: float) -> None:
    cells = [f"{stock:.2f} s = {stock / ours:4.1f}x" for stock in (uncached, keeping)]
    print(f"{label:>4}  {ours:4.2f} s  {cells[0]:>21}  {cells[1]:>18}", flush=True)


if __name__ == "__main__":
    main()
