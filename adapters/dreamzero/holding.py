"""Sampling a chunk that joins the actions which a robot is carrying out meanwhile.

This is real-time chunking (arXiv 2506.07339) without its gradient through the network, which 14B weights cannot afford.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worldsvc.adapters.dreamzero import observation
from worldsvc.adapters.dreamzero.config import DreamZeroConfig
from worldsvc.sdk import Values, to_device

_PULLED_ROWS = 4  # After the promised ones.


@dataclass(frozen=True)
class HeldActions:
    """Both tensors are float32 [1, horizon, action_dim]."""

    target: Tensor  # The robot's plan, normalised.
    weight: Tensor  # 1 where it is promised, less and less after that, and 0 where the model is free.

    def steer(self, sample: Tensor, velocity: Tensor, sigma: float) -> Tensor:
        """The velocity whose estimate of the clean actions lies `weight` of the way from the model's to the target."""
        return velocity.lerp((sample - self.target) / sigma, self.weight)


def held_actions(inputs: Values, config: DreamZeroConfig, device: torch.device) -> HeldActions | None:
    promised = inputs.get("promised", 0)
    if not promised:
        return None
    # Where the plan ends, the robot would stay at its last position.
    ticks = np.arange(min(promised + _PULLED_ROWS, config.head.action_horizon))
    plan = observation.normalise_actions(inputs["plan"].take(ticks, axis=0, mode="clip"), inputs, config)
    pull = 1 - (ticks + 1 - promised) / (_PULLED_ROWS + 1)

    target = np.zeros((1, config.head.action_horizon, config.head.action_dim), np.float32)
    weight = np.zeros_like(target)
    rows, columns = plan.shape
    target[0, :rows, :columns] = plan
    weight[0, :rows, :columns] = pull.clip(max=1)[:, None]
    return HeldActions(to_device(torch.from_numpy(target), device), to_device(torch.from_numpy(weight), device))
