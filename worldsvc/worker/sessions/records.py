"""What a worker knows of each of its sessions."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.state.manager import SessionRecord
from worldsvc.storage.records import Change, Snapshot
from worldsvc.worker.models.loading import LoadedModel


@dataclass(eq=False, kw_only=True)
class WorkerSession(SessionRecord):
    """While it is on disk, its state, its start inputs and its last outputs are empty."""

    metadata: SessionMetadata
    loaded: LoadedModel
    tier: Literal["device", "host", "disk"]
    start_inputs: dict[str, Any] = field(default_factory=dict)  # A reset goes back to them.
    last_outputs: dict[str, Any] | None = None  # For a step that is asked for again.
    peak_bytes: int | None = None  # The most that its last change may leave it with. None if the model had no part.
    forked: bool = False  # It has been a fork's parent or child, so it may share tensors.
    connected: bool = False
    used_at: float = field(default_factory=time.monotonic)

    @property
    def kept_nbytes(self) -> int:
        """Of the start inputs and the last outputs, which are on the host."""
        values = [*self.start_inputs.values(), *(self.last_outputs or {}).values()]
        arrays = [value.get("data") if isinstance(value, dict) else value for value in values]
        return sum(getattr(array, "nbytes", 0) for array in arrays)

    def remember(self, change: Change, outputs: dict[str, Any] | None) -> None:
        """Keep what a change leaves besides the state."""
        if change.op not in ("note", "mark"):
            self.last_outputs = outputs
        if change.op == "open":
            self.start_inputs = change.inputs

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
