"""A Wan pipeline as diffusers saves it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import nn

from worldsvc.adapters.wan.config import Architecture
from worldsvc.adapters.wan.schedules import SPARSE_SHARE, Sampler, read_scheduler
from worldsvc.sdk import CheckpointFile, Repository, StartupError, Weights, parse_config
from worldsvc.sdk.wan import TextEncoder, TransformerConfig, VaeConfig, WanTransformer, WanVae

_DISTILLED = ("WanDMDPipeline", "WanImageToVideoDmdPipeline")
_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline", *_DISTILLED)


class UnsupportedArchitectureError(StartupError):
    """Our transformer or VAE is not built like this one. diffusers' own pipeline may run it."""


class _Index(BaseModel):
    pipeline: str = Field(alias="_class_name")
    boundary_ratio: float | None = None
    expand_timesteps: bool = False
    transformer: tuple[str | None, str | None] | None = None
    transformer_2: tuple[str | None, str | None] | None = None
    scheduler: tuple[str | None, str | None] | None = None


class _Transformer(BaseModel):
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    num_attention_heads: PositiveInt = 40
    attention_head_dim: PositiveInt = 128
    in_channels: PositiveInt = 16
    out_channels: PositiveInt | None = 16
    text_dim: PositiveInt = 4096
    freq_dim: PositiveInt = 256
    ffn_dim: PositiveInt = 13824
    num_layers: PositiveInt = 40
    cross_attn_norm: Literal[True] = True
    eps: float = 1e-6
    image_dim: PositiveInt | None = None
    added_kv_proj_dim: PositiveInt | None = None
    attention_type: Literal["original", "sla", "sagesla"] = "original"  # `sagesla` is `sla` with 8-bit kernels.
    sla_topk: float = Field(SPARSE_SHARE, gt=0, le=1)

    def resolve(self, is_turbo: bool) -> TransformerConfig:
        if (self.image_dim is None) != (self.added_kv_proj_dim is None):
            raise UnsupportedArchitectureError("its transformer has only one of image_dim and added_kv_proj_dim")
        return TransformerConfig(
            sparse_share=self.sla_topk if is_turbo or self.attention_type != "original" else None,
            dim=self.num_attention_heads * self.attention_head_dim,
            num_heads=self.num_attention_heads,
            in_dim=self.in_channels,
            out_dim=self.out_channels or self.in_channels,
            **self.model_dump(include={"ffn_dim", "num_layers", "freq_dim", "text_dim", "image_dim", "eps"}),
        )


class DiffusersFolder:
    TOKENIZER = "tokenizer/tokenizer.json"

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._index = parse_config(_Index, repository.document("model_index.json"), "model_index.json")
        self.is_distilled = self._index.pipeline in _DISTILLED

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return repository.settings("model_index.json").get("_class_name") in _PIPELINES

    def why_unsupported(self) -> str | None:
        try:
            self.architecture(is_turbo=False)
        except UnsupportedArchitectureError as error:
            return str(error)
        return None

    def architecture(self, is_turbo: bool) -> Architecture:
        repository = self.repository
        index = self._index
        if index.transformer is not None and not index.transformer[0]:
            raise UnsupportedArchitectureError("it has no first transformer")
        experts = {"transformer": self._read_expert("transformer", is_turbo)}
        has_second = bool(index.transformer_2 and index.transformer_2[0])
        boundary_ratio = index.boundary_ratio
        if has_second and experts["transformer"].sparse_share:
            boundary_ratio = boundary_ratio or 0.9
        if boundary_ratio is not None:
            if not has_second:
                raise UnsupportedArchitectureError("model_index.json has a boundary_ratio but no transformer_2")
            experts["transformer_2"] = self._read_expert(
                "transformer_2", experts["transformer"].sparse_share is not None
            )
        architecture = Architecture(
            experts=experts,
            boundary_ratio=boundary_ratio,
            vae=_parse_sizes(VaeConfig.from_diffusers, repository.document("vae/config.json")),
            text=repository.document("text_encoder/config.json"),
            clip=repository.document("image_encoder/config.json") if experts["transformer"].image_dim else None,
            takes_first_frame=index.expand_timesteps,
        )
        if not architecture.fits_its_vae:
            raise UnsupportedArchitectureError(
                f"its transformer's channels do not fit a VAE with z_dim {architecture.vae.z_dim}"
            )
        if not repository.has(self.TOKENIZER) and repository.has("tokenizer/spiece.model"):
            raise UnsupportedArchitectureError(f"it has no {self.TOKENIZER}")
        return architecture

    def scheduler(self) -> tuple[Sampler, float | None]:
        """As in diffusers, the index names its class."""
        settings = self.repository.document("scheduler/scheduler_config.json")
        return read_scheduler(self._index.scheduler and self._index.scheduler[1], settings)

    def image_processor(self) -> dict[str, Any]:
        return dict(self.repository.document("image_processor/preprocessor_config.json"))

    def weights_of(self, network: str) -> CheckpointFile:
        """The folder's plain safetensors, or else a variant of them, or else torch's format."""
        is_encoder = network.endswith("_encoder")
        stem = "model" if is_encoder else "diffusion_pytorch_model"
        old_stem = "pytorch_model" if is_encoder else stem
        variants = [f"{stem}.safetensors", f"{stem}.bf16.safetensors", f"{stem}.fp16.safetensors", f"{old_stem}.bin"]
        indexes = [f"{stem}.safetensors.index.{each}json" for each in ("", "bf16.", "fp16.")]
        indexes.append(f"{old_stem}.bin.index.json")
        # If a folder has both a whole file and shards, transformers reads the file, and diffusers the shards.
        choices = zip(variants, indexes, strict=True) if is_encoder else zip(indexes, variants, strict=True)
        paths = [f"{network}/{name}" for choice in choices for name in choice]
        return DiffusersFile(self.repository, next(filter(self.repository.has, paths), f"{network}/{variants[0]}"))

    def _read_expert(self, folder: str, is_turbo: bool) -> TransformerConfig:
        name = f"{folder}/config.json"
        settings = self.repository.document(name)
        if isinstance(settings, dict) and settings.get("pos_embed_seq_len"):
            raise StartupError(f"{name}: with pos_embed_seq_len it needs a last frame too, which no request can give")
        sizes: _Transformer = _parse_sizes(partial(parse_config, _Transformer, origin=name), settings)
        return sizes.resolve(is_turbo)


class DiffusersFile(CheckpointFile):
    """One network's weights, under the names of diffusers and transformers."""

    def load_into(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.fetch()
        weights = self.weights()
        weights.load_strictly(network, device, dtype, *stored_names(network, weights))
        if isinstance(network, WanVae) and device.type == "cuda":
            network.use_channels_last()


def stored_names(network: nn.Module, weights: Weights) -> tuple[Callable[[str], str], list[str]]:
    """Each parameter's name in the file, and patterns for the tensors there that diffusers' pipeline never runs."""
    if isinstance(network, WanTransformer):
        return WanTransformer.diffusers_name, ["*.norm_added_q.weight"]
    if isinstance(network, WanVae):
        return network.config.diffusers_name, []
    if isinstance(network, TextEncoder):
        return partial(TextEncoder.transformers_name, stored=weights), list(TextEncoder.UNREAD_NAMES)
    # CLIP. Older releases of transformers, and the class with a projection, add a prefix.
    prefix = "vision_model." if "vision_model.pre_layrnorm.weight" in weights else ""
    last_layer = f"encoder.layers.{len(list(network.get_submodule('encoder.layers').children()))}.*"
    unread = [prefix + each for each in (last_layer, "post_layernorm.*", "embeddings.position_ids")]
    return lambda name: prefix + name, [*unread, "visual_projection.weight"]


def _parse_sizes(parse: Callable[[Any], Any], settings: Any) -> Any:
    try:
        return parse(settings)
    except StartupError as error:
        raise UnsupportedArchitectureError(str(error)) from error
