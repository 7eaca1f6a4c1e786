"""What each request of the session protocol does."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any, assert_never

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Session
from worldsvc.engine.streaming import Stream
from worldsvc.engine.validation import refuse_unknown, validate
from worldsvc.protocol import messages
from worldsvc.protocol.description import Field
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.protocol.messages import FrameFormat
from worldsvc.server.chunks import Subscription, chunk_message
from worldsvc.server.sockets import Socket


class SessionRequests:
    """Sessions outlive the connection. The streams that it started, and its subscriptions, do not."""

    def __init__(self, engine: Engine, socket: Socket) -> None:
        self._engine, self._socket = engine, socket
        self._streams: dict[str, Stream] = {}
        self._subscriptions: dict[str, Subscription] = {}

    async def handle(self, request: messages.AnyRequest) -> dict[str, Any] | None:
        if isinstance(request, messages.Open):
            return _status(await self._open(request))
        session = self._engine.find(request.session)
        mode = session.mode
        match request:
            case messages.Step():
                inputs = await _checked(request.inputs, mode.inputs, mode.ignored)
                prompt = inputs.get("prompt", request.prompt)
                result = await self._engine.step(session, inputs, prompt, request.step, request.token)
                return await chunk_message(session, result, request.format)
            case messages.Input():
                inputs = await _checked(request.inputs, mode.inputs, mode.ignored)
                if not isinstance(session.stream, Stream):
                    raise ServiceError(Code.NOT_STREAMING, "the session is not streaming; send `stream` first")
                session.stream.push(request.input, inputs)
                return None
            case messages.SetPrompt():
                await self._engine.set_prompt(session, request.prompt)
            case messages.Reset():
                start = None if request.inputs is None else await _checked(request.inputs, mode.start)
                await self._engine.reset(session, start, request.seed, request.prompt)
            case messages.Attach():
                session.check_alive()
            case messages.Watch():
                self._subscribe(session, request.format)
            case messages.Stream():
                self._streams[session.id] = Stream(self._engine, session, request.fps)
                self._subscribe(session, request.format)
            case messages.Stop():
                await self._stop(session.id)
            case messages.Close():
                await self._stop(session.id)
                await self._engine.close(session)
                return {"type": "closed"}
            case _:
                assert_never(request)
        return _status(session)

    async def disconnect(self) -> None:
        for session_id in list(self._subscriptions):
            await self._stop(session_id)

    async def _open(self, request: messages.Open) -> Session:
        model = await self._engine.model(request.model)
        mode = next(iter(model.modes), "") if request.mode is None else request.mode
        if mode not in model.modes:
            problem = f"{model.name} has no mode {brief(mode)}; its modes are {', '.join(model.modes) or 'none'}"
            raise ServiceError(Code.UNKNOWN_MODE, problem, "mode")
        inputs = await _checked(request.inputs, model.modes[mode].start)
        return await self._engine.open(model, mode, inputs, request.seed, request.prompt)

    def _subscribe(self, session: Session, form: FrameFormat) -> None:
        session.check_alive()
        if session.id in self._subscriptions:
            self._subscriptions[session.id].cancel()
        self._subscriptions[session.id] = Subscription(self._socket, session, form)

    async def _stop(self, session_id: str) -> None:
        if subscription := self._subscriptions.pop(session_id, None):
            subscription.cancel()
        if stream := self._streams.pop(session_id, None):
            await stream.stop()


async def _checked(
    given: Mapping[str, Any], fields: Mapping[str, Field], ignored: Collection[str] = ()
) -> dict[str, Any]:
    refuse_unknown(given, [*fields, *ignored])
    return await asyncio.to_thread(validate, given, fields)


def _status(session: Session) -> dict[str, Any]:
    return {
        "type": "session",
        "session": session.id,
        "model": session.model.name,
        "mode": session.mode_name,
        "prompt": session.prompt,
        "epoch": session.epoch,
        "next_step": session.steps,
        "streaming": session.stream is not None,
    }
