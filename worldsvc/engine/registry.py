"""Which sessions exist, whose they are, and why those that have gone are gone."""

import time
from dataclasses import dataclass, field

from worldsvc.engine.session import Session
from worldsvc.engine.workers.replica import Replica
from worldsvc.metadata import SessionMetadata, session_key
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings

_MAX_TOMBSTONES = 10_000
_FILE_IS_SOUND = (Code.STORAGE, Code.UNSUPPORTED_VERSION)  # The next start, or a later release, can read it.


@dataclass(frozen=True)
class Tombstone:
    """What stands in a session's place when it cannot go on. Whoever asks for the session next gets its error."""

    error: ServiceError
    metadata: SessionMetadata | None
    stored_in: Replica | None = None  # If its file is still there.
    fingerprint: str | None = None  # It goes on if a model with this fingerprint is loaded.
    waits: bool = False  # An admin has unloaded its model, so it does not expire.
    since: float = field(default_factory=time.monotonic)


class Registry:
    """Both tables are by key, so one owner can neither reach nor detect another's sessions."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.sessions: dict[str, Session] = {}
        self.tombstones: dict[str, Tombstone] = {}

    def lookup(self, owner: str, session_id: str) -> Session | None:
        """Raises if there was such a session, and it could not go on."""
        key = session_key(owner, session_id)
        if tombstone := self.tombstones.get(key):
            raise ServiceError(tombstone.error.code, tombstone.error.message)
        return self.sessions.get(key)

    def find(self, owner: str, session_id: str) -> Session:
        session = self.lookup(owner, session_id)
        if session is None:
            raise ServiceError(Code.UNKNOWN_SESSION, f"there is no session {brief(session_id)}")
        return session

    def owners_of(self, session_id: str) -> set[str]:
        known = [each.metadata for each in self.sessions.values()] + [
            each.metadata for each in self.tombstones.values()
        ]
        return {metadata.owner for metadata in known if metadata and metadata.id == session_id}

    def on(self, replica: Replica) -> list[Session]:
        return [session for session in self.sessions.values() if session.replica is replica]

    def of_model(self, model: str) -> list[Session]:
        return [session for session in self.sessions.values() if session.model.name == model]

    def stored(self) -> list[SessionMetadata]:
        """Of every session that has a file, whether or not it can go on now."""
        unusable = [each.metadata for each in self.tombstones.values() if each.stored_in and each.metadata]
        return [session.metadata for session in self.sessions.values()] + unusable

    def check_room(self, owner: str, count: int = 1) -> None:
        """Raises unless so many more sessions may be opened."""
        limits = [("the server", len(self.sessions), self._settings.max_sessions)]
        if owner:
            own = sum(session.metadata.owner == owner for session in self.sessions.values())
            limits.append(("this key", own, self._settings.max_sessions_per_key))
        for holder, held, most in limits:
            if held + count > most:
                holds = (
                    f"its limit of {most}"
                    if held >= most
                    else f"{held}, and {count} more would pass its limit of {most}"
                )
                raise ServiceError(Code.TOO_MANY_SESSIONS, f"{holder} holds {holds} sessions")

    def add(self, session: Session) -> None:
        self.check_room(session.metadata.owner)
        self.sessions[session.key] = session

    def remove(self, session: Session, failure: ServiceError | None = None) -> bool:
        """Says whether it was there. Its key may belong to a newer session by now. A failure leaves a tombstone."""
        if self.sessions.get(session.key) is not session:
            return False
        del self.sessions[session.key]
        if failure is not None:
            # A copy, because a raised error's traceback holds the request's arrays.
            self.tombstones[session.key] = Tombstone(ServiceError(failure.code, failure.message), session.metadata)
            if len(self.tombstones) > _MAX_TOMBSTONES:
                oldest = next(key for key, each in self.tombstones.items() if each.stored_in is None)
                del self.tombstones[oldest]
        return True

    def expired(self) -> list[Session]:
        limit = time.monotonic() - self._settings.session_ttl
        unused = [session for session in self.sessions.values() if not session.users and not session.turn.locked()]
        return [session for session in unused if session.unused_since < limit]

    def tombstone_with_expired_file(self) -> tuple[str, Tombstone] | None:
        limit = time.monotonic() - self._settings.session_ttl
        for key, tombstone in self.tombstones.items():
            is_kept = tombstone.waits or tombstone.error.code in _FILE_IS_SOUND
            if tombstone.stored_in and tombstone.since < limit and not is_kept:
                return key, tombstone
        return None
