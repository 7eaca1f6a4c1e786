"""The releases: their files, and the settings that they were trained with."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from worldsvc.adapters.rollout.options import RolloutOptions, Timesteps
from worldsvc.sdk.wan import WAN_1_3B, WAN_14B, TransformerConfig

BASE_MODEL = "Wan-AI/Wan2.1-T2V-1.3B"

_PresetName = Literal[
    "self_forcing",
    "causvid",
    "longlive",
    "krea",
    "causal_forcing",
    "causal_forcing_framewise",
    "causal_forcing_2step",
    "causal_forcing_1step",
]


class Options(RolloutOptions, frozen=True):
    preset: _PresetName | None = None
    weights: str | None = None
    base_model: str | None = None
    lora_alpha: PositiveFloat | None = None
    cache: Literal["rolling", "recache", "rebuild"] = "rolling"
    positions: Literal["absolute", "relative"] = "absolute"
    global_sink: bool = True
    keep_first_frame: bool = False
    blend: PositiveInt = 1
    first_timesteps: Timesteps | None = None  # Of the first chunk that is generated, if it has its own.

    @property
    def has_anchors(self) -> bool:
        """Whether decoded frames are encoded again, to begin a rebuilt cache."""
        return self.cache == "rebuild" and not self.keep_first_frame

    @property
    def scratch_frames(self) -> int:
        """The most frames of keys and values that a step computes besides those of its own chunk."""
        kept_sink = self.sink if self.global_sink else 0
        recomputed = {"rolling": 0, "recache": self.window - kept_sink, "rebuild": self.cached_frames}
        moved_sink = self.sink if self.positions == "relative" else 0
        return recomputed[self.cache] + moved_sink


@dataclass(frozen=True)
class Preset:
    hub_id: str
    weights: str
    settings: dict[str, Any] = field(default_factory=dict)  # Those that are not the defaults of `Options`.
    containers: tuple[str, ...] = ("generator", "generator_ema")
    lora: str | None = None
    sizes: TransformerConfig = WAN_1_3B
    scaling: Literal["lanczos", "stretch_bilinear"] = "lanczos"  # Of a start image or video.


_CAUSAL_FORCING = "zhuhz22/Causal-Forcing"
_AVERAGED_FIRST = ("generator_ema", "generator")
_FOUR_STEPS = (1000, 750, 500, 250)


def _frame_wise(weights: str, **settings: tuple[int, ...]) -> Preset:
    return Preset(_CAUSAL_FORCING, weights, {"chunk": 1, **settings}, _AVERAGED_FIRST, scaling="stretch_bilinear")


PRESETS = {
    "self_forcing": Preset("gdhe17/Self-Forcing", "checkpoints/self_forcing_dmd.pt", containers=_AVERAGED_FIRST),
    "causvid": Preset(
        "tianweiy/CausVid",
        "autoregressive_checkpoint/model.pt",
        {"timesteps": (1000, 757, 522), "warp": False, "shift": 8},
    ),
    "longlive": Preset(
        "Efficient-Large-Model/LongLive-1.3B",
        "models/longlive_base.pt",
        {"window": 12, "sink": 3, "cache": "recache"},
        lora="models/lora.pt",
    ),
    "krea": Preset(
        "krea/krea-realtime-video",
        "krea-realtime-video-14b.safetensors",
        {"timesteps": (1000, 750, 500, 250, 0), "cache": "rebuild", "window": 6, "blend": 4},
        sizes=WAN_14B,
    ),
    "causal_forcing": Preset(_CAUSAL_FORCING, "chunkwise/causal_forcing.pt"),
    "causal_forcing_framewise": _frame_wise("framewise/causal_forcing.pt"),
    "causal_forcing_2step": _frame_wise(
        "causal-forcing++/framewise-2step.pt", timesteps=(1000, 500), first_timesteps=_FOUR_STEPS
    ),
    "causal_forcing_1step": _frame_wise(
        "causal-forcing++/framewise-1step.pt", timesteps=(1000,), first_timesteps=_FOUR_STEPS
    ),
}
