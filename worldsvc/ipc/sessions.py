"""The requests that concern one session, each with the type of its reply."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.ipc.messages import Done, Interim, Measurements, Message, Reply, Request
from worldsvc.media.payload import Payload
from worldsvc.metadata import SessionMetadata


@dataclass(frozen=True)
class StepOutput(Message):
    outputs: dict[str, Any]  # Its `frames` are a `Payload`.
    measurements: Measurements
    device_seconds: float | None = None  # With the work that followed the last step's reply. None for a batch.


@dataclass(frozen=True)
class Futures(Message):
    candidates: int
    outputs: dict[str, NDArray[Any]]  # Each is [candidates, steps, ...].
    measurements: Measurements


@dataclass(frozen=True)
class Encoded(Message):
    latents: NDArray[np.float32]


@dataclass(frozen=True)
class EarlyFrames(Interim):
    """Some frames of a chunk that is still being decoded. The `StepOutput` has them again."""

    offset: int
    frames: Payload


@dataclass(frozen=True)
class DeferredFrames(Interim):
    """The frames of the step before this one, whose `StepOutput` had only their number."""

    frames: Payload


@dataclass(frozen=True)
class StreamInput(Interim):
    """What a client pushed. As news of a step, it says that the step has begun with this input in place of its own."""

    number: int | None
    epoch: int
    values: dict[str, Any]
    arrived_at: float | None = None  # On the server's clock. None if it is held over from an earlier step.


@dataclass(frozen=True)
class InputsChosen(Interim):
    """The step has begun, and will take no newer input."""


@dataclass(frozen=True)
class Deadline(Message):
    seconds: float  # From the sending.
    is_promised: bool  # The server has set the session's time aside, so its steps come before all others.


@dataclass(frozen=True)
class ActionPlan(Message):
    """What a robot will do while it waits. `Control` in `protocol/messages.py` describes the fields."""

    rows: NDArray[np.float64] | None
    promised: int
    horizon: int
    ticks_since_pending: int | None


@dataclass(frozen=True)
class Imported(Message):
    metadata: SessionMetadata


@dataclass(frozen=True)
class SessionRequest(Request[Reply]):
    """It waits in the worker for the session's earlier requests."""

    session: SessionMetadata  # As it is before the request.


@dataclass(frozen=True)
class ChangeRequest(SessionRequest[Reply]):
    """It is journalled before it is answered. If it is sent again, it is answered again and changes nothing."""

    after: SessionMetadata


@dataclass(frozen=True)
class OpenSession(ChangeRequest[Done]):
    inputs: dict[str, Any]


@dataclass(frozen=True)
class ResetSession(ChangeRequest[Done]):
    inputs: dict[str, Any]  # If there are none, the session starts from those that it was last started with.


@dataclass(frozen=True)
class RunStep(ChangeRequest[StepOutput]):
    inputs: dict[str, Any]
    deadline: Deadline | None = None
    plan: ActionPlan | None = None
    is_streamed: bool = False
    sends_early_frames: bool = False
    may_defer_frames: bool = False  # Then its outputs may have `deferred_frame_count` in place of `frames`.
    tells_inputs_chosen: bool = False
    sends_deferred_frames: bool = False
    outputs: list[str] | None = None


@dataclass(frozen=True)
class RunRollout(SessionRequest[Futures]):
    plans: list[list[dict[str, Any]]]  # Each candidate's inputs for each step.
    seeds: list[int] | None = None
    outputs: list[str] | None = None
    last_only: bool = False


@dataclass(frozen=True)
class CancelRollout(Request[Done]):
    key: str


@dataclass(frozen=True)
class EncodeImage(SessionRequest[Encoded]):
    image: NDArray[Any]


@dataclass(frozen=True)
class ReplaceInput(Request[Done]):
    """If the session's streamed step has not begun, it takes these newer controls."""

    key: str
    newer: StreamInput


@dataclass(frozen=True)
class SetPrompt(ChangeRequest[Done]):
    """Only the metadata changes. The model meets the prompt in the next step's inputs."""


@dataclass(frozen=True)
class Reseed(ChangeRequest[Done]):
    """The session's later noise follows from the seed in `after`, also once it is rewound."""


@dataclass(frozen=True)
class SetMark(ChangeRequest[Done]):
    mark: str  # It is removed if `after` does not list it.


@dataclass(frozen=True)
class Rewind(ChangeRequest[Done]):
    mark: str


@dataclass(frozen=True)
class RecallStep(SessionRequest[StepOutput]):
    """Give the last step's outputs again. Frames that it deferred are decoded now."""

    deadline: Deadline | None = None


@dataclass(frozen=True)
class ForkSession(SessionRequest[Done]):
    child: SessionMetadata


@dataclass(frozen=True)
class ExportSession(SessionRequest[Done]):
    file: str


@dataclass(frozen=True)
class ImportSession(SessionRequest[Imported]):
    """Of `session` only the id and the owner count. The file has the rest."""

    file: str


@dataclass(frozen=True)
class ReleaseSession(SessionRequest[Done]):
    """Leave it on disk only, for another worker to adopt."""


@dataclass(frozen=True)
class AdoptSession(SessionRequest[Done]):
    source: str  # The folder of the worker that had it.


@dataclass(frozen=True)
class CloseSession(Request[Done]):
    """It does not wait: the session's other requests fail."""

    key: str


@dataclass(frozen=True)
class Disconnect(Request[Done]):
    """No connection uses the session now, so it is among the first to be moved out."""

    key: str
