"""The CLIP vision tower, as Wan's image-to-video models read it."""

import copy
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.diffusion.weights.loading import Source, renamed

if TYPE_CHECKING:  # It takes seconds to import.
    from transformers import CLIPVisionConfig, CLIPVisionModel

_SIZE = 224
_MEAN = (0.48145466, 0.4578275, 0.40821073)
_STD = (0.26862954, 0.26130258, 0.27577711)
_NATIVE_NAMES = {
    r"^tower\.": "",
    r"embeddings\.patch_embedding": "patch_embedding",
    r"pre_layrnorm": "pre_norm",
    r"encoder\.layers": "transformer",
    r"layer_norm": "norm",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
    r"self_attn\.out_proj": "attn.proj",
}


@dataclass(frozen=True)
class ClipConfig:
    """The defaults are ViT-H/14's."""

    vision_dim: int = 1280
    vision_heads: int = 16
    vision_layers: int = 32

    def for_transformers(self) -> "CLIPVisionConfig":
        from transformers import CLIPVisionConfig

        return CLIPVisionConfig(
            hidden_size=self.vision_dim,
            intermediate_size=4 * self.vision_dim,
            num_attention_heads=self.vision_heads,
            num_hidden_layers=self.vision_layers,
            image_size=_SIZE,
            patch_size=14,
            hidden_act="gelu",
        )


class ImageEncoder(nn.Module):
    """The vision tower, with the preprocessing of Wan's own code."""

    TOKENS = 257  # For each image.

    def __init__(self, config: ClipConfig) -> None:
        super().__init__()
        self.tower = self.vision_tower(config.for_transformers())
        self.mean = nn.Buffer(torch.tensor(_MEAN, device="cpu")[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(_STD, device="cpu")[:, None, None], persistent=False)

    @classmethod
    def vision_tower(cls, config: "CLIPVisionConfig") -> "CLIPVisionModel":
        """transformers' model without its last layer and final norm, because Wan reads the tokens before them."""
        from transformers import CLIPVisionModel

        config = copy.copy(config)
        config.num_hidden_layers -= 1
        tower = CLIPVisionModel(config)
        tower.add_module("post_layernorm", nn.Identity())
        # Buffers are in no checkpoint, so they must be real even when the rest is built on the meta device.
        positions = torch.arange(tower.embeddings.num_positions, device="cpu")
        tower.embeddings.position_ids = nn.Buffer(positions[None], persistent=False)
        return tower

    def forward(self, image: Tensor) -> Tensor:
        """Images [B, 3, H, W] in [-1, 1] as tokens [B, 257, vision_dim]."""
        # Wan does not clamp the overshoot of the bicubic filter.
        resized = functional.interpolate(image.float(), (_SIZE, _SIZE), mode="bicubic", align_corners=False)
        normalised = (resized / 2 + 0.5 - self.mean) / self.std
        tokens: Tensor = self.tower(normalised.to(image.dtype)).last_hidden_state
        return tokens

    @staticmethod
    def unread_native_names(layers: int) -> list[str]:
        """Patterns for the parts of CLIP that Wan's files hold, and that Wan never runs."""
        return [f"visual.transformer.{layers - 1}.*", "visual.post_norm.*", "visual.head*", "log_scale", "textual.*"]

    @staticmethod
    def native_source(name: str, shape: tuple[int, ...], prefix: str) -> Source:
        """The tensor that holds a parameter in Wan's own files, where every name begins with `prefix`."""
        name = renamed(name, _NATIVE_NAMES)
        if name == "embeddings.class_embedding":
            return Source(f"{prefix}cls_embedding", (1, 1, *shape), torch.flatten)
        if name == "embeddings.position_embedding.weight":
            return Source(f"{prefix}pos_embedding", (1, *shape), lambda table: table[0])
        if match := re.fullmatch(r"(.*)self_attn\.([qkv])_proj(.*)", name):
            third = "qkv".index(match[2])
            fused = f"{prefix}{match[1]}attn.to_qkv{match[3]}"
            return Source(fused, (3 * shape[0], *shape[1:]), lambda tensor: tensor.chunk(3)[third])
        return Source(prefix + name, shape)
