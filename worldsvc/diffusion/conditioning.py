"""The extra input channels of Wan's image-to-video models."""

import torch
from torch import Tensor

from worldsvc.diffusion.vae import FRAMES_PER_LATENT


def with_mask(encoded: Tensor, leads: bool) -> Tensor:
    """Put the four channels that mark the given image in front of `encoded` [B, C, F, h, w].

    `encoded` is part of the encoding of that image and of grey frames after it, and `leads` if it is the first part.
    """
    mask = encoded.new_zeros(len(encoded), FRAMES_PER_LATENT, *encoded.shape[2:])
    if leads:
        mask[:, :, 0] = 1
    return torch.cat([mask, encoded], dim=1)
