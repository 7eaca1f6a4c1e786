"""Which session a robot's request means."""

from collections.abc import Mapping
from typing import Any

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result, Session
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import ServiceError, bad_input, brief

MODE = "policy"
MAX_ID_CHARACTERS = 256


class RobotSessions:
    """The sessions that one connection has used.

    Robot clients never open a session: the first request with an id does. One with no id uses the connection's own.
    """

    def __init__(self, engine: Engine, model: Description) -> None:
        self._engine, self._model = engine, model
        self._used: dict[str | None, Session] = {}

    async def step(self, session_id: str | None, inputs: Mapping[str, Any]) -> Result:
        session = self._find(session_id)
        if is_new := session is None:
            session = await self._engine.open(self._model, MODE, {}, session_id=session_id)
        assert session is not None
        self._used[session_id] = session
        try:
            return await self._engine.step(session, inputs, inputs.get("prompt", ""))
        except ServiceError:
            # A refused first request leaves nothing behind. An ended session has now said so, and frees its id.
            if session.ended or (is_new and session.steps == 0 and not session.turn.locked()):
                await self._end(session_id)
            raise

    async def reset(self, session_ids: list[str] | None) -> None:
        """End the named sessions, or else all that this connection has used. Their next request starts afresh."""
        for session_id in list(self._used) if session_ids is None else session_ids:
            await self._end(session_id)

    async def disconnect(self) -> None:
        await self._end(None)

    def _find(self, session_id: str | None) -> Session | None:
        """A session that was ended, other than by a reset, is still found once, so that its robot learns of it."""
        named = None if session_id is None else self._engine.sessions.get(session_id)
        if named is not None and (named.model.name, named.mode_name) != (self._model.name, MODE):
            raise bad_input("session_id", f"{brief(session_id)} is a {named.mode_name} session of {named.model.name}")
        session = named or self._used.get(session_id)
        return None if session is None or session.was_reset else session

    async def _end(self, session_id: str | None) -> None:
        session = self._find(session_id)
        self._used.pop(session_id, None)
        if session is not None:
            session.was_reset = True
            await self._engine.close(session, "was reset")


def read_id(value: object, field: str = "session_id") -> str:
    """Some clients number their environments."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID_CHARACTERS or not text.isprintable():
        raise bad_input(
            field, f"expected a string of 1 to {MAX_ID_CHARACTERS} printable characters; got {brief(value)}"
        )
    return text
