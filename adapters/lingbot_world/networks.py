"""LingBot-World's networks, and the layers that turn the camera's steps into a scale and a shift for each block."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.lingbot_world.poses import Array
from worldsvc.adapters.rollout.image_condition import ImageCondition
from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.options import RolloutOptions
from worldsvc.sdk import Slices, Workspace, to_device
from worldsvc.sdk.wan import PATCH, TextConfig, TextEncoder, TransformerConfig

_LATENT_PIXEL = 8  # Video pixels along each side of one.
RAY_VALUES = 6 * (PATCH * _LATENT_PIXEL) ** 2  # Of a token.
_INTRINSICS_SIZE = (832, 480)  # Intrinsics are in the pixels of such a picture, whatever the video's size.
_STORED_NAMES = {
    r"^rays\.": "patch_embedding_wancamctrl.",
    r"^embedding\.layer": "c2ws_hidden_states_layer",
    r"\.injector\.layer": ".cam_injector_layer",
    r"\.(scale|shift)\.": r".cam_\1_layer.",
}


def ray_tokens(steps: Array, intrinsics: Sequence[float], size: tuple[int, int], device: torch.device) -> Tensor:
    """[1, tokens, RAY_VALUES] in float32. Each pixel has the step's offset, and the direction of its ray.

    The sources call this a Plücker embedding, but it has no cross product.
    """
    width, height = size
    fx, fy, cx, cy = np.multiply(intrinsics, np.tile(np.divide(size, _INTRINSICS_SIZE), 2)).tolist()
    x = (torch.arange(width, device=device) + 0.5 - cx) / fx
    y = (torch.arange(height, device=device) + 0.5 - cy) / fy
    ahead = torch.ones(height, width, device=device)
    directions = functional.normalize(torch.stack([x * ahead, y[:, None] * ahead, ahead]), dim=0)
    matrices = to_device(torch.from_numpy(steps).float(), device)
    turned = torch.einsum("fij,jyx->fiyx", matrices[:, :3, :3], directions)
    rays = torch.cat([matrices[:, :3, 3, None, None].expand_as(turned), turned], dim=1)
    patches = functional.pixel_unshuffle(functional.pixel_unshuffle(rays, _LATENT_PIXEL), PATCH)
    return patches.permute(0, 2, 3, 1).reshape(1, -1, RAY_VALUES)


class ResidualMlp(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.layer1 = nn.Linear(dim, dim)
        self.layer2 = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.layer2(functional.silu(self.layer1(x)))
        return result


class BlockCamera(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.injector = ResidualMlp(dim)
        self.scale = nn.Linear(dim, dim)
        self.shift = nn.Linear(dim, dim)

    def forward(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.injector(embedding)
        return self.scale(hidden), self.shift(hidden)


class CameraLayers(nn.Module):
    LEADER_ONLY = True  # Under `--parallel`, the other ranks are sent their results.

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.rays = nn.Linear(RAY_VALUES, config.dim)
        self.embedding = ResidualMlp(config.dim)
        self.blocks = nn.ModuleList(BlockCamera(config.dim) for _ in range(config.num_layers))

    @staticmethod
    def stored_name(name: str) -> str:
        for pattern, replacement in _STORED_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def scale_shift(self, rays: Tensor) -> Slices[Tensor]:
        """`Conditions.scale_shift` for these tokens. It depends on neither the latents nor the timestep."""
        embedding = self.embedding(self.rays(rays.to(self.rays.weight.dtype)))
        scale_shift: Tensor = embedding.new_empty(len(self.blocks), 2, *embedding.shape)
        for layer, block in enumerate(self.blocks):
            scale_shift[layer, 0], scale_shift[layer, 1] = block(embedding)
            yield
        return scale_shift


class Networks(RolloutNetworks):
    def __init__(
        self, transformer: TransformerConfig, decoders: DecoderConfig, text: TextConfig, workspace: Workspace | None
    ) -> None:
        super().__init__(transformer, decoders, workspace)
        self.camera = CameraLayers(transformer)
        self.text_encoder = TextEncoder(text)

    def session_elements(self, options: RolloutOptions, prompt_tokens: int, text_length: int) -> dict[str, int]:
        """The most numbers that each item of a session holds."""
        sizes = self.sizes(options.size)
        return {
            "kv_cache": options.cached_frames * sizes.frame_kv,
            "camera_scale_shift": options.chunk * sizes.frame_kv,
            "text_context": self.text_elements(prompt_tokens, text_length),
            **ImageCondition(self).session_elements(options.size),
            **self.decoder_elements(options),
            "latents": options.chunk * sizes.latent,
        }
