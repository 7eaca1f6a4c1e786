"""The requests of the session protocol. `docs/protocol.md` describes them, and the replies."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.parsing import first_problem
from worldsvc.protocol.policy import MAX_HORIZON

VERSION = 1
MAX_TEXT_CHARACTERS = 16_384
MAX_ID_CHARACTERS = 256

Number = Annotated[int, Field(ge=0, lt=1 << 63)]
Prompt = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
MarkName = Annotated[str, Field(max_length=64)]
_Ticks = Annotated[int, Field(ge=0, le=MAX_HORIZON)]
FrameFormat = Literal["raw", "jpeg", "h264"]


class Request(BaseModel, strict=True, extra="forbid"):
    request: Number | None = None  # Echoed in the reply.
    token: Annotated[str, Field(max_length=64)] | None = None  # Tells a request that is sent again from a new one.


class Open(Request):
    type: Literal["open"]
    model: str | None = None
    mode: str | None = None
    seed: Number | None = None
    prompt: Prompt = ""
    inputs: dict[str, Any] = {}


class SessionRequest(Request):
    session: str


class Control(BaseModel, strict=True, extra="forbid"):
    """A step of a robot that goes on moving while it waits for the answer."""

    tick: Number  # Of the observation.
    deadline: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None  # Seconds until the answer must leave.
    plan: Any = None  # The robot's actions from that tick on.
    promised: _Ticks = 0  # For so many ticks it will follow them, whatever the answer says.
    pending: Number | None = None  # The tick of the step before, if the plan does not have that step's answer yet.
    horizon: _Ticks = 0  # How many ticks the answer should cover.


class Step(SessionRequest):
    type: Literal["step"]
    step: Number
    inputs: dict[str, Any] = {}
    prompt: Prompt | None = None
    format: FrameFormat = "raw"
    control: Control | None = None


class SetPrompt(SessionRequest):
    type: Literal["prompt"]
    prompt: Prompt


class Reset(SessionRequest):
    type: Literal["reset"]
    seed: Number | None = None
    prompt: Prompt | None = None
    inputs: dict[str, Any] = {}


class Fork(SessionRequest):
    type: Literal["fork"]


class Mark(SessionRequest):
    type: Literal["mark", "unmark"]
    mark: MarkName


class Rewind(SessionRequest):
    type: Literal["rewind"]
    mark: MarkName


class Attach(SessionRequest):
    type: Literal["attach"]


class Close(SessionRequest):
    type: Literal["close"]


class Subscribe(SessionRequest):
    format: FrameFormat = "raw"
    partial: bool = False  # Send a chunk's frames as they are decoded.
    acknowledges: bool = False  # The client will send `ack`s.


class Watch(Subscribe):
    type: Literal["watch"]


class Stream(Subscribe):
    type: Literal["stream"]
    fps: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    require_realtime: bool = False


class Ack(SessionRequest):
    type: Literal["ack"]
    chunks: Number  # How many the client is done with, since it began to watch or to stream.


class Input(SessionRequest):
    type: Literal["input"]
    input: Number
    inputs: dict[str, Any]


class Stop(SessionRequest):
    type: Literal["stop"]


AnyRequest = (
    Open | Step | SetPrompt | Reset | Fork | Mark | Rewind | Attach | Close | Watch | Stream | Ack | Input | Stop
)
_REQUESTS: TypeAdapter[AnyRequest] = TypeAdapter(Annotated[AnyRequest, Field(discriminator="type")])


def read_request(message: dict[str, Any]) -> AnyRequest:
    try:
        return _REQUESTS.validate_python(message)
    except ValidationError as error:
        raise ServiceError(Code.BAD_MESSAGE, first_problem(error)[:300]) from error
