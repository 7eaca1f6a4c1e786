"""What a model takes and gives. The server validates inputs against it, and clients read it."""

from typing import Any, Literal

from pydantic import BaseModel

from worldsvc.protocol.videos import VideoOffer


class Field(BaseModel, frozen=True):
    """One input or output.

    `frames` are uint8 [T, H, W, 3], and one frame may come as [H, W, 3]. An `image` is exactly one such frame. For
    both, `shape` is [H, W, 3].
    """

    kind: Literal["frames", "image", "array", "text", "flag", "integer"]
    shape: tuple[int, ...] = ()
    required: bool = False
    any_size: bool = False  # Pictures of another size are scaled.
    bounds: tuple[float, float] | None = None  # The model clips numbers to these.
    about: str = ""


class Mode(BaseModel, frozen=True):
    """One way to use a model."""

    start: dict[str, Field] = {}  # Given when a session opens.
    inputs: dict[str, Field]  # Given at each step.
    outputs: dict[str, Field]
    ignored: tuple[str, ...] = ()  # Keys that clients customarily send and the model does not read.


class Description(BaseModel, frozen=True):
    name: str
    family: str
    modes: dict[str, Mode]  # The first is the default.
    fps: float
    video: VideoOffer | None = None  # For one-shot requests.
    robot_metadata: dict[str, Any] | None = None  # Sent to robot clients, who use the mode `policy`.


PROMPT = Field(kind="text", about="the task")
RETURN_FRAMES = Field(kind="flag", about="also decode and return the predicted frames")
