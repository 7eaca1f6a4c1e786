"""What a model takes and gives. The server validates inputs against it, and clients read it."""

from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from worldsvc.protocol.audio import AudioOffer
from worldsvc.protocol.images import ImageOffer
from worldsvc.protocol.policy import Policy
from worldsvc.protocol.videos import VideoOffer


class Control(BaseModel, frozen=True):
    """One number of an input, and how a player sets it. Keys are named as by a browser's `KeyboardEvent.code`."""

    name: str
    keys: tuple[str, ...] = ()  # These set it to `scale`,
    opposite_keys: tuple[str, ...] = ()  # and these to its negative.
    pointer: Literal["up", "right"] | None = None  # Moving the mouse this way sets it, up to `scale`.
    scale: float = 1


class Field(BaseModel, frozen=True):
    """One input or output.

    `frames` are uint8 [T, H, W, 3], and one frame may come as [H, W, 3]. An `image` is exactly one such frame. For
    both, `shape` is [H, W, 3]. `keys` are an array of 0 and 1, which may also come as a list of the names that are 1.
    A `pose` is an array [4, 4] that holds a rotation and a position.
    """

    kind: Literal["frames", "image", "array", "keys", "pose", "text", "flag", "integer"]
    shape: tuple[int, ...] = ()
    required: bool = False
    any_size: bool = False  # Pictures of another size are scaled.
    bounds: tuple[float, float] | None = None  # The model clips numbers to these.
    limit: float | None = None  # Numbers of a greater size are refused.
    about: str = ""
    # For an `image` of `any_size`, and for `prescale`. With `bicubic`, the model gets an `image` as float32.
    scaling: Literal["lanczos", "bilinear", "stretch_bilinear", "bicubic"] = "lanczos"
    prescale: bool = False  # The server crops and scales `frames` of `any_size` that have more pixels than `shape`.
    per_frame: bool = False  # Numbers may also come as one row of `shape` for each frame of the chunk.
    controls: tuple[Control, ...] = ()  # One for each number along the last axis.
    one_hot: bool = False  # Exactly one of the `keys` is down: the first, if none is given.
    max_tokens: int | None = None  # For the `prompt`: the model reads no further.
    default: str = ""  # For the `prompt`: what a session or a robot's request without one gets.


class Mode(BaseModel, frozen=True):
    """One way to use a model."""

    start: dict[str, Field] = {}  # Given when a session opens.
    inputs: dict[str, Field]  # Given at each step.
    outputs: dict[str, Field]
    ignored: tuple[str, ...] = ()  # Keys that clients customarily send and the model does not read.
    policy: Policy = Policy()  # For a mode that gives `actions`.

    @property
    def cameras(self) -> list[str]:
        return [name for name, field in self.inputs.items() if field.kind == "frames"]

    @property
    def default_prompt(self) -> str:
        return self.inputs["prompt"].default if "prompt" in self.inputs else ""

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        policy = self.policy
        shape = self.outputs["actions"].shape if "actions" in self.outputs else ()
        if policy.promises != "ignored" and (len(shape) != 2 or policy.action_kind is None):
            raise ValueError("a policy that takes promises needs an action_kind, and `actions` of shape [ticks, size]")
        if isinstance(policy.action_kind, tuple) and (len(policy.action_kind),) != shape[-1:]:
            raise ValueError(f"action_kind has {len(policy.action_kind)} entries, and `actions` the shape {shape}")
        return self


class Description(BaseModel, frozen=True):
    name: str
    family: str
    modes: dict[str, Mode]  # The first is the default.
    fps: float
    video: VideoOffer | None = None  # For one-shot requests.
    image: ImageOffer | None = None
    audio: AudioOffer | None = None
    lora_targets: tuple[str, ...] = ()  # The networks that take a LoRA.
    robot_metadata: dict[str, Any] | None = None  # Sent to robot clients, who use the mode `policy`.
