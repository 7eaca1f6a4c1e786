"""A Wan pipeline's networks, and where diffusers' files keep their parameters."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from worldsvc.adapters.wan.config import WanConfig
from worldsvc.sdk import Repository, StartupError, Weights, Workspace
from worldsvc.sdk.wan import ImageEncoder, Taehv, TextEncoder, WanTransformer, WanVae


class Networks(nn.Module):
    """Each child is named after its folder."""

    def __init__(self, config: WanConfig, workspace: Workspace | None = None) -> None:
        from transformers import CLIPVisionConfig, T5Config, UMT5Config  # Slow to import.

        super().__init__()
        self.experts = [WanTransformer(sizes, workspace) for sizes in config.experts.values()]
        for folder, expert in zip(config.experts, self.experts, strict=True):
            self.add_module(folder, expert)
        self.vae = WanVae(config.vae, encodes_in_float32=True)  # As Wan's own code and diffusers' examples do.
        self.taehv: Taehv | None = None  # It has no folder here, so the adapter adds it.
        kind = T5Config if config.text.get("model_type") == "t5" else UMT5Config
        self.text_encoder = TextEncoder(kind.from_dict(config.text))
        self.image_encoder = None
        if config.clip is not None:
            self.image_encoder = ImageEncoder.vision_tower(CLIPVisionConfig.from_dict(config.clip))


def load_networks(
    repository: Repository, config: WanConfig, device: torch.device, dtype: torch.dtype, workspace: Workspace
) -> Networks:
    with torch.device("meta"):
        networks = Networks(config, workspace)
    files = {
        folder: Weights.open(repository, f"{folder}/{_stem(folder)}.safetensors")
        for folder, _ in networks.named_children()
    }
    for folder, network in networks.named_children():
        rename = _renamer(folder, config, files[folder])
        try:
            files[folder].load_into(network, device, dtype, partial(_locate, rename))
        except StartupError as error:
            raise StartupError(f"{folder}: {error}") from error
    if device.type == "cuda":
        networks.vae.use_channels_last()
    return networks


def _stem(folder: str) -> str:
    return "model" if folder.endswith("_encoder") else "diffusion_pytorch_model"


def _locate(rename: Callable[[str], str], name: str, shape: tuple[int, ...]) -> str:
    return rename(name)


def _renamer(folder: str, config: WanConfig, weights: Weights) -> Callable[[str], str]:
    if folder == "vae":
        return config.vae.diffusers_name
    if folder == "text_encoder":
        return partial(TextEncoder.transformers_name, stored=weights)
    if folder == "image_encoder":  # Older releases of transformers, and the class with a projection, add a prefix.
        return lambda name: name if name in weights else f"vision_model.{name}"
    return WanTransformer.diffusers_name
