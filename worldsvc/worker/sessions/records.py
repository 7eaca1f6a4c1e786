"""What a worker knows of each of its sessions."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.state.manager import SessionRecord
from worldsvc.storage.records import Change, Snapshot
from worldsvc.timing import Timing
from worldsvc.worker.models.loading import LoadedModel

_LIVE_FOR_S = 30


def _ended() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


@dataclass(eq=False, kw_only=True)
class WorkerSession(SessionRecord):
    """While it is on disk, its state, its start inputs and its last outputs are empty."""

    metadata: SessionMetadata
    loaded: LoadedModel
    tier: Literal["device", "host", "disk"]
    start_inputs: dict[str, Any] = field(default_factory=dict)  # A reset goes back to them.
    last_outputs: dict[str, Any] | None = None  # For a step that is asked for again.
    needs_finalize: bool = False
    peak_bytes: int = 0  # The most that its last step may leave it with.
    most_dropped_bytes: int = 0  # The most that a step, or the pass after it, has let go of.
    forked: bool = False  # It has been a fork's parent or child, so it may share tensors.
    connected: bool = False
    used_at: float = field(default_factory=time.monotonic)  # When its last request began.
    is_busy: bool = False  # That request has yet to end.
    is_moving: bool = False  # Another task is moving it out.

    is_timed: bool = False  # Its last step was streamed, or had a deadline.
    promised_until: float = 0  # Until then, a step with a promised deadline is expected.
    last_step: Timing | None = None
    reported_seconds: float = 0  # How much of that step's device time its reply told of.

    replay_seconds: float = 0  # About how long its journal would take to replay.
    snapshot_ended: Future[None] = field(default_factory=_ended)  # Of the last snapshot that nothing waited for.
    snapshot_problem: str = ""  # Why the last one failed, if it did.
    snapshot_delay: float = 0
    retry_snapshot_at: float = 0

    @property
    def is_live(self) -> bool:
        """Whether a client is using it now."""
        return self.is_busy or (self.connected and time.monotonic() - self.used_at < _LIVE_FOR_S)

    @property
    def keeps_time(self) -> bool:
        """Whether it is streaming now, or its steps have deadlines."""
        return self.is_timed and self.is_live

    @property
    def is_impatient(self) -> bool:
        """Its next request has use for the host at once: to bring it back, to overtake, or to take newer controls."""
        return self.tier != "device" or self.keeps_time

    @property
    def is_promised(self) -> bool:
        return self.connected and time.monotonic() < self.promised_until

    @property
    def kept_nbytes(self) -> int:
        """Of the start inputs and the last outputs, which are on the host."""
        values = [*self.start_inputs.values(), *(self.last_outputs or {}).values()]
        arrays = [value.get("data") if isinstance(value, dict) else value for value in values]
        return sum(getattr(array, "nbytes", 0) for array in arrays)

    def use(self) -> None:
        """A client is using it, so it is the last to be moved out."""
        self.connected = True
        self.used_at = time.monotonic()

    def report_cost(self, step: Timing) -> float | None:
        """A step's device time so far. What follows its reply is added to the next step's.

        None for a step that ran in a batch. That says nothing of its cost alone, which a promise must cover.
        """
        unreported = 0 if self.last_step is None else self.last_step.device_seconds() - self.reported_seconds
        self.last_step = step
        self.reported_seconds = step.device_seconds()
        return None if step.largest_batch > 1 else max(self.reported_seconds + unreported, 0)

    def remember(self, change: Change, outputs: dict[str, Any] | None) -> None:
        """Keep what a change leaves besides the state."""
        if change.op not in ("note", "seed", "mark"):
            self.last_outputs = outputs
        if change.op == "open":
            self.start_inputs = change.inputs

    def fork(self, metadata: SessionMetadata) -> "WorkerSession":
        """The record of its child, with no state yet."""
        self.forked = True
        return WorkerSession(
            key=metadata.key,
            metadata=metadata,
            loaded=self.loaded,
            tier=self.tier,
            start_inputs=self.start_inputs,
            last_outputs=self.last_outputs,
            peak_bytes=self.peak_bytes,
            most_dropped_bytes=self.most_dropped_bytes,
            replay_seconds=self.replay_seconds,
            forked=True,
            connected=True,
        )

    def snapshot(self, tree: Any) -> Snapshot:
        return Snapshot(
            metadata=self.metadata,
            fingerprint=self.loaded.fingerprint,
            start=self.start_inputs,
            reply=self.last_outputs,
            tree=tree,
        )


@dataclass(eq=False, kw_only=True)
class UnusableSession(SessionRecord):
    """A stored session that cannot go on here. Its metadata is unknown if its file cannot be read."""

    error: ServiceError
    metadata: SessionMetadata | None
    fingerprint: str | None = None  # Of the model that it needs, if that is all it lacks.


def model_of(models: dict[str, LoadedModel], snapshot: Snapshot, changes: list[Change]) -> LoadedModel:
    """The model that a stored session goes on with. It may have had another name when the session was stored."""
    session = f"session {brief(snapshot.metadata.id)}"
    old_name = snapshot.metadata.model
    matches = [loaded for loaded in models.values() if loaded.fingerprint == snapshot.fingerprint]
    if not matches:
        made_with = f"another model, dtype or options than any here (it was called {brief(old_name)})"
        remedy = "it goes on if the earlier weights are served too, under any name: `worldsvc serve NEW EARLIER`"
        raise ServiceError(Code.MODEL_MISMATCH, f"{session} was made with {made_with}; {remedy}")
    if any(record.metadata.mode not in matches[0].description.modes for record in (snapshot, *changes)):
        raise ServiceError(Code.SESSION_DAMAGED, f"{session} has a mode that its model lacks")
    return next((loaded for loaded in matches if loaded.description.name == old_name), matches[0])
