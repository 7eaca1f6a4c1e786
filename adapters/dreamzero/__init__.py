"""DreamZero: a Wan video model that denoises a robot's next actions together with the next frames."""

from worldsvc.adapters.dreamzero.state import DreamZeroStateAdapter

__all__ = ["DreamZeroStateAdapter"]
