"""From a robot's cameras and joints to the model's inputs, and from its output to actions."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from worldsvc.adapters.dreamzero.channels import Channel, split
from worldsvc.adapters.dreamzero.config import DreamZeroConfig
from worldsvc.sdk import Image, Values, to_device
from worldsvc.sdk.wan import fit_image


def prepare_views(frames: NDArray[np.uint8], config: DreamZeroConfig) -> Tensor:
    """One camera's frames [T, H, W, 3], cropped and resized: uint8 [T, 3, h, w].

    This runs on the host in float32, in the authors' order of operations. The last step truncates, so any other
    rounding would move pixels by a whole level.
    """
    pixels = torch.tensor(frames).permute(0, 3, 1, 2).float()
    height, width = config.resolution
    if pixels.shape[2:] != config.resolution:
        pixels = functional.interpolate(pixels, config.resolution, mode="bilinear").round()
    rows = int(config.robot.crop_scale * height)
    columns = int(config.robot.crop_scale * width)
    top = round((height - rows) / 2)
    left = round((width - columns) / 2)
    cropped = (pixels / 255)[:, :, top : top + rows, left : left + columns]
    resized = functional.interpolate(cropped, config.robot.view_size, mode="bilinear", antialias=True)
    return (resized * 255).to(torch.uint8)


def newest(views: Tensor, count: int) -> Tensor:
    """A copy of the last `count` views. If there are too few, the oldest is repeated in front."""
    return views[torch.arange(len(views) - count, len(views)).clamp(min=0)]


def stitch(views: Mapping[str, Tensor], config: DreamZeroConfig) -> Tensor:
    """Canvases, uint8 [T, 3, H, W]. Cameras beyond the third are dropped, as in training."""
    first, *others = (views[camera] for camera in config.robot.cameras)
    if not others:
        return first
    black = torch.zeros_like(first)
    second = others[0]
    third = others[1] if len(others) > 1 else black
    if config.robot.has_droid_layout:  # The wrist camera is stretched across the top.
        return torch.cat([third.repeat_interleave(2, dim=3), torch.cat([first, second], dim=3)], dim=2)
    return torch.cat([torch.cat([first, third], dim=3), torch.cat([second, black], dim=3)], dim=2)


def as_video(canvases: Tensor, config: DreamZeroConfig, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Canvases as the VAE takes them: [1, 3, T, H, W] in [-1, 1]."""
    frames = ((to_device(canvases, device).float() / 255).to(dtype) - 0.5) / 0.5
    if config.shrunk_size is not None:
        frames = functional.interpolate(frames, config.shrunk_size, mode="bilinear")
    return frames.transpose(0, 1)[None]


def normalise_state(inputs: Values, config: DreamZeroConfig) -> Tensor:
    """The state token's input: float32 [1, 1, max_state_dim]. A longer state is cut, as in training."""
    size = config.head.max_state_dim
    parts = [channel.normalise_state(_reading(inputs, channel)) for channel in config.robot.state]
    padded = np.concatenate([*parts, np.zeros(size)])[:size]
    return torch.from_numpy(padded.astype(np.float32))[None, None]


def restore_actions(sample: Tensor, inputs: Values, config: DreamZeroConfig) -> NDArray[np.float32]:
    """The denoised sample [1, horizon, action_dim] in the robot's units. Relative actions are added to its state."""
    parts = split(sample[0].float().cpu().numpy(), config.robot.actions)
    restored = [channel.restore(part) + _origin(inputs, channel) for channel, part in parts]
    return np.concatenate(restored, axis=1).astype(np.float32)


def normalise_actions(actions: NDArray[np.float64], inputs: Values, config: DreamZeroConfig) -> NDArray[np.float32]:
    """The inverse of `restore_actions`, for rows in the robot's units."""
    parts = split(actions, config.robot.actions)
    normalised = [channel.normalise(part - _origin(inputs, channel)) for channel, part in parts]
    return np.concatenate(normalised, axis=1).astype(np.float32)


def start_canvas(image: Image | None, seed: int, config: DreamZeroConfig) -> Tensor:
    """A one-shot request's image is the whole canvas. Without an image, the canvas is patches of random colour."""
    if image is None:
        image = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return torch.tensor(fit_image(image, *config.canvas_size)).permute(2, 0, 1)[None]


def state_after(actions: NDArray[np.float32], config: DreamZeroConfig) -> dict[str, object]:
    """The readings of a robot that has carried out these actions exactly."""
    state_sizes = {channel.key: channel.size for channel in config.robot.state}
    parts = split(actions[-1].astype(np.float64), config.robot.actions)
    return {channel.key: part for channel, part in parts if state_sizes.get(channel.key) == channel.size}


def _origin(inputs: Values, channel: Channel) -> NDArray[np.float64]:
    """What an action is relative to."""
    return _reading(inputs if channel.relative else {}, channel)


def _reading(inputs: Values, channel: Channel) -> NDArray[np.float64]:
    reading: NDArray[np.float64] = inputs.get(channel.key, np.zeros(channel.size))
    return reading
