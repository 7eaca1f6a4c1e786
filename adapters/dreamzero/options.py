"""What `--option` can set for DreamZero."""

from typing import Annotated, Any, Literal

from pydantic import field_validator, model_validator

from worldsvc.adapters.decoding.choice import DecoderOptions
from worldsvc.adapters.dreamzero.prompts import PLACEHOLDER
from worldsvc.adapters.fields import COMMA_SEPARATED

_Pair = Annotated[tuple[float, float], COMMA_SEPARATED]


class Options(DecoderOptions, frozen=True, extra="forbid"):
    speed: Literal["exact", "realtime"] = "exact"  # `realtime` is lossy: fewer passes, and FP8 if the device has it.
    history: Literal["reference", "streaming"] = "reference"
    step_cache: Literal["5", "6", "7", "8", "16", "dynamic"] = "8"
    dynamic_thresholds: _Pair = (0.95, 0.93)
    decouple_inference_noise: bool | None = None  # None: as the checkpoint says.
    tokenizer: str | None = None  # A folder or hub id.
    base_model: str | None = None  # Where a checkpoint that holds only a LoRA takes the other weights from.
    embodiment: str | None = None  # Which of the checkpoint's robots.
    template: str | None = None  # For the prompt of a robot that the authors' code does not know.

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None and PLACEHOLDER not in template:
            raise ValueError(f"it must have {PLACEHOLDER} where the task goes")
        return template

    @model_validator(mode="before")
    @classmethod
    def _apply_speed(cls, given: Any) -> Any:
        is_realtime = isinstance(given, dict) and given.get("speed") == "realtime"
        return {"step_cache": "5", **given} if is_realtime else given
