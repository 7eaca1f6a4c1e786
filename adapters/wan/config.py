"""A Wan pipeline's configuration files. An unsupported setting that would change the result is refused."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, field_validator

from worldsvc.adapters.decoding.choice import DecoderOptions
from worldsvc.adapters.wan.schedules import FASTWAN_TIMESTEPS, TURBOWAN_I2V_TIMESTEPS, TURBOWAN_TIMESTEPS
from worldsvc.sdk import Repository, StartupError, parse_config
from worldsvc.sdk.wan import TransformerConfig, VaeConfig

PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanDMDPipeline", "WanImageToVideoDmdPipeline")


class Options(DecoderOptions, frozen=True, extra="forbid"):
    schedule: Literal["checkpoint", "fastwan", "turbowan"] = "checkpoint"
    warm_up: tuple[int, int, int] | None = None  # The width, height and frames of the clip that is made at start-up.

    @field_validator("warm_up", mode="before")
    @classmethod
    def _read_clip(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if len(numbers := value.lower().split("x")) != 3:
            raise ValueError("expected WIDTHxHEIGHTxFRAMES, such as 1280x720x81")
        return numbers


class _Index(BaseModel):
    pipeline: str = Field(alias="_class_name")
    boundary_ratio: float | None = None
    expand_timesteps: bool = False
    transformer_2: tuple[str | None, str | None] | None = None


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
    pos_embed_seq_len: None = None  # Set in the models that take a last frame too.
    attention_type: Literal["original", "sla", "sagesla"] = "original"  # `sagesla` is `sla` with 8-bit kernels.
    sla_topk: float = Field(0.1, gt=0, le=1)

    def resolve(self, is_turbo: bool) -> TransformerConfig:
        return TransformerConfig(
            sparse_share=self.sla_topk if is_turbo or self.attention_type != "original" else None,
            dim=self.num_attention_heads * self.attention_head_dim,
            num_heads=self.num_attention_heads,
            in_dim=self.in_channels,
            out_dim=self.out_channels or self.in_channels,
            **self.model_dump(include={"ffn_dim", "num_layers", "freq_dim", "text_dim", "image_dim", "eps"}),
        )


class _Scheduler(BaseModel):
    kind: Literal["UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"] = Field(alias="_class_name")
    shift: float = Field(1.0, gt=0, validation_alias=AliasChoices("flow_shift", "shift"))
    num_train_timesteps: Literal[1000] = 1000
    shift_terminal: None = None
    use_dynamic_shifting: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    invert_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False


class _UniPC(_Scheduler):
    prediction_type: Literal["flow_prediction"]
    use_flow_sigmas: Literal[True]
    solver_order: Literal[2] = 2
    solver_type: Literal["bh2"] = "bh2"
    predict_x0: Literal[True] = True
    thresholding: Literal[False] = False
    lower_order_final: Literal[True] = True
    disable_corrector: tuple[()] = ()
    final_sigmas_type: Literal["zero"] = "zero"


@dataclass(frozen=True)
class WanConfig:
    experts: dict[str, TransformerConfig]  # By folder, with the high-noise expert first.
    boundary_ratio: float | None
    vae: VaeConfig
    text: dict[str, Any]
    clip: dict[str, Any] | None
    sampler: Literal["unipc", "euler"] | tuple[float, ...]  # A tuple has the timesteps of a distilled model.
    shift: float
    # How a start image enters: as extra channels, or in the place of the first latent frame, as in TI2V-5B.
    image: Literal["channels", "first_frame"] | None


def read_config(repository: Repository, options: Options) -> WanConfig:
    def read(schema: type[Any], name: str) -> Any:
        return parse_config(schema, repository.document(name), name)

    index: _Index = read(_Index, "model_index.json")
    has_second = bool(index.transformer_2 and index.transformer_2[0])
    has_sparse_attention = read(_Transformer, "transformer/config.json").attention_type != "original"
    is_turbo = options.schedule == "turbowan" or has_sparse_attention
    if is_turbo and has_second:
        index.boundary_ratio = index.boundary_ratio or 0.9
    two_experts = index.boundary_ratio is not None
    if two_experts and not has_second:
        raise StartupError("model_index.json has a boundary_ratio but no transformer_2")
    folders = ("transformer", "transformer_2") if two_experts else ("transformer",)
    experts = {folder: read(_Transformer, f"{folder}/config.json").resolve(is_turbo) for folder in folders}
    vae = VaeConfig.from_diffusers(repository.document("vae/config.json"))
    first = experts["transformer"]
    image: Literal["channels", "first_frame"] | None = None
    if first.in_dim > vae.z_dim:
        image = "channels"
    elif index.expand_timesteps:
        image = "first_frame"
    sampler: Literal["unipc", "euler"] | tuple[float, ...] = FASTWAN_TIMESTEPS
    shift = 8.0
    if is_turbo and options.schedule != "fastwan":
        sampler = TURBOWAN_I2V_TIMESTEPS if image == "channels" else TURBOWAN_TIMESTEPS
    elif options.schedule != "fastwan" and "dmd" not in index.pipeline.lower():
        name = "scheduler/scheduler_config.json"
        is_unipc = read(_Scheduler, name).kind == "UniPCMultistepScheduler"
        sampler = "unipc" if is_unipc else "euler"
        shift = read(_UniPC if is_unipc else _Scheduler, name).shift
    if first.out_dim != vae.z_dim or first.in_dim not in (vae.z_dim, 2 * vae.z_dim + 4):
        raise StartupError(f"transformer/config.json: its channels do not fit a VAE with z_dim {vae.z_dim}")
    return WanConfig(
        experts=experts,
        boundary_ratio=index.boundary_ratio,
        vae=vae,
        text=repository.document("text_encoder/config.json"),
        clip=repository.document("image_encoder/config.json") if first.image_dim else None,
        sampler=sampler,
        shift=shift,
        image=image,
    )
