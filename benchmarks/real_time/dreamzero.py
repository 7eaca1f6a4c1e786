"""DreamZero's actions for a recorded episode, over a slow link. The robot is taken to follow them exactly."""

import argparse
import itertools
from pathlib import Path

import av
import numpy as np

from benchmarks.harness.serving import serving
from benchmarks.real_time.ticks import HZ, ticks
from examples.replay_recording import CAMERAS, PROMPT
from testkit.link import slow_link
from worldsvc.client import Client, Controller, Session

_JOINTS = 7


def _clips(recording: Path, height: int, width: int) -> dict[str, np.ndarray]:
    clips = {}
    for key, name in CAMERAS.items():
        with av.open(recording / name) as container:
            frames = container.decode(video=0)
            clips[key] = np.stack([frame.to_ndarray(format="rgb24", width=width, height=height) for frame in frames])
    return clips


def drive(session: Session, clips: dict[str, np.ndarray], hz: float) -> str:
    actions = [np.zeros(_JOINTS + 1, np.float32)]
    joins = []  # The first tick that each new chunk decides.
    with Controller(session, hz=hz, timeout=60) as robot:
        plan = []
        for tick, *frames in zip(ticks(hz), *clips.values(), strict=False):
            joints, gripper = np.split(actions[-1], [_JOINTS])
            state = {"observation/joint_position": joints, "observation/gripper_position": gripper}
            actions.append(robot.act(**dict(zip(clips, frames, strict=True)), **state, prompt=PROMPT))
            old_plan = plan[1:]
            plan = [actions[-1], *robot._control._episode._plan]
            if tick and len(plan) > len(old_plan):
                promised = sum(itertools.takewhile(bool, map(np.array_equal, old_plan, plan)))
                joins.append(tick + promised)
    steps = np.abs(np.diff(actions, axis=0)).max(axis=1)
    is_join = np.isin(np.arange(len(steps)), joins)
    between = steps[is_join]
    within = steps[1:][~is_join[1:]]
    report = robot.report
    return (
        f"{report.delay:2} ticks in all, {len(joins):2} chunks, {report.held} of {report.ticks} ticks held; "
        f"the mean and the largest step: between chunks {between.mean():.2f} and {between.max():.2f}, "
        f"within {within.mean():.2f} and {within.max():.2f}"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.recording is None:
        print("DreamZero is left out: it needs --recording")
        return
    slowdown = arguments.slowdown
    print(f"DreamZero at {HZ} ticks a second, on a clock that runs {slowdown:g} times as slowly as life")
    with serving(str(arguments.checkpoint)) as (url, _):
        for delay in arguments.delays:
            with slow_link(url, delay * slowdown) as address, Client(address) as client, client.open() as session:
                clips = _clips(arguments.recording, *client.models[0]["robot_metadata"]["image_resolution"])
                print(f"  {delay:.1f} s added: {drive(session, clips, HZ / slowdown)}", flush=True)
