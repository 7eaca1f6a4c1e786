"""Sessions as the server sees them: which exist, and the operations on them. No torch, and no sockets."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from worldsvc.engine.channel import Message
from worldsvc.engine.supervisor import Supervisor
from worldsvc.engine.worker_process import WorkerGoneError
from worldsvc.protocol.description import Description, Mode
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings


@dataclass(eq=False)
class Session:
    id: str
    model: Description
    mode_name: str
    steps: int = 0
    created_at: float = field(default_factory=time.time)
    ended: ServiceError | None = None  # Why it cannot go on. Whoever uses it next is told.
    was_reset: bool = False  # A client asked for its end, so its id may start afresh without a word.
    # The worker's name for it, never reused, so that a late request cannot reach a successor with the same id.
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def mode(self) -> Mode:
        return self.model.modes[self.mode_name]


@dataclass(frozen=True)
class Result:
    index: int
    outputs: dict[str, Any]
    timing: dict[str, float]


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sessions: dict[str, Session] = {}
        self.supervisor = Supervisor(settings, self._lose_sessions)

    async def models(self) -> list[Description]:
        """Waits until they are loaded."""
        return (await self.supervisor.worker()).models

    async def open(
        self,
        model: Description,
        mode: str,
        inputs: Mapping[str, Any],
        seed: int | None = None,
        session_id: str | None = None,
    ) -> Session:
        """`inputs` have been validated. The session is listed at once, and its steps wait until it is open."""
        if len(self.sessions) >= self.settings.max_sessions:
            raise ServiceError(Code.TOO_MANY_SESSIONS, f"the server holds its limit of {len(self.sessions)} sessions")
        session = Session(session_id or secrets.token_hex(12), model, mode)
        self.sessions[session.id] = session
        try:
            async with session.turn:
                await self._call(session, "open", model=model.name, mode=mode, inputs=inputs, seed=seed)
        except BaseException:
            await self.close(session)
            raise
        return session

    async def step(self, session: Session, inputs: Mapping[str, Any]) -> Result:
        """`inputs` have been validated. If this raises, the session is as it was."""
        async with session.turn:
            answer = await self._call(session, "step", inputs=inputs)
            session.steps += 1
            return Result(session.steps - 1, answer["outputs"], answer["timing"])

    async def close(self, session: Session, reason: str = "was closed") -> None:
        """A step in progress stops at the end of its slice."""
        if self.sessions.get(session.id) is session:
            del self.sessions[session.id]
        if session.ended is None:
            session.ended = ServiceError(Code.UNKNOWN_SESSION, f"session {brief(session.id)} {reason}")
            try:
                await (await self.supervisor.worker()).call("close", session=session.key)
            except WorkerGoneError:
                return  # Its state went with the worker.

    async def _call(self, session: Session, op: str, **arguments: Any) -> Message:
        worker = None if session.ended else await self.supervisor.worker()
        if worker is None or session.ended:
            raise _copy(session.ended)
        try:
            return await worker.call(op, session=session.key, **arguments)
        except WorkerGoneError:
            session.ended = session.ended or _lost(session)
            raise _copy(session.ended) from None

    def _lose_sessions(self) -> None:
        for session in self.sessions.values():
            session.ended = session.ended or _lost(session)


def _lost(session: Session) -> ServiceError:
    return ServiceError(Code.SESSION_LOST, f"session {brief(session.id)} was lost: its worker process stopped")


def _copy(error: ServiceError | None) -> ServiceError:
    """Raising one error object again and again would grow its traceback without end."""
    assert error is not None
    return ServiceError(error.code, error.message)
