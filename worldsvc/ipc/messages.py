"""What all messages have in common, and those that concern a worker as a whole."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar

from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import ServiceError


class Message:
    """A dataclass that can cross the channel, where it goes by its class's name."""

    classes: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Message.classes[cls.__name__] = cls


Reply = TypeVar("Reply", bound=Message)


class Request(Message, Generic[Reply]):
    """The server sends it. The worker answers exactly once: with a `Reply`, or with a `Failure`."""


class Interim(Message):
    """News of a request that has yet to be answered."""


@dataclass(frozen=True)
class Done(Message):
    """The reply to a request that has nothing to report."""


@dataclass(frozen=True)
class Failure(Message):
    code: str
    message: str
    field: str | None = None

    @classmethod
    def of(cls, error: ServiceError) -> Self:
        return cls(str(error.code), error.message, error.field)

    def as_error(self) -> ServiceError:
        return ServiceError(self.code, self.message, self.field)


@dataclass(frozen=True)
class Measurements(Message):
    """What a step or a job cost in the worker. Times are in milliseconds."""

    stages: dict[str, float]
    steps: list[float]  # Each denoising step's.
    skipped: int  # How many of those a cache stood in for.
    peak_bytes: int


@dataclass(frozen=True)
class UnusableFile(Message):
    """A stored session that cannot go on. Its metadata is unknown if the file cannot be read."""

    key: str
    failure: Failure
    metadata: SessionMetadata | None
    fingerprint: str | None  # Of the model that it needs, if that is all it lacks.


@dataclass(frozen=True)
class StepCost(Message):
    """Of a mode's step at the end of the warm-up."""

    seconds: float
    frames: int
    steps_to_steady: int  # A session's earlier steps may cost less, because its caches are not full.


@dataclass(frozen=True)
class WorkerInfo(Message):
    """A worker that is ready. A follower in a parallel group gives only its device."""

    device: str
    budget: int = 0  # For session state on that device.
    models: list[Description] = field(default_factory=list)
    session_bytes: dict[str, int] = field(default_factory=dict)  # About the most that a session holds, by model.
    sessions: list[SessionMetadata] = field(default_factory=list)  # Those that it found in its folder.
    unusable: list[UnusableFile] = field(default_factory=list)
    step_costs: dict[str, dict[str, StepCost]] = field(default_factory=dict)  # By model and mode.
    fingerprints: dict[str, str] = field(default_factory=dict)  # By model.
    options: dict[str, list[str]] = field(default_factory=dict)  # The names that each model knows.
    budgets: dict[str, int] = field(default_factory=dict)  # By device, and for the disk.
    is_budget_given: bool = False  # For its device, by `--memory-budget`.
    unbudgeted_bytes: int = 0  # By how much that is below the default.
    footprint: int = 0  # By how much its models lower the default.


@dataclass(frozen=True)
class Described(Interim):
    """A worker has read the configurations, and goes on to load the weights."""

    models: list[Description]


@dataclass(frozen=True)
class Start(Request[WorkerInfo]):
    """The first request: load the models."""

    settings: dict[str, Any]  # As JSON, and without the keys.
    folder: str
    rank: int
    devices: list[str]  # Of each rank.
    rendezvous: str  # The file through which the ranks find each other.
    workers_on_device: int  # These two are its `Sharing`.
    workers_on_host: int
    serves: bool  # Else it makes one job and ends.
    pins: str  # The folder.
    taken_names: list[str]  # Of models that other workers have, or that this one's forerunner had.
    budgets: dict[str, int] | None  # The server sets them once models have come or gone on this device.


@dataclass(frozen=True)
class Footprint(Message):
    name: str
    footprint: int  # As in `WorkerInfo`.
    session_bytes: int
    offload: str  # With `auto` resolved.


@dataclass(frozen=True)
class Measure(Request[Footprint]):
    """It may come before `Start`: plan one model, for a device that has `room` bytes to spare."""

    settings: dict[str, Any]
    device: str
    pins: str
    taken_names: list[str]
    room: int


@dataclass(frozen=True)
class SetBudgets(Request[WorkerInfo]):
    """Answered once the sessions that no longer fit have moved out."""

    budgets: dict[str, int]


@dataclass(frozen=True)
class UnloadModel(Request[WorkerInfo]):
    """It has no work in progress. Its sessions' files stay."""

    name: str


@dataclass(frozen=True)
class WithId(Message):
    """A request that stems from a client's which has an id, for the worker's log."""

    request_id: str
    request: Message


@dataclass(frozen=True)
class Pong(Message):
    slice_seconds: float  # How long the slice in progress has run.


@dataclass(frozen=True)
class Ping(Request[Pong]):
    """Answered at once, even in the middle of a slice."""


@dataclass(frozen=True)
class WorkerStats(Message):
    """A worker's part of `/stats`, with the keys that `docs/memory.md` lists. A follower gives only its device."""

    devices: dict[str, dict[str, int]]
    on_followers: dict[str, int] = field(default_factory=dict)  # Session state, by "rank N".
    disk: dict[str, int] = field(default_factory=dict)
    sessions: dict[str, dict[str, Any]] = field(default_factory=dict)  # By key.
    queued: int = 0
    moves: dict[str, int] = field(default_factory=dict)
    out_of_memory_errors: int = 0


@dataclass(frozen=True)
class GetStats(Request[WorkerStats]):
    """Answered from a thread of its own, even in the middle of a slice."""


@dataclass(frozen=True)
class SyncJournals(Request[Done]):
    """The server is about to stop. Answered even in the middle of a slice."""
