"""A robot's settings. Checkpoints do not hold them, so they come from a preset or from a file of the user's."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from worldsvc.sdk import Repository, StartupError, parse_config

_PRESETS = Path(__file__).with_name("robots")
PRESETS = tuple(sorted(file.stem for file in _PRESETS.glob("*.json")))

_Kind = Literal["position", "velocity"]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Quantiles(BaseModel, frozen=True):
    """Indexed by the model's channel."""

    q01: tuple[FiniteFloat, ...]
    q99: tuple[FiniteFloat, ...]


class Robot(BaseModel, frozen=True, extra="forbid"):
    """The keys are those of the authors' settings."""

    obs_cam_keys: tuple[str, ...] = Field(min_length=1)
    env_type: Literal["none", "robotwin_tshape"] = "none"
    height: PositiveInt
    width: PositiveInt
    frame_chunk_size: int = Field(ge=2)  # Latent frames in a round.
    action_per_frame: int = Field(gt=0, multiple_of=4)  # Control steps for each latent frame.
    attn_window: int = Field(ge=2)  # Twice the rounds that the cache holds.
    num_inference_steps: PositiveInt
    video_exec_step: int = -1
    action_num_inference_steps: PositiveInt
    snr_shift: _Positive = 5
    action_snr_shift: _Positive = 1
    guidance_scale: _Positive = 5
    action_guidance_scale: _Positive = 1
    action_dim: PositiveInt = 30
    used_action_channel_ids: tuple[NonNegativeInt, ...] = Field(min_length=1)
    action_norm_method: Literal["quantiles"] = "quantiles"
    norm_stat: _Quantiles
    action_kind: _Kind | tuple[_Kind, ...] | None = None  # Ours: it tells a controller what keeps the robot still.

    @model_validator(mode="after")
    def _check(self) -> Self:
        channels = self.used_action_channel_ids
        quantiles = self.norm_stat
        kinds = self.action_kind if isinstance(self.action_kind, tuple) else channels
        rules = {
            "obs_cam_keys must differ from each other": len(set(self.obs_cam_keys)) == len(self.obs_cam_keys),
            "robotwin_tshape needs three cameras": self.env_type == "none" or len(self.obs_cam_keys) == 3,
            "used_action_channel_ids must differ from each other": len(set(channels)) == len(channels),
            "used_action_channel_ids must be below action_dim": max(channels) < self.action_dim,
            "q01 and q99 must have action_dim entries": len(quantiles.q01) == len(quantiles.q99) == self.action_dim,
            "action_kind must have an entry for each used channel": len(kinds) == len(channels),
            "action guidance needs video guidance": self.action_guidance_scale <= 1 or self.guidance_scale > 1,
            "video_exec_step must be -1, or from 1 to num_inference_steps": self.video_exec_step == -1
            or 1 <= self.video_exec_step <= self.num_inference_steps,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)
        return self

    @property
    def camera_sizes(self) -> dict[str, tuple[int, int]]:
        """The height and the width that each camera's frames are resized to."""
        first, *others = self.obs_cam_keys
        divisor = 2 if self.env_type == "robotwin_tshape" else 1
        return {first: (self.height, self.width)} | dict.fromkeys(
            others, (self.height // divisor, self.width // divisor)
        )

    @property
    def picture_size(self) -> tuple[int, int]:
        """Of all cameras together."""
        if self.env_type == "robotwin_tshape":
            return self.height + self.height // 2, self.width
        return self.height, self.width * len(self.obs_cam_keys)

    @property
    def branches(self) -> int:
        """Guidance needs a second cache, for the empty prompt."""
        return 2 if self.guidance_scale > 1 else 1

    def normalise(self, actions: NDArray[np.float64]) -> NDArray[np.float32]:
        """From rows of the robot's channels to rows of the model's, of which the unused ones are 0."""
        low, span = self._range()
        normalised = np.zeros((len(actions), self.action_dim), np.float32)
        normalised[:, self.used_action_channel_ids] = 2 * (actions - low) / span - 1
        return normalised

    def restore(self, normalised: NDArray[np.float32]) -> NDArray[np.float32]:
        low, span = self._range()
        actions: NDArray[np.float64] = (normalised[:, self.used_action_channel_ids] + 1) / 2 * span + low
        return actions.astype(np.float32)

    def _range(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        low, high = np.array([self.norm_stat.q01, self.norm_stat.q99])[:, self.used_action_channel_ids]
        return low, high - low + 1e-6


def read_robot(chosen: str | None, checkpoint: str) -> Robot:
    """`chosen` is a preset or a file. Without it, only a post-trained release tells its robot, by its name."""
    released = {"lingbot-va-posttrain-robotwin": "robotwin", "lingbot-va-posttrain-libero-long": "libero"}
    chosen = chosen or released.get(checkpoint.rpartition("/")[2].casefold())
    choices = f"one of {', '.join(PRESETS)}, or a JSON file of your own"
    if chosen is None:
        raise StartupError(f"{checkpoint} does not say which robot it is for; give --option robot=, with {choices}")
    file = _PRESETS / f"{chosen}.json" if chosen in PRESETS else Path(chosen).expanduser()
    if not file.is_file():
        raise StartupError(f"--option robot={chosen}: expected {choices}")
    return parse_config(Robot, Repository(file.parent).document(file.name), file.name)
