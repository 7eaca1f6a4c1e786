"""LingBot-World's noise levels, which come from another table than Self-Forcing's."""

from collections.abc import Sequence

import torch

from worldsvc.sdk.wan import TRAINING_STEPS, FewStepSampler, WanTransformer, shift_sigma

_HIGHEST_SIGMA = 0.999  # Before the shift.


def noise_levels(steps: Sequence[int], shift: float) -> tuple[list[int], list[float], list[float]]:
    """Each step's timestep and its sigma, and the sigma of the noise that the step adds for the next one.

    Timesteps are truncated, so neighbouring entries of the table often share one. The original looks sigma up by it
    again: the first such entry for the clean sample, and the second for the noise.
    """
    highest = torch.tensor(_HIGHEST_SIGMA, dtype=torch.float32).item()
    table = shift_sigma(torch.linspace(highest, 0, TRAINING_STEPS + 1, dtype=torch.float64)[:-1], shift)
    truncated = (TRAINING_STEPS * table).long()
    timesteps = [int(truncated[TRAINING_STEPS - step]) for step in steps]
    candidates = [table[truncated == timestep].float() for timestep in timesteps]
    sigmas = [float(each[0]) for each in candidates]
    noise_sigmas = [float(each[:2][-1]) for each in candidates[1:]]
    return timesteps, sigmas, [*noise_sigmas, 0]


def make_sampler(transformer: WanTransformer, steps: Sequence[int], shift: float) -> FewStepSampler:
    timesteps, sigmas, noise_sigmas = noise_levels(steps, shift)
    return FewStepSampler(transformer, timesteps, warp=False, shift=shift, sigmas=sigmas, noise_sigmas=noise_sigmas)
