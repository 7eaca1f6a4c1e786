"""The sizes of a LingBot-VA checkpoint, and those that follow from its robot."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from worldsvc.adapters.lingbot_va.robot import Robot
from worldsvc.sdk import Repository, StartupError, parse_config
from worldsvc.sdk.wan import PATCH, TransformerConfig, VaeConfig

TEXT_LENGTH = 512
TRANSFORMER_CONFIG = "transformer/config.json"


class Options(BaseModel, frozen=True, extra="forbid"):
    robot: str | None = None  # A preset's name, or a file.
    base_model: str | None = None  # For a checkpoint that has only `transformer/`.


class _Transformer(BaseModel):
    """The defaults are those of the authors' class."""

    num_attention_heads: PositiveInt = 24
    attention_head_dim: PositiveInt = 128
    num_layers: PositiveInt = 30
    in_channels: PositiveInt = 48
    out_channels: PositiveInt = 48
    action_dim: PositiveInt = 30
    ffn_dim: PositiveInt = 14336
    text_dim: PositiveInt = 4096
    freq_dim: PositiveInt = 256
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    cross_attn_norm: Literal[True] = True
    eps: float = 1e-6

    def resolve(self) -> TransformerConfig:
        return TransformerConfig(
            dim=self.num_attention_heads * self.attention_head_dim,
            num_heads=self.num_attention_heads,
            in_dim=self.in_channels,
            out_dim=self.out_channels,
            **self.model_dump(include={"ffn_dim", "num_layers", "freq_dim", "text_dim", "eps"}),
        )


@dataclass(frozen=True)
class LingBotConfig:
    transformer: TransformerConfig
    vae: VaeConfig
    text: dict[str, Any]
    robot: Robot

    @property
    def latent_size(self) -> tuple[int, int]:
        """Of all cameras together."""
        height, width = self.robot.picture_size
        return height // self.vae.spatial_scale, width // self.vae.spatial_scale

    @property
    def frame_tokens(self) -> int:
        height, width = self.latent_size
        return height * width // PATCH**2

    @property
    def video_tokens(self) -> int:
        """Of a round."""
        return self.robot.frame_chunk_size * self.frame_tokens

    @property
    def action_tokens(self) -> int:
        """Of a round."""
        return self.robot.frame_chunk_size * self.robot.action_per_frame

    @property
    def cached_rounds(self) -> int:
        """It counts the round in progress."""
        return self.robot.attn_window // 2

    @property
    def cached_tokens(self) -> int:
        return self.cached_rounds * (self.video_tokens + self.action_tokens)


def read_config(repository: Repository, base: Repository, robot: Robot) -> LingBotConfig:
    sizes = parse_config(_Transformer, repository.document(TRANSFORMER_CONFIG), TRANSFORMER_CONFIG)
    vae = VaeConfig.from_diffusers(base.document("vae/config.json"))
    config = LingBotConfig(sizes.resolve(), vae, base.document("text_encoder/config.json"), robot)
    scale = vae.spatial_scale
    camera_sides = [side for size in robot.camera_sizes.values() for side in size]
    rules = {
        "the robot's action_dim must be the transformer's": robot.action_dim == sizes.action_dim,
        "in_channels and out_channels must be the VAE's z_dim": sizes.in_channels == sizes.out_channels == vae.z_dim,
        f"each camera's size must be a multiple of {scale}": not any(side % scale for side in camera_sides),
        f"all cameras together must be a multiple of {PATCH * scale}": not any(
            side % (PATCH * scale) for side in robot.picture_size
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise StartupError(f"the robot's settings do not fit {repository.name}: {rule}")
    return config
