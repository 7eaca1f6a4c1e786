"""Every size of a DreamZero checkpoint, read from its three configuration files."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt

from worldsvc.adapters.dreamzero.embodiment import CONF, METADATA, Embodiment, lookup, read_embodiment
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.sdk import Repository, StartupError, parse_config
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    PATCH,
    WAN_21_VAE,
    WAN_22_VAE,
    ClipConfig,
    TextConfig,
    TransformerConfig,
    VaeConfig,
)

BLOCK = 2  # How many latent frames a call commits, and how many it denoises.


class DiffusionModel(BaseModel):
    model_type: Literal["i2v", "ti2v"]
    dim: PositiveInt
    ffn_dim: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    in_dim: PositiveInt
    out_dim: PositiveInt
    freq_dim: PositiveInt = 256
    eps: float = 1e-6
    frame_seqlen: PositiveInt
    max_chunk_size: PositiveInt
    num_action_per_block: PositiveInt
    num_state_per_block: Literal[1] = 1
    text_dim: PositiveInt = 4096
    text_len: PositiveInt = 512
    hidden_size: PositiveInt = 1024
    clip_dim: PositiveInt = 1280
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    concat_first_frame_latent: bool = True


class _Vae(BaseModel):
    target: str = Field("WanVideoVAE", alias="_target_")  # A class's name. It is compared, and never imported.
    dim: PositiveInt | None = None
    dec_dim: PositiveInt | None = None

    def resolve(self) -> VaeConfig:
        released = WAN_22_VAE if self.target.endswith("VAE38") else WAN_21_VAE
        width = self.dim or released.base_dim
        decoder_width = self.dec_dim or (released.decoder_base_dim if released.is_residual else width)
        return replace(released, base_dim=width, decoder_base_dim=decoder_width)


class Head(BaseModel):
    """`action_head_cfg.config` of config.json."""

    action_horizon: PositiveInt
    action_dim: PositiveInt
    max_state_dim: PositiveInt
    num_frames: int = Field(ge=5)
    num_frame_per_block: Literal[2]
    tiled: Literal[False] = False
    lora_alpha: float = 4
    lora_rank: PositiveInt = 4
    decouple_inference_noise: bool = False
    video_inference_final_noise: float = 0.8
    target_video_height: PositiveInt | None = None
    target_video_width: PositiveInt | None = None
    diffusion_model_cfg: DiffusionModel
    text_encoder_cfg: TextConfig = TextConfig()
    image_encoder_cfg: ClipConfig = ClipConfig()
    vae_cfg: _Vae = _Vae.model_validate({})


class Training(BaseModel):
    """What conf.yaml says of the weights."""

    save_lora_only: bool = False
    pretrained_model_path: str | None = None  # The DreamZero checkpoint that training began with. None: Wan.


@dataclass(frozen=True)
class DreamZeroConfig:
    head: Head
    vae: VaeConfig
    robot: Embodiment
    training: Training

    @property
    def shrunk_size(self) -> tuple[int, int] | None:
        """The 5B variant shrinks the canvas, and takes frames of any size. Sizes are (height, width)."""
        height = self.head.target_video_height
        width = self.head.target_video_width
        return (height, width) if height and width else None

    @property
    def resolution(self) -> tuple[int, int]:
        return self.shrunk_size or self.robot.resolutions[0]

    @property
    def text_length(self) -> int:
        return self.robot.text_length

    @property
    def dit(self) -> DiffusionModel:
        return self.head.diffusion_model_cfg

    @property
    def transformer(self) -> TransformerConfig:
        shared = self.dit.model_dump(include=set(TransformerConfig.__dataclass_fields__))
        return TransformerConfig(**shared, image_dim=self.dit.clip_dim)

    @property
    def canvas_size(self) -> tuple[int, int]:
        height, width = self.robot.view_size
        return (height, width) if len(self.robot.cameras) == 1 else (2 * height, 2 * width)

    @property
    def video_size(self) -> tuple[int, int]:
        return self.shrunk_size or self.canvas_size

    @property
    def latent_size(self) -> tuple[int, int]:
        return self.video_size[0] // self.vae.spatial_scale, self.video_size[1] // self.vae.spatial_scale

    @property
    def window(self) -> int:
        """The position at which a session starts a new window, from a new anchor frame."""
        return BLOCK * self.dit.max_chunk_size + 1

    @property
    def condition_frames(self) -> int:
        """How many latent frames of the anchor's encoding a window reads."""
        if not self.dit.concat_first_frame_latent:
            return 1
        latent_frames = 1 + (self.head.num_frames - 1) // FRAMES_PER_LATENT
        return min(latent_frames, self.window)


def read_config(repository: Repository, options: Options | None = None) -> DreamZeroConfig:
    head = read_head(repository)
    robot = read_embodiment(repository, options or Options())
    config = DreamZeroConfig(head, head.vae_cfg.resolve(), robot, read_training(repository))
    if config.shrunk_size is None and len(set(robot.resolutions)) > 1:
        sizes = ", ".join(f"{width}x{height}" for height, width in robot.resolutions)
        raise StartupError(f"{METADATA}: all cameras must have one resolution; got {sizes}")
    _check_consistency(config)
    return config


def read_head(repository: Repository) -> Head:
    settings = lookup(repository.document("config.json"), "config.json", "action_head_cfg", "config")
    return parse_config(Head, settings, "config.json")


def read_training(repository: Repository) -> Training:
    return parse_config(Training, repository.document(CONF), CONF)


def _check_consistency(config: DreamZeroConfig) -> None:
    dit = config.dit
    head = config.head
    height, width = config.video_size
    step = PATCH * config.vae.spatial_scale
    rules = {
        f"the {width}x{height} canvas must be a multiple of {step}": height % step == width % step == 0,
        f"frame_seqlen must fit the {width}x{height} canvas": dit.frame_seqlen == (height // step) * (width // step),
        "dim must be an even multiple of num_heads": dit.dim % (2 * dit.num_heads) == 0,
        "num_action_per_block must equal action_horizon": dit.num_action_per_block == head.action_horizon,
        "out_dim must equal the VAE's channels": dit.out_dim == config.vae.z_dim,
        "in_dim must fit out_dim": dit.in_dim == dit.out_dim + dit.concat_first_frame_latent * (4 + dit.out_dim),
        "action_dim must hold the actions": sum(channel.size for channel in config.robot.actions) <= head.action_dim,
    }
    for rule, holds in rules.items():
        if not holds:
            raise StartupError(f"config.json does not agree with itself or with experiment_cfg: {rule}")
