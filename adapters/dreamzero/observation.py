"""From a robot's cameras and joints to the model's inputs, and from its output to actions."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from worldsvc.adapters.dreamzero.config import Channel, DreamZeroConfig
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
    rows = int(config.crop_scale * height)
    columns = int(config.crop_scale * width)
    top = round((height - rows) / 2)
    left = round((width - columns) / 2)
    cropped = (pixels / 255)[:, :, top : top + rows, left : left + columns]
    resized = functional.interpolate(cropped, config.view_size, mode="bilinear", antialias=True)
    return (resized * 255).to(torch.uint8)


def newest(views: Tensor, count: int) -> Tensor:
    """A copy of the last `count` views. If there are too few, the oldest is repeated in front."""
    return views[torch.arange(len(views) - count, len(views)).clamp(min=0)]


def stitch(views: Mapping[str, Tensor], config: DreamZeroConfig) -> Tensor:
    """Canvases, uint8 [T, 3, 2h, 2w]: the wrist camera stretched across the top, and the other two below."""
    left, right, top = (views[camera] for camera in config.cameras)
    return torch.cat([top.repeat_interleave(2, dim=3), torch.cat([left, right], dim=3)], dim=2)


def as_video(canvases: Tensor, config: DreamZeroConfig, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Canvases as the VAE takes them: [1, 3, T, H, W] in [-1, 1]."""
    frames = ((to_device(canvases, device).float() / 255).to(dtype) - 0.5) / 0.5
    if config.shrunk_size is not None:
        frames = functional.interpolate(frames, config.shrunk_size, mode="bilinear")
    return frames.transpose(0, 1)[None]


def normalise_state(inputs: Values, config: DreamZeroConfig) -> Tensor:
    """The state token's input: float32 [1, 1, max_state_dim], in [-1, 1]."""
    raw = np.concatenate([_reading(inputs, channel) for channel in config.state])
    low, high = _bounds(config.state)
    has_range = high != low
    span = np.where(has_range, high - low, 1)
    scaled = np.where(has_range, 2 * (raw - low) / span - 1, raw).clip(-1, 1)
    padded = np.pad(scaled, (0, config.head.max_state_dim - len(scaled)))
    return torch.from_numpy(padded.astype(np.float32))[None, None]


def restore_actions(sample: Tensor, inputs: Values, config: DreamZeroConfig) -> NDArray[np.float32]:
    """The denoised sample [1, horizon, action_dim] in the robot's units. Relative actions are added to its state."""
    low, high = (bound.astype(np.float32) for bound in _bounds(config.actions))
    normalised = sample[0, :, : len(low)].float().cpu().numpy()
    actions = (normalised + 1) / 2 * (high - low) + low
    absolute: NDArray[np.float32] = (actions + _origin(inputs, config)).astype(np.float32)
    return absolute


def normalise_actions(actions: NDArray[np.floating], inputs: Values, config: DreamZeroConfig) -> NDArray[np.float32]:
    """The inverse of `restore_actions`, for rows in the robot's units."""
    low, high = _bounds(config.actions)
    span = np.where(high != low, high - low, 1)
    normalised: NDArray[np.float32] = (2 * (actions - _origin(inputs, config) - low) / span - 1).astype(np.float32)
    return normalised


def start_canvas(image: Image | None, seed: int, config: DreamZeroConfig) -> Tensor:
    """A one-shot request's image is the whole canvas. Without an image, the canvas is patches of random colour."""
    if image is None:
        image = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return torch.tensor(fit_image(image, *config.canvas_size)).permute(2, 0, 1)[None]


def state_after(actions: NDArray[np.float32], config: DreamZeroConfig) -> dict[str, object]:
    """The readings of a robot that has carried out these actions exactly."""
    ends = np.cumsum([len(channel.low) for channel in config.actions])
    parts = np.split(actions[-1].astype(np.float64), ends[:-1])
    return {channel.key: part for channel, part in zip(config.actions, parts, strict=True)}


def _origin(inputs: Values, config: DreamZeroConfig) -> NDArray[np.float64]:
    """What each action is relative to."""
    return np.concatenate([_reading(inputs if channel.relative else {}, channel) for channel in config.actions])


def _reading(inputs: Values, channel: Channel) -> NDArray[np.float64]:
    reading: NDArray[np.float64] = inputs.get(channel.key, np.zeros(len(channel.low)))
    return reading


def _bounds(channels: Sequence[Channel]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    return np.concatenate([each.low for each in channels]), np.concatenate([each.high for each in channels])
