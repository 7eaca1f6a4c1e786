"""Noise levels."""

from typing import TypeVar

import torch
from torch import Tensor

TRAINING_STEPS = 1000  # The timestep of pure noise.

_Sigma = TypeVar("_Sigma", float, Tensor)


def shift_sigma(sigma: _Sigma, shift: float) -> _Sigma:
    """Move a noise level in [0, 1] towards 1, as Wan's schedules do."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def training_sigmas(shift: float) -> Tensor:
    """The noise level of each timestep from 0 to 1000.

    The originals compute these in float32. A timestep that is rounded otherwise can move the latents by 2e-4.
    """
    falling = torch.linspace(1, 0, TRAINING_STEPS + 1, dtype=torch.float32, device="cpu")
    return shift_sigma(falling, shift).flip(0)
