"""From a robot's frames to latent frames. Each camera is a video of its own, and they are joined as latents."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from worldsvc.adapters.lingbot_va.robot import Robot
from worldsvc.sdk import Slices, to_device
from worldsvc.sdk.wan import WanVae

Clips: TypeAlias = Mapping[str, NDArray[np.uint8]]  # By camera: [T, H, W, 3].
EncoderCaches: TypeAlias = tuple[tuple[Tensor, ...], ...]  # One for each camera.


def encode(vae: WanVae, robot: Robot, clips: Clips, caches: EncoderCaches) -> Slices[tuple[Tensor, EncoderCaches]]:
    """Latents [1, z_dim, frames, height, width] in float32, and the caches that go on from them."""
    latents = []
    next_caches = []
    for number, (camera, size) in enumerate(robot.camera_sizes.items()):
        video = _as_video(clips[camera], size, like=vae.quant_conv.weight)
        encoded, cache = yield from vae.encode(video, caches[number] if caches else ())
        latents.append(encoded)
        next_caches.append(tuple(cache))
    return _join(latents, robot).float(), tuple(next_caches)


def _as_video(clip: NDArray[np.uint8], size: tuple[int, int], like: Tensor) -> Tensor:
    """Without antialiasing or rounding, as in training."""
    frames = to_device(torch.tensor(clip), like.device).permute(0, 3, 1, 2)
    # One frame at a time, because large ones take much memory as floats.
    resized = torch.cat([functional.interpolate(frame.float(), size, mode="bilinear") for frame in frames.split(1)])
    return (resized / 255 * 2 - 1).to(like.dtype).transpose(0, 1)[None]


def _join(latents: Sequence[Tensor], robot: Robot) -> Tensor:
    if robot.env_type == "robotwin_tshape":
        head, *wrists = latents
        return torch.cat([torch.cat(wrists, dim=4), head], dim=3)
    return torch.cat(list(latents), dim=4)
