"""The three releases: their files, and the settings of their documented commands."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import field_validator

from worldsvc.adapters.rollout.options import RolloutOptions
from worldsvc.sdk.wan import WAN_1_3B, WAN_14B, TransformerConfig

_V2_14B = "robbyant/lingbot-world-v2-14b-causal-fast"


class Options(RolloutOptions, frozen=True):
    release: Literal["v1", "v2_14b", "v2_1.3b"] | None = None
    base_model: str | None = None
    positions: Literal["absolute", "relative"] = "absolute"

    @property
    def scratch_frames(self) -> int:
        """The frames of keys and values that a step computes besides those of its own chunk."""
        return self.sink if self.positions == "relative" else 0

    @field_validator("timesteps")
    @classmethod
    def _check_table_has_them(cls, timesteps: tuple[int, ...]) -> tuple[int, ...]:
        if 0 in timesteps:
            raise ValueError("LingBot-World's noise table ends at 1")
        return timesteps

    @field_validator("warp")
    @classmethod
    def _check_warp(cls, warp: bool) -> bool:
        if not warp:
            raise ValueError("LingBot-World always shifts its timesteps")
        return warp


@dataclass(frozen=True)
class Preset:
    hub_id: str
    weights: str
    base_model: str
    sizes: TransformerConfig
    settings: dict[str, Any]


_V2_SETTINGS = {"timesteps": (1000, 750, 500, 250), "chunk": 4, "window": 18, "sink": 6}
PRESETS = {
    "v1": Preset(
        "robbyant/lingbot-world-fast",
        "diffusion_pytorch_model.safetensors.index.json",
        "robbyant/lingbot-world-base-cam",
        replace(WAN_14B, in_dim=36),
        # The original has no window. This one holds the whole of its default clip, which so stays the same.
        {"timesteps": (1000, 821, 642, 321), "shift": 10, "chunk": 3, "window": 21, "sink": 3},
    ),
    "v2_14b": Preset(
        _V2_14B,
        "transformers/diffusion_pytorch_model.safetensors.index.json",
        _V2_14B,
        replace(WAN_14B, in_dim=36),
        _V2_SETTINGS | {"shift": 10},
    ),
    "v2_1.3b": Preset(
        "robbyant/lingbot-world-v2-1.3b-causal-fast",
        "model.safetensors.index.json",
        _V2_14B,
        replace(WAN_1_3B, in_dim=36),
        _V2_SETTINGS | {"shift": 5},
    ),
}
