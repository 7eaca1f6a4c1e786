"""Sessions as the server sees them: which exist, and the operations on them. No torch, and no sockets."""

import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import Any

from worldsvc.engine.channel import Message
from worldsvc.engine.performance import PerformanceLog, performance_record
from worldsvc.engine.session import Result, Session
from worldsvc.engine.supervisor import Supervisor
from worldsvc.engine.worker_process import WorkerGoneError
from worldsvc.media.payload import as_uint8
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings


class Engine:
    """All inputs have been validated. An operation that raises leaves its session as it was."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.started_at = settings, time.time()
        self.performance_log = PerformanceLog(settings.perf_log)
        self.sessions: dict[str, Session] = {}
        self.supervisor = Supervisor(settings, self._lose_sessions)

    async def models(self) -> list[Description]:
        """Waits until they are loaded."""
        return (await self.supervisor.worker()).models

    async def model(self, name: str | None) -> Description:
        """The first one, if none is named."""
        models = await self.models()
        for model in models:
            if name in (None, model.name):
                return model
        names = ", ".join(model.name for model in models)
        raise ServiceError(Code.UNKNOWN_MODEL, f"there is no model {brief(name)}; the models are {names}", "model")

    def find(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise ServiceError(Code.UNKNOWN_SESSION, f"there is no session {brief(session_id)}")
        return self.sessions[session_id]

    async def open(
        self,
        model: Description,
        mode: str,
        inputs: Mapping[str, Any],
        seed: int | None = None,
        prompt: str = "",
        session_id: str | None = None,
    ) -> Session:
        """The session is listed at once, and its steps wait until it is open."""
        if len(self.sessions) >= self.settings.max_sessions:
            raise ServiceError(Code.TOO_MANY_SESSIONS, f"the server holds its limit of {len(self.sessions)} sessions")
        session = Session(session_id or secrets.token_hex(12), model, mode, inputs, seed, prompt)
        self.sessions[session.id] = session
        try:
            async with session.turn:
                await self._start(session, inputs, seed)
        except BaseException:
            await self.close(session)
            raise
        return session

    async def step(
        self,
        session: Session,
        inputs: Mapping[str, Any],
        prompt: str | None = None,
        number: int | None = None,
        token: str | None = None,
    ) -> Result:
        """One step of a client's. With the `number` and `token` of the last one, that one's result is given again."""
        async with session.turn:
            session.check_alive()
            if session.stream is not None:
                raise ServiceError(Code.STREAMING, "the session is streaming; send it inputs, or stop it first")
            if session.last is not None and (number, token) == (session.last.index, session.last_token):
                return session.last
            if number not in (None, session.steps):
                raise ServiceError(Code.OUT_OF_ORDER, f"the next step is {session.steps}; got {number}", "step")
            result = await self.advance(session, inputs, prompt, session.steps)
            session.last, session.last_token = result, token
            return result

    async def advance(
        self, session: Session, inputs: Mapping[str, Any], prompt: str | None, input_number: int | None
    ) -> Result:
        """Run a step. The caller holds the session's turn."""
        prompt = session.prompt if prompt is None else prompt
        started = time.perf_counter()
        answer = await self._call(session, "step", inputs={**inputs, "prompt": prompt})
        outputs, transport = answer["outputs"], None
        if "frames" in outputs:
            transport, outputs["frames"] = outputs["frames"]["dtype"], as_uint8(outputs["frames"])
        frames, total_ms = len(outputs.get("frames", ())), 1000 * (time.perf_counter() - started)
        name = f"{session.id}/{session.steps}"
        record = performance_record(name, session.model.name, answer["measured"], total_ms, frames, transport)
        self.performance_log.add(record)
        result = Result(
            index=session.steps,
            epoch=session.epoch,
            prompt=prompt,
            input=input_number,
            dropped_inputs=session.dropped_inputs,
            first_frame=session.frames,
            outputs=outputs,
            performance=record,
        )
        session.prompt, session.last = prompt, None
        session.steps += 1
        session.frames += frames
        session.announce(result)
        return result

    async def set_prompt(self, session: Session, prompt: str) -> None:
        """On return, `session.steps` is the first step that uses it."""
        async with session.turn:
            session.check_alive()
            session.prompt = prompt

    async def reset(
        self, session: Session, inputs: Mapping[str, Any] | None, seed: int | None, prompt: str | None
    ) -> None:
        """Start over under the same id. Whatever is not given stays as it was."""
        async with session.turn:
            await self._start(
                session, session.start if inputs is None else inputs, session.seed if seed is None else seed
            )
            session.prompt = session.prompt if prompt is None else prompt
            session.epoch, session.steps, session.last = session.epoch + 1, 0, None

    async def close(self, session: Session, reason: str = "was closed") -> None:
        """A step in progress stops at the end of its slice."""
        if self.sessions.get(session.id) is session:
            del self.sessions[session.id]
        if session.ended is None:
            session.end(ServiceError(Code.UNKNOWN_SESSION, f"session {brief(session.id)} {reason}"))
            with contextlib.suppress(WorkerGoneError):  # Then its state has gone too.
                await (await self.supervisor.worker()).call("close", owner=session.key)

    async def _start(self, session: Session, inputs: Mapping[str, Any], seed: int | None) -> None:
        await self._call(session, "open", inputs=inputs, seed=seed)
        session.start, session.seed = inputs, seed

    async def _call(self, session: Session, op: str, **arguments: Any) -> Message:
        session.check_alive()
        worker = await self.supervisor.worker()
        session.check_alive()
        try:
            return await worker.call(
                op, owner=session.key, name=session.id, model=session.model.name, mode=session.mode_name, **arguments
            )
        except WorkerGoneError as error:
            session.end(_lost(session))
            raise _lost(session) from error

    def _lose_sessions(self) -> None:
        for session in self.sessions.values():
            session.end(_lost(session))


def _lost(session: Session) -> ServiceError:
    return ServiceError(Code.SESSION_LOST, f"session {brief(session.id)} was lost: its worker process stopped")
