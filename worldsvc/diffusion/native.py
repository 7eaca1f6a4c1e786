"""Checkpoint files in the format of Wan's own code, which most models built on Wan also use.

These files come with no configuration, so sizes are read from the shapes of their tensors. Until a file is downloaded,
the sizes of the release are assumed, so that a plan needs no download.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt

from worldsvc.diffusion.encoders.clip import ClipConfig, ImageEncoder
from worldsvc.diffusion.encoders.text import TextConfig, TextEncoder
from worldsvc.diffusion.transformer.model import PATCH, TransformerConfig
from worldsvc.diffusion.vae import VaeConfig, WanVae
from worldsvc.diffusion.vae.config import WAN_21
from worldsvc.diffusion.weights.checkpoint import CheckpointFile, Weights
from worldsvc.protocol.errors import StartupError
from worldsvc.repository import Repository

WAN_1_3B = TransformerConfig(dim=1536, ffn_dim=8960, num_heads=12, num_layers=30, in_dim=16, out_dim=16)
WAN_14B = TransformerConfig(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40, in_dim=16, out_dim=16)

VAE_FILE = "Wan2.1_VAE.pth"
TEXT_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
CLIP_FILE = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"

_CLIP_HEAD_DIM = 80
# Wan 2.1 numbers the layers of all stages in one row, and 2.2 within each stage.
_RESAMPLER = re.compile(
    r"(?P<layer>encoder\.downsamples\.(?P<place>\d+)(\.downsamples\.(?P<place_in_stage>\d+))?)\.resample\.1\.weight"
)


class TransformerSettings(BaseModel):
    """What shapes cannot tell, from an optional `config.json`. The defaults suit every release."""

    num_heads: PositiveInt | None = None
    eps: PositiveFloat = 1e-6
    text_len: PositiveInt = 512


class VaeSettings(BaseModel):
    """What shapes cannot tell, from an optional `vae_config.json`."""

    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None


class TransformerFile(CheckpointFile):
    """A Wan transformer.

    `released` has the sizes to assume before the download, and says whether the model reads text or an image.
    """

    def __init__(
        self, repository: Repository, name: str, containers: Sequence[str] = (), released: TransformerConfig = WAN_1_3B
    ) -> None:
        super().__init__(repository, name, containers)
        self._released = released
        self.settings = self.read_settings(TransformerSettings, "config.json")

    def config(self) -> TransformerConfig:
        released = self._released
        if not (weights := self.weights()):
            return released
        dim, in_dim = weights.shape("patch_embedding.weight")[:2]
        heads = self.settings.num_heads or dim // released.head_dim
        if not heads or dim % (2 * heads):
            raise StartupError(f"a transformer of width {dim} needs a num_heads that fits, in its folder's config.json")
        return TransformerConfig(
            dim=dim,
            ffn_dim=weights.shape("blocks.0.ffn.0.weight")[0],
            num_heads=heads,
            num_layers=len(weights.layer_numbers("blocks")),
            in_dim=in_dim,
            out_dim=weights.shape("head.head.weight")[0] // PATCH**2,
            freq_dim=weights.shape("time_embedding.0.weight")[-1],
            text_dim=released.text_dim and weights.shape("text_embedding.0.weight")[-1],
            image_dim=released.image_dim and weights.shape("img_emb.proj.0.weight")[0],
            eps=self.settings.eps,
        )


class VaeFile(CheckpointFile):
    """Wan 2.1's VAE. With `released=WAN_22_VAE` it is that of Wan 2.2's 5B model."""

    NAME = VAE_FILE

    def __init__(self, repository: Repository, name: str = NAME, released: VaeConfig = WAN_21) -> None:
        super().__init__(repository, name)
        self._released = released

    def config(self) -> VaeConfig:
        statistics = self.read_settings(VaeSettings, "vae_config.json").model_dump(exclude_none=True)
        config = replace(self._released, **statistics)
        weights = self.weights()
        return _with_sizes_of(weights, config) if weights else config

    def load_into(self, network: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        assert isinstance(network, WanVae)
        self.fetch()
        self.weights().load_strictly(network, device, dtype, network.config.native_name)
        if device.type == "cuda":
            network.use_channels_last()


class TextEncoderFile(CheckpointFile):
    """umT5."""

    NAME = TEXT_FILE
    TOKENIZER = "google/umt5-xxl/tokenizer.json"  # Where Wan's releases keep the tokenizer.

    def __init__(self, repository: Repository, name: str = NAME) -> None:
        super().__init__(repository, name)

    def config(self) -> TextConfig:
        if not (weights := self.weights()):
            return TextConfig()
        vocab, dim = weights.shape("token_embedding.weight")
        buckets, heads = weights.shape("blocks.0.pos_embedding.embedding.weight")
        return TextConfig(
            vocab=vocab,
            dim=dim,
            dim_attn=weights.shape("blocks.0.attn.q.weight")[0],
            dim_ffn=weights.shape("blocks.0.ffn.fc1.weight")[0],
            num_heads=heads,
            num_layers=len(weights.layer_numbers("blocks")),
            num_buckets=buckets,
        )

    def load_into(self, network: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.fetch()
        self.weights().load_strictly(network, device, dtype, TextEncoder.native_name)


class ImageEncoderFile(CheckpointFile):
    """CLIP. Only the vision tower is read from it."""

    NAME = CLIP_FILE

    def __init__(self, repository: Repository, name: str = NAME) -> None:
        super().__init__(repository, name)

    def config(self) -> ClipConfig:
        if not (weights := self.weights()):
            return ClipConfig()
        width = weights.shape("visual.cls_embedding")[-1]
        heads = max(width // _CLIP_HEAD_DIM, 1)
        return ClipConfig(width, heads, len(weights.layer_numbers("visual.transformer")))

    def load_into(self, network: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.fetch()
        weights = self.weights()
        used = weights.load_into(network, device, dtype, partial(ImageEncoder.native_source, prefix="visual."))
        weights.refuse_unused(used, ImageEncoder.unread_native_names(self.config().vision_layers))


def _with_sizes_of(weights: Weights, config: VaeConfig) -> VaeConfig:
    """Each of the encoder's stages but the last ends in a resampler, which has the stage's width."""
    found = sorted(filter(None, map(_RESAMPLER.fullmatch, weights)), key=lambda match: int(match["place"]))
    base_dim = weights.shape("encoder.conv1.weight")[0]
    if not found:
        raise StartupError(f"{weights['encoder.conv1.weight'].file} has no encoder.downsamples with a resampler")
    widths = [*(weights.shape(match[0])[0] for match in found), weights.shape("encoder.head.0.gamma")[0]]
    dim_mult = tuple(width // base_dim for width in widths)
    return replace(
        config,
        base_dim=base_dim,
        decoder_base_dim=weights.shape("decoder.conv1.weight")[0] // dim_mult[-1],
        dim_mult=dim_mult,
        num_res_blocks=int(found[0]["place_in_stage"] or found[0]["place"]),
        halves_time=tuple(f"{match['layer']}.time_conv.weight" in weights for match in found),
    )
