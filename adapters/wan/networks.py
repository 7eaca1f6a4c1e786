"""A Wan pipeline's networks."""

from torch import nn

from worldsvc.adapters.wan.config import WanConfig
from worldsvc.sdk import Workspace
from worldsvc.sdk.wan import ImageEncoder, Taehv, TextEncoder, WanTransformer, WanVae


class Networks(nn.Module):
    """Each child is named after its folder in diffusers' layout."""

    def __init__(self, config: WanConfig, workspace: Workspace | None = None) -> None:
        from transformers import CLIPVisionConfig, T5Config, UMT5Config  # Slow to import.

        super().__init__()
        self.experts = [WanTransformer(sizes, workspace) for sizes in config.experts.values()]
        for folder, expert in zip(config.experts, self.experts, strict=True):
            self.add_module(folder, expert)
        self.vae = WanVae(config.vae, encodes_in_float32=True)  # As Wan's own code and diffusers' examples do.
        self.taehv: Taehv | None = None  # It has no folder here, so the adapter adds it.
        if isinstance(config.text, dict):
            kind = T5Config if config.text.get("model_type") == "t5" else UMT5Config
            self.text_encoder = TextEncoder(kind.from_dict(config.text))
        else:
            self.text_encoder = TextEncoder(config.text)
        self.image_encoder = None
        if isinstance(config.clip, dict):
            self.image_encoder = ImageEncoder.vision_tower(CLIPVisionConfig.from_dict(config.clip))
        elif config.clip is not None:
            self.image_encoder = ImageEncoder.vision_tower(config.clip.for_transformers())
