"""Which of its owner's sessions a connection may use and make."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterable
from weakref import WeakValueDictionary

from worldsvc.engine.registry import Registry
from worldsvc.protocol import messages
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.server.tokens import Grant

_MAX_MARKS = 4  # Each may keep gigabytes, which the cap on sessions would not count.

_creation_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # By id prefix, over all connections.


class Scope:
    """No limits, as for a key."""

    def model_to_open(self, asked: str | None) -> str | None:
        return asked

    def check_use(self, request: messages.SessionRequest) -> None:
        pass

    def new_id(self, request_token: str | None) -> str:
        """The same request token gives the same id, so a request that is sent again finds what it made."""
        if request_token is None:
            return secrets.token_hex(12)
        return hashlib.sha256(request_token.encode()).hexdigest()[:24]

    def reserve(self, session_ids: Iterable[str]) -> contextlib.AbstractAsyncContextManager[None]:
        """Entered for as long as it takes to open or fork these."""
        return contextlib.nullcontext()


class TokenScope(Scope):
    def __init__(self, grant: Grant, owner: str, registry: Registry) -> None:
        self._grant = grant
        self._owner = owner
        self._registry = registry

    def model_to_open(self, asked: str | None) -> str:
        grant = self._grant
        grant.check_unexpired()
        if grant.session is not None:
            raise ServiceError(Code.FORBIDDEN, "this token is for one session, and opens no others")
        if asked not in (None, grant.model):
            raise ServiceError(Code.FORBIDDEN, f"this token is only for the model {grant.model}", "model")
        return grant.model

    def check_use(self, request: messages.SessionRequest) -> None:
        """The refusal is the same whether or not there is such a session."""
        self._grant.check_unexpired()
        session_id = request.session
        if session_id != self._grant.session and not session_id.startswith(self._grant.id_prefix):
            raise ServiceError(Code.FORBIDDEN, f"this token is not for the session {brief(session_id)}")
        if isinstance(request, messages.Rollout):
            raise ServiceError(Code.FORBIDDEN, "a rollout needs a key")
        if isinstance(request, messages.Mark) and request.type == "mark":
            marks = self._registry.find(self._owner, session_id).metadata.marks
            if len({*marks, request.mark}) > max(len(marks), _MAX_MARKS):
                raise ServiceError(Code.FORBIDDEN, f"with a token, a session has at most {_MAX_MARKS} marks", "mark")

    def usable_ids(self) -> list[str]:
        """Oldest first."""
        grant = self._grant
        owned = (each.id for each in self._registry.sessions.values() if each.metadata.owner == self._owner)
        return [each for each in owned if each == grant.session or each.startswith(grant.id_prefix)]

    def new_id(self, request_token: str | None) -> str:
        return self._grant.id_prefix + super().new_id(request_token)

    @contextlib.asynccontextmanager
    async def reserve(self, session_ids: Iterable[str]) -> AsyncIterator[None]:
        prefix = self._grant.id_prefix
        most = self._grant.max_sessions
        # Without the lock, two requests could each take the last place.
        async with _creation_locks.setdefault(prefix, asyncio.Lock()):
            held = {session_id for session_id in self.usable_ids() if session_id.startswith(prefix)}
            if len(held.union(session_ids)) > most:
                problem = f"this token may have {most} sessions of its own, and has {len(held)}"
                raise ServiceError(Code.TOO_MANY_SESSIONS, problem)
            yield
