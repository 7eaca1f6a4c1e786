"""A Wan model as its authors release it. Sizes come from `config.json` until the weights are there."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from worldsvc.adapters.wan.config import Architecture
from worldsvc.adapters.wan.schedules import SPARSE_SHARE, Sampler
from worldsvc.sdk import CheckpointFile, Repository, parse_config
from worldsvc.sdk.wan import (
    WAN_22_VAE,
    ClipConfig,
    ImageEncoderFile,
    TextEncoderFile,
    TransformerConfig,
    TransformerFile,
    VaeFile,
)

_ONE_EXPERT = {"transformer": ""}
_TWO_EXPERTS = {"transformer": "high_noise_model/", "transformer_2": "low_noise_model/"}
_VAE_22 = "Wan2.2_VAE.pth"
_WEIGHTS = "diffusion_pytorch_model.safetensors"


class _Transformer(BaseModel):
    model_type: Literal["t2v", "i2v", "ti2v"] = "t2v"
    dim: PositiveInt = 2048
    ffn_dim: PositiveInt = 8192
    num_heads: PositiveInt = 16
    num_layers: PositiveInt = 32
    in_dim: PositiveInt = 16
    out_dim: PositiveInt = 16


class ReleaseFolder:
    TOKENIZER = TextEncoderFile.TOKENIZER
    is_distilled = False

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._folders = _TWO_EXPERTS if _is_wan(repository, _TWO_EXPERTS) else _ONE_EXPERT
        name = f"{self._folders['transformer']}config.json"
        self._stated = parse_config(_Transformer, repository.document(name), name)
        self._reads_clip = self._stated.model_type == "i2v" and self._folders is _ONE_EXPERT

    @staticmethod
    def recognises(repository: Repository) -> bool:
        has_transformer = _is_wan(repository, _ONE_EXPERT) or _is_wan(repository, _TWO_EXPERTS)
        return has_transformer and (repository.has(VaeFile.NAME) or repository.has(_VAE_22))

    def architecture(self, is_turbo: bool) -> Architecture:
        sparse_share = SPARSE_SHARE if is_turbo else None
        boundary_ratio = 0.9 if self._stated.model_type == "i2v" else 0.875
        return Architecture(
            experts={name: replace(self._expert(name).config(), sparse_share=sparse_share) for name in self._folders},
            boundary_ratio=boundary_ratio if self._folders is _TWO_EXPERTS else None,
            vae=self._vae().config(),
            text=TextEncoderFile(self.repository).config(),
            clip=ImageEncoderFile(self.repository).config() if self._reads_clip else None,
            takes_first_frame=self._stated.model_type == "ti2v",
        )

    def scheduler(self) -> tuple[Sampler, float | None]:
        """No file states the sampler and shift, so they are diffusers'. A known release has its own shift."""
        return "unipc", 5.0 if self._stated.model_type == "ti2v" else 3.0

    def image_processor(self) -> dict[str, Any]:
        """The authors stretch the picture, and do not crop it."""
        return {"size": {"height": 224, "width": 224}, "do_center_crop": False}

    def weights_of(self, network: str) -> CheckpointFile:
        if network in self._folders:
            return self._expert(network)
        if network == "vae":
            return self._vae()
        return TextEncoderFile(self.repository) if network == "text_encoder" else ImageEncoderFile(self.repository)

    def _expert(self, network: str) -> TransformerFile:
        name = self._folders[network] + _WEIGHTS
        index = f"{name}.index.json"
        image_dim = ClipConfig().vision_dim if self._reads_clip else None
        stated = TransformerConfig(image_dim=image_dim, **self._stated.model_dump(exclude={"model_type"}))
        return TransformerFile(self.repository, index if self.repository.has(index) else name, released=stated)

    def _vae(self) -> VaeFile:
        if self._stated.model_type == "ti2v":
            return VaeFile(self.repository, _VAE_22, WAN_22_VAE)
        return VaeFile(self.repository)


def _is_wan(repository: Repository, folders: dict[str, str]) -> bool:
    return repository.settings(f"{folders['transformer']}config.json").get("_class_name") == "WanModel"
