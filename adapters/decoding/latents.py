"""Latents as a client sees them: float32 [C, frames, h, w], normalised as the transformer takes them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.sdk import Field, Slices, to_device
from worldsvc.sdk.wan import FRAMES_PER_LATENT, VaeConfig, WanVae


def latents_field(vae: VaeConfig, frames: int, height: int, width: int) -> Field:
    """For a chunk of so many latent frames, of video of this size."""
    shape = vae.z_dim, frames, height // vae.spatial_scale, width // vae.spatial_scale
    return Field(kind="array", shape=shape, about="only when `outputs` names them")


def as_output(latents: Tensor) -> NDArray[np.float32]:
    return latents[0].float().cpu().numpy()


def encode_still(vae: WanVae, image: NDArray[Any]) -> Slices[NDArray[np.float32]]:
    """The latent frame of a picture [H, W, 3] that stands still.

    A video's first latent frame is of another kind than those of its chunks, so the second is taken.
    """
    like = vae.post_quant_conv.weight
    picture = (to_device(torch.tensor(image), like.device) / 127.5 - 1).to(like.dtype).permute(2, 0, 1)
    latents, _ = yield from vae.encode(picture[None, :, None].expand(-1, -1, 1 + FRAMES_PER_LATENT, -1, -1))
    return as_output(latents[:, :, 1:])
