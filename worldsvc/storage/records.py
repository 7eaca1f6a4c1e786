"""What a session's file holds: a snapshot, and then the changes since. `docs/memory.md` describes the folder."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, Field, ValidationError

from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.codec import pack, unpack
from worldsvc.protocol.errors import ServiceError
from worldsvc.state import copies, trees
from worldsvc.storage.journal import DamagedError


class Record(BaseModel, populate_by_name=True):
    # As it is after this record. On disk it has the name that format version 1 gave it.
    metadata: SessionMetadata = Field(validation_alias="facts", serialization_alias="facts")

    def encode(self) -> bytes:
        return pack(self.model_dump(by_alias=True))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """It sets no limits, so that whatever a session stored opens again. Imports are checked before this."""
        try:
            return cls.model_validate(unpack(data, trusted=True))
        except (ServiceError, ValidationError, RecursionError) as error:
            raise DamagedError("its file holds a record that cannot be read") from error


class Blob(BaseModel):
    """A tensor in a file of its own, which every session that shares the tensor refers to."""

    name: str = Field(pattern="^[0-9a-f]{32}$")
    dtype: str
    shape: list[int]
    nbytes: int = Field(ge=0)
    checksum: int
    on_device: bool  # Else it belongs on the host.
    team: int | None = Field(default=None, ge=0)  # In a parallel group: the team of ranks that it was divided among.


class Snapshot(Record):
    fingerprint: str
    start: dict[str, Any]  # The inputs that a reset goes back to.
    reply: dict[str, Any] | None = None  # The last step's outputs.
    tree: Any = None  # The state, from `trees.flatten`. None is no state at all.
    blobs: list[Blob] = []


class Change(Record):
    # A reset is an "open". A "note" changes only the metadata.
    op: Literal["open", "step", "note", "seed", "mark", "rewind"]
    inputs: dict[str, Any] = {}
    outputs: list[str] | None = None  # Those that a step was asked for.
    mark: str = ""
    sampled: Any = None  # From `freeze`: what the step drew, so that it is never drawn again.


def decode(records: Sequence[bytes]) -> tuple[Snapshot, list[Change]]:
    return Snapshot.decode(records[0]), [Change.decode(record) for record in records[1:]]


def freeze(tree: Any, tensors: list[torch.Tensor]) -> Any:
    """What `trees.flatten` gave, as plain data that a record can hold."""
    stored = [[bytes(copies.to_bytes(each)), copies.dtype_name(each), list(each.shape)] for each in tensors]
    return [tree, stored]


def thaw(frozen: Any, device: torch.device) -> Any:
    tree, tensors = frozen
    return trees.unflatten(tree, [copies.from_bytes(*each).to(device) for each in tensors])


def newest(snapshot: Snapshot, changes: list[Change]) -> Record:
    return changes[-1] if changes else snapshot
