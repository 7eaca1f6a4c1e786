"""Which session a robot's request means."""

import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from zlib_ng.zlib_ng import crc32

from worldsvc.engine import actions, stepping
from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result, Session
from worldsvc.metadata import SessionMetadata, session_key
from worldsvc.protocol.codec import pack
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief
from worldsvc.protocol.messages import MAX_ID_CHARACTERS

MODE = "policy"


class RobotSessions:
    """The sessions that one connection has used.

    Robot clients never open a session: the first request with an id does. One with no id uses the connection's own.
    """

    def __init__(
        self, engine: Engine, model: Description, owner: str, is_connected: Callable[[], bool], mode: str = MODE
    ) -> None:
        self._engine = engine
        self._model = model
        self._mode = mode
        self._owner = owner
        self._is_connected = is_connected
        self._own_id = secrets.token_hex(12)
        self._used: dict[str, Session] = {}
        self._last_name = ""
        self._taking_turns: set[str] = set()  # Since the last new id.

    async def step(self, session_id: str | None, inputs: dict[str, Any]) -> Result:
        name = session_id or self._own_id
        is_new = False
        try:
            session = self._find(name)
            if session is None:
                session = await self._open(name, transient=session_id is None)
                is_new = True
            is_new_here = name not in self._used
            self._used[name] = session
            session.users.add(self)
            result = await self._step(session, inputs)
            if is_new_here:
                self._let_go_of_finished_sessions(newest=name)
            elif name != self._last_name:
                self._taking_turns |= {name, self._last_name}
            self._last_name = name
            return result
        except ServiceError as error:
            await self._free_id_after(error, name, is_new)
            raise

    async def reset(self, session_ids: list[str] | None) -> None:
        """End the named sessions, or else all that this connection has used. Their next request starts afresh."""
        for name in list(self._used) if session_ids is None else session_ids:
            await self._engine.dismiss(session_key(self._owner, name))
            session = self._find(name)
            self._used.pop(name, None)
            if session is not None:
                session.was_reset = True
                await self._engine.close(session, "was reset")

    async def disconnect(self) -> None:
        for session in self._used.values():
            if self in session.users:
                self._engine.leave(session, self)
        await self.reset([self._own_id])

    def _let_go_of_finished_sessions(self, newest: str) -> None:
        """An evaluator takes a new id for each episode, and never resets. An id that comes again is held again."""
        for name in self._used.keys() - self._taking_turns - {newest, self._own_id}:
            session = self._used[name]
            if self in session.users:
                self._engine.leave(session, self)
            elif session.ended:  # It has expired, and its tombstone will say so.
                del self._used[name]
        self._taking_turns.clear()

    async def _open(self, name: str, transient: bool) -> Session:
        metadata = SessionMetadata(
            id=name,
            owner=self._owner,
            model=self._model.name,
            mode=self._mode,
            created_at=time.time(),
            transient=transient,
        )
        return await self._engine.open(metadata, self._model, {})

    async def _free_id_after(self, error: ServiceError, name: str, is_new: bool) -> None:
        """A refused first request leaves nothing behind, and a session that has ended says so only once.

        A session that the operator may yet bring back, say by serving its model again, keeps its id until a reset.
        """
        if session := self._used.get(name):
            is_unused = is_new and session.metadata.steps == 0 and not session.turn.locked()
            if session.ended or is_unused:
                del self._used[name]
                await self._engine.close(session, "was refused")
        if error.code in (Code.SESSION_LOST, Code.SESSION_EXPIRED, Code.SESSION_DAMAGED):
            await self._engine.dismiss(session_key(self._owner, name))

    async def _step(self, session: Session, inputs: dict[str, Any]) -> Result:
        """Robots do not number their steps. So a request is a repeat if it equals one whose reply was never sent."""
        receipts = self._engine.receipts
        packed = pack(inputs)
        digest = f"{len(packed)}/{crc32(packed)}"
        async with session.turn:
            actions.check_lockstep(session)
            metadata = session.metadata
            was_sent = receipts.was_sent(session.key, metadata.change)
            # Sessions that earlier releases stored have the slower digest.
            if not was_sent and metadata.token in (digest, hashlib.sha256(packed).hexdigest()):
                result = await stepping.recall(self._engine, session)
            else:
                prompt = inputs.get("prompt", session.mode.default_prompt)
                step = stepping.Step(inputs, prompt, input=metadata.steps, token=digest)
                result = await stepping.advance(self._engine, session, step)
            if self._is_connected() and not session.ended:
                receipts.record(session.key, session.metadata.change)
            return result

    def _find(self, name: str) -> Session | None:
        """A session that was ended, other than by a reset, is still found once, so that its robot learns of it."""
        named = self._engine.registry.lookup(self._owner, name)
        if named is not None and (named.metadata.model, named.metadata.mode) != (self._model.name, self._mode):
            raise bad_input("session_id", f"{brief(name)} is a {named.metadata.mode} session of {named.metadata.model}")
        session = named or self._used.get(name)
        return None if session is None or session.was_reset else session


def read_id(value: object, field: str = "session_id") -> str:
    """Some clients number their environments."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID_CHARACTERS or not text.isprintable():
        raise bad_input(
            field, f"expected a string of 1 to {MAX_ID_CHARACTERS} printable characters; got {brief(value)}"
        )
    return text
