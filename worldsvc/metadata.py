"""What is true of a session besides its tensors. The server decides it, and the worker stores it with each change."""

import hashlib
from typing import Annotated

from pydantic import BaseModel, Field

_Count = Annotated[int, Field(ge=0, lt=1 << 48)]  # Bounded, so that an imported count cannot overflow later.


class Mark(BaseModel, frozen=True):
    steps: _Count
    prompt: str


class SessionMetadata(BaseModel, frozen=True):
    id: str
    owner: str  # A digest of the API key that opened it.
    model: str
    mode: str
    created_at: float = Field(ge=0, allow_inf_nan=False)
    prompt: str = ""
    seed: int | None = None
    epoch: _Count = 0  # How often it has been reset or rewound.
    steps: _Count = 0
    frames: _Count = 0  # How many its steps have given, which only the worker counts. H.264's timestamps go by it.
    marks: dict[str, Mark] = {}
    transient: bool = False  # It ends with its connection, so it does not outlive the server.

    # These tell a request that is sent again from a new one.
    change: str = ""  # The server's id for the last change. A worker that has made that change does not make it again.
    token: str | None = None  # The client's token for the last step.
    repeatable: bool = False  # The last change was a step that a client asked for, and so may ask for again.
    recent_requests: tuple[str, ...] = ()  # Digests of the latest resets, rewinds, marks and prompts that had a token.

    @property
    def key(self) -> str:
        return session_key(self.owner, self.id)

    def log_fields(self, event: str, reason: str) -> dict[str, str]:
        """The `extra` of a log line that says it was `opened`, `moved` or `ended`."""
        return {"event": event, "reason": reason, "session": self.id, "owner": self.owner, "model": self.model}


def session_key(owner: str, session_id: str) -> str:
    """A session's name in the worker and on disk. An id never becomes a path, and two owners may use the same id."""
    return hashlib.sha256(f"{owner}/{session_id}".encode()).hexdigest()[:32]
