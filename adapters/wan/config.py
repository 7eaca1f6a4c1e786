"""What a Wan checkpoint is, whichever layout it came in."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import field_validator

from worldsvc.adapters.decoding.choice import DecoderOptions
from worldsvc.adapters.wan.releases import Release
from worldsvc.adapters.wan.schedules import Sampler
from worldsvc.sdk.wan import ClipConfig, TextConfig, TransformerConfig, VaeConfig


class Options(DecoderOptions, frozen=True, extra="forbid"):
    schedule: Literal["checkpoint", "fastwan", "turbowan"] = "checkpoint"
    warm_up: tuple[int, int, int] | None = None  # The width, height and frames of the clip that is made at start-up.
    base_model: str | None = None  # The rest of the model, for a single transformer file.
    replaces: Literal["transformer", "transformer_2"] | None = None  # Which of the base's two experts that file is.
    attention: Literal["trained", "dense"] = "trained"  # `dense` runs a model without its video sparse attention.

    @field_validator("warm_up", mode="before")
    @classmethod
    def _read_clip(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if len(numbers := value.lower().split("x")) != 3:
            raise ValueError("expected WIDTHxHEIGHTxFRAMES, such as 1280x720x81")
        return numbers


@dataclass(frozen=True)
class Architecture:
    experts: dict[str, TransformerConfig]  # By diffusers' folder, with the high-noise expert first.
    boundary_ratio: float | None
    vae: VaeConfig
    text: dict[str, Any] | TextConfig  # A dict is transformers' configuration.
    clip: dict[str, Any] | ClipConfig | None
    takes_first_frame: bool

    @property
    def image(self) -> Literal["channels", "first_frame"] | None:
        """How a start image enters: as extra channels, or in the place of the first latent frame, as in TI2V-5B."""
        if self.experts["transformer"].in_dim > self.vae.z_dim:
            return "channels"
        return "first_frame" if self.takes_first_frame else None

    @property
    def fits_its_vae(self) -> bool:
        z_dim = self.vae.z_dim
        return all(each.out_dim == z_dim and each.in_dim in (z_dim, 2 * z_dim + 4) for each in self.experts.values())


@dataclass(frozen=True)
class WanConfig(Architecture):
    sampler: Sampler
    shift: float | None  # None for a scheduler that has none.
    release: Release
