"""The requests of the session protocol. `docs/protocol.md` describes them, and the replies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from worldsvc.protocol.actions import MAX_HORIZON
from worldsvc.protocol.codec import MAX_TOGETHER, FrameFormat
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.parsing import first_problem

VERSION = 1
MAX_TEXT_CHARACTERS = 16_384
MAX_ID_CHARACTERS = 256
MAX_REQUEST_ID_CHARACTERS = 128
MAX_CANDIDATES = 4096  # These three are of one rollout.
MAX_ROLLOUT_STEPS = 256
MAX_STEPS_IN_ALL = 32_768

Number = Annotated[int, Field(ge=0, lt=1 << 63)]
Prompt = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
MarkName = Annotated[str, Field(max_length=64)]
_Ticks = Annotated[int, Field(ge=0, le=MAX_HORIZON)]


class Request(BaseModel, strict=True, extra="forbid"):
    request: Number | None = None  # Echoed in the reply.
    request_id: Annotated[str, Field(min_length=1, max_length=MAX_REQUEST_ID_CHARACTERS)] | None = None  # For the logs.
    token: Annotated[str, Field(max_length=64)] | None = None  # Tells a request that is sent again from a new one.


class Ping(Request):
    """A browser cannot send a WebSocket's own pings."""

    type: Literal["ping"]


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
    outputs: list[str] | None = None  # None: those that the model gives unasked.


class Rollout(SessionRequest):
    type: Literal["rollout"]
    inputs: dict[str, Any] = {}  # Each is [candidates, steps, ...].
    prompt: Prompt | None = None
    outputs: list[str] | None = None
    seeds: list[Number] | None = None
    steps: Number | None = None  # If no input tells.
    last_only: bool = False


class Cancel(SessionRequest):
    type: Literal["cancel"]


class Encode(SessionRequest):
    type: Literal["encode"]
    image: Any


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
    count: Annotated[int, Field(ge=1, le=MAX_TOGETHER)] | None = None
    seeds: Annotated[list[Number], Field(min_length=1, max_length=MAX_TOGETHER)] | None = None
    temporary: bool = False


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
    announce_inputs: bool = False  # Send `taken` when a step begins.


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


class Batch(BaseModel, strict=True, extra="forbid"):
    """Requests that arrive together, so that their steps can run as one. Each has its own reply."""

    type: Literal["batch"]
    requests: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOGETHER)]


_Change = Open | Step | SetPrompt | Reset | Fork | Mark | Rewind | Close
AnyRequest = _Change | Rollout | Cancel | Encode | Attach | Watch | Stream | Ack | Input | Stop | Ping
_REQUESTS: TypeAdapter[AnyRequest] = TypeAdapter(Annotated[AnyRequest, Field(discriminator="type")])


def read_request(message: dict[str, Any]) -> AnyRequest:
    with _naming_the_problem():
        return _REQUESTS.validate_python(message)


def read_batch(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The requests in a message, which for any other type is one."""
    if not isinstance(kind := message.get("type"), str) or kind != "batch":
        return [message]
    with _naming_the_problem():
        return Batch.model_validate(message).requests


@contextmanager
def _naming_the_problem() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ServiceError(Code.BAD_MESSAGE, first_problem(error)[:300]) from error
