"""What all one-shot requests have in common."""

import secrets
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief
from worldsvc.protocol.loras import MAX_LORAS, LoraChoice, LoraUse
from worldsvc.protocol.messages import MAX_TEXT_CHARACTERS
from worldsvc.protocol.parsing import read_json
from worldsvc.protocol.sizes import parse_size

MAX_SIDE = 4096
MAX_PIXELS = 2048 * 2048
MAX_STEPS = 200
MAX_OUTPUTS = 8

Scale = Annotated[float, Field(ge=0, le=100)]


class Offer(BaseModel, frozen=True):
    sampling: dict[str, Any] = {}  # The sampling parameters that it takes, with their defaults.
    fixed: dict[str, Any] = {}  # Those that it takes only with one value.


class Parameters(BaseModel, extra="forbid", allow_inf_nan=False):
    model: str | None = Field(None, description="Default: the server's first that does this task.")
    seed: int | None = Field(None, ge=0, lt=1 << 63, description="Default: a random one, which is reported.")
    negative_prompt: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: Scale | None = None
    lora: list[LoraChoice] | None = Field(None, max_length=MAX_LORAS, description="In the place of the server's.")

    @field_validator("lora", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """One may come alone, and a form has them as JSON text."""
        try:
            value = read_json(value) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError('expected JSON such as {"path": "style.safetensors", "scale": 1}') from error
        return [value] if isinstance(value, dict) else value

    def chosen_seed(self) -> int:
        return secrets.randbits(31) if self.seed is None else self.seed

    def chosen_sampling(self, names: Collection[str], model: str, offer: Offer) -> dict[str, Any]:
        given: Mapping[str, Any] = self.model_dump(include=set(names), exclude_none=True)
        for name, value in given.items():
            if name not in offer.sampling and offer.fixed.get(name) != value:
                only = f"takes only {offer.fixed[name]!r}" if name in offer.fixed else "does not take this parameter"
                raise ServiceError(Code.UNSUPPORTED, f"{name}: {model} {only}", name)
        return offer.fixed | offer.sampling | dict(given)


class PictureParameters(Parameters):
    prompt: str = Field("", max_length=MAX_TEXT_CHARACTERS, description="Required, unless the model needs no text.")
    size: str | None = Field(None, description="WIDTHxHEIGHT", max_length=32)
    width: int | None = None
    height: int | None = None
    true_cfg_scale: Scale | None = Field(None, description="Guidance away from `negative_prompt`, if that is given.")
    cache_threshold: float | None = Field(None, ge=0, le=100, description="Lossy: above 0, similar steps are skipped.")

    @property
    def is_sized(self) -> bool:
        return any(each is not None for each in (self.size, self.width, self.height))

    def require_prompt(self) -> None:
        if not self.prompt.strip():
            raise bad_input("prompt", "it is required, and must not be empty")

    def chosen_size(
        self, model: str, default: tuple[int, int], step: int | None, adjustments: list[str]
    ) -> tuple[int, int]:
        """Sides are multiples of `step`. Without one, the model makes only its default."""
        width, height = default
        if self.size is not None:
            try:
                width, height = parse_size(self.size)
            except ValueError as error:
                problem = f"expected WIDTHxHEIGHT, such as {width}x{height}; got {brief(self.size)}"
                raise bad_input("size", problem) from error
            if self.width not in (None, width) or self.height not in (None, height):
                raise bad_input("size", "it contradicts width and height")
        width = width if self.width is None else self.width
        height = height if self.height is None else self.height
        width_is_usable = width == default[0] if step is None else step <= width <= MAX_SIDE
        name = "size" if self.size else "height" if width_is_usable and self.height is not None else "width"
        if step is None:
            if (width, height) != default:
                raise bad_input(name, "{} makes only {}x{}; got {}x{}".format(model, *default, width, height))
            return default
        if min(width, height) < step or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
            limits = f"sides from {step} to {MAX_SIDE}, and at most {MAX_PIXELS} pixels"
            raise bad_input(name, f"expected {limits}; got {width}x{height}")
        fitted = width - width % step, height - height % step
        if fitted != (width, height):
            adjustments.append(f"size {width}x{height} became {fitted[0]}x{fitted[1]}: sides are multiples of {step}")
        return fitted


class Request(BaseModel, frozen=True):
    """Complete, as a model is given it."""

    model: str
    prompt: str
    seed: int
    outputs: int
    sampling: dict[str, Any]
    output_format: str
    adjustments: list[str]  # How it differs from what was asked.
    loras: list[LoraUse] = []

    @property
    def files(self) -> int:
        return self.outputs
