"""The CLIP vision tower, as Wan's image-to-video models read it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPVisionConfig, CLIPVisionModel

from worldsvc.diffusion.loading import Source

TOKENS = 257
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


class ImageEncoder(nn.Module):
    """Wan reads the tokens before the last layer, so that layer and the final norm are not built."""

    def __init__(self, config: ClipConfig) -> None:
        super().__init__()
        self.tower = CLIPVisionModel(
            CLIPVisionConfig(
                hidden_size=config.vision_dim,
                intermediate_size=4 * config.vision_dim,
                num_attention_heads=config.vision_heads,
                num_hidden_layers=config.vision_layers - 1,
                image_size=_SIZE,
                patch_size=14,
                hidden_act="gelu",
            )
        )
        self.tower.add_module("post_layernorm", nn.Identity())
        # Buffers are in no checkpoint, so they must be real even when the rest is built on the meta device.
        self.tower.embeddings.position_ids = nn.Buffer(torch.arange(TOKENS, device="cpu")[None], persistent=False)
        self.mean = nn.Buffer(torch.tensor(_MEAN, device="cpu")[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(_STD, device="cpu")[:, None, None], persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """Images [B, 3, H, W] in [-1, 1] as tokens [B, 257, vision_dim]."""
        # Wan does not clamp the overshoot of the bicubic filter.
        resized = functional.interpolate(image.float(), (_SIZE, _SIZE), mode="bicubic", align_corners=False)
        tokens: Tensor = self.tower(((resized / 2 + 0.5 - self.mean) / self.std).to(image.dtype)).last_hidden_state
        return tokens

    @staticmethod
    def native_source(name: str, shape: tuple[int, ...], prefix: str) -> Source:
        """Where a parameter lies in Wan's own files."""
        for pattern, replacement in _NATIVE_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name == "embeddings.class_embedding":
            return Source(f"{prefix}cls_embedding", (1, 1, *shape), torch.flatten)
        if name == "embeddings.position_embedding.weight":
            return Source(f"{prefix}pos_embedding", (1, *shape), lambda table: table[0])
        if match := re.fullmatch(r"(.*)self_attn\.([qkv])_proj(.*)", name):
            third = "qkv".index(match[2])
            fused = f"{prefix}{match[1]}attn.to_qkv{match[3]}"
            return Source(fused, (3 * shape[0], *shape[1:]), lambda tensor: tensor.chunk(3)[third])
        return Source(prefix + name, shape)
