"""The built-in world model, and the simulated world that it was trained on."""

from worldsvc.adapters.tabletop.env import TabletopEnv

__all__ = ["TabletopEnv"]
