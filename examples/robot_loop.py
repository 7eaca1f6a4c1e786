"""A robot that never waits: it acts at every tick, while the policy thinks. Start `worldsvc serve` first."""

import sys
import time

from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client, Controller

HZ = 15

env = TabletopEnv()
observation, info = env.reset(seed=0)
done = False

with Client(*sys.argv[1:2]) as client, client.open(mode="policy") as session, Controller(session, hz=HZ) as robot:
    while not done:
        action = robot.act(image=observation["image"], state=observation["state"], prompt=observation["prompt"])
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        time.sleep(1 / HZ)  # A real robot's own clock does this.

outcome = "success" if info["success"] else "failure"
print(f"{observation['prompt']}: {outcome} after {robot.report.ticks} ticks, {robot.report.held} without an action")
