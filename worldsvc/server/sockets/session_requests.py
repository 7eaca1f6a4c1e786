"""What each request of the session protocol does."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, assert_never
from weakref import WeakSet

from worldsvc.engine import actions
from worldsvc.engine.engine import Engine
from worldsvc.engine.image_threads import ClientGoneError
from worldsvc.engine.session import Session
from worldsvc.engine.stepping import Step
from worldsvc.engine.streaming import Stream, start_stream
from worldsvc.metadata import SessionMetadata, session_key
from worldsvc.protocol import messages
from worldsvc.protocol.description import Description, Field, Mode
from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief
from worldsvc.server.plans import inputs_for_outputs
from worldsvc.server.sockets.control import read_plan
from worldsvc.server.sockets.inputs import Inputs, validated
from worldsvc.server.sockets.replies import chunk_message, status
from worldsvc.server.sockets.rollout_requests import RolloutRequests, Send
from worldsvc.server.sockets.scope import Scope, TokenScope
from worldsvc.server.sockets.socket import Socket
from worldsvc.server.sockets.subscription import Subscription
from worldsvc.server.validation import refuse_unknown


class SessionRequests:
    """Sessions outlive the connection. Its streams, subscriptions, rollouts and temporary forks do not."""

    def __init__(self, engine: Engine, socket: Socket, owner: str, greeted_with: list[Description]) -> None:
        self._engine = engine
        self._greeted_with = greeted_with
        self._socket = socket
        self._owner = owner
        self._scope = Scope() if socket.grant is None else TokenScope(socket.grant, owner, engine.registry)
        self._used: WeakSet[Session] = WeakSet()  # Others may close them.
        self.rollouts = RolloutRequests(engine)
        self._streams: dict[str, Stream] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._skipped: set[str] = set()  # Sessions with a request that was skipped, because the client had gone.

    def is_streaming(self, session_id: str) -> bool:
        session = self._engine.registry.sessions.get(session_key(self._owner, session_id))
        return session is not None and session.stream is not None

    async def handle(self, request: messages.AnyRequest, arrived_at: float, send: Send) -> dict[str, Any] | None:
        """Returns the reply, unless there is none or it has gone through `send` in parts."""
        if isinstance(request, messages.Open):
            return self._status(self._use(await self._open(request)))
        if isinstance(request, messages.Ping):
            return {"type": "pong"}
        self._scope.check_use(request)
        # The client may send its requests again, and then they must take effect in their order.
        if request.session in self._skipped and not isinstance(request, messages.Close):
            raise ClientGoneError
        try:
            return await self._handle_for_session(request, arrived_at, send)
        except ClientGoneError:
            self._skipped.add(request.session)
            raise

    async def disconnect(self) -> None:
        for session_id in list(self._subscriptions):
            await self._stop(session_id, may_resume=self._socket.was_lost)
        for session in list(self._used):
            self._engine.leave(session, self)
            if session.metadata.transient and not session.users:
                await self._engine.close(session, "ended with its connection")

    async def _handle_for_session(
        self, request: messages.AnyRequest, arrived_at: float, send: Send
    ) -> dict[str, Any] | None:
        assert not isinstance(request, messages.Open | messages.Ping)
        engine = self._engine
        if isinstance(request, messages.Close) and await engine.dismiss(session_key(self._owner, request.session)):
            return {"type": "closed"}
        session = self._use(engine.registry.find(self._owner, request.session))
        match request:
            case messages.Step():
                return await self._step(session, request, arrived_at)
            case messages.Rollout():
                await self.rollouts.run(session, request, arrived_at, send)
                return None
            case messages.Cancel():
                self.rollouts.cancel(session, arrived_at)
            case messages.Encode():
                return await self._encode(session, request)
            case messages.Input():
                await self._push(session, request)
                return None
            case messages.Ack():
                if subscription := self._subscriptions.get(session.id):
                    subscription.acknowledge(request.chunks)
                return None
            case messages.SetPrompt():
                await actions.set_prompt(engine, session, request.prompt, request.token)
            case messages.Reset():
                await self._reset(session, request)
            case messages.Fork():
                return await self._fork(session, request)
            case messages.Mark():
                await actions.mark(engine, session, request.mark, keep=request.type == "mark", token=request.token)
            case messages.Rewind():
                await actions.rewind(engine, session, request.mark, request.token)
            case messages.Attach():
                pass
            case messages.Watch():
                self._subscribe(session, request)
            case messages.Stream():
                await self._stream(session, request)
            case messages.Stop():
                await self._stop(session.id)
            case messages.Close():
                await self._stop(session.id)
                await engine.close(session)
                return {"type": "closed"}
            case _:
                assert_never(request)
        return self._status(session)

    def _status(self, session: Session) -> dict[str, Any]:
        reply = status(session, self._engine.time_budget.is_promised(session))
        if session.model not in self._greeted_with:  # It has been loaded since the connection's hello.
            reply["description"] = session.model.model_dump()
        return reply

    async def _step(self, session: Session, request: messages.Step, arrived_at: float) -> dict[str, Any]:
        control = request.control
        given = request.inputs | inputs_for_outputs(request.outputs, session.mode)
        async with self._step_inputs(given, session.mode) as inputs:
            step = Step(inputs, inputs.get("prompt", request.prompt), request.step, request.token, repeatable=True)
            step.outputs = request.outputs
            if control is not None:
                step.plan = read_plan(control, session.mode)
                step.deadline = None if control.deadline is None else arrived_at + control.deadline
                step.robot_asked_at = arrived_at
            waited_ms = 1000 * (time.monotonic() - arrived_at)
            result = await actions.step(self._engine, session, step)
        chunk = await chunk_message(session, result, request.format)
        if control is not None:  # A controller's step may have waited for its earlier ones, and it must know.
            chunk["tick"] = control.tick
            for stage in ("queue_ms", "total_ms"):
                chunk["timing"][stage] = chunk["timing"].get(stage, 0) + waited_ms
        return chunk

    async def _fork(self, parent: Session, request: messages.Fork) -> dict[str, Any]:
        seeds: Sequence[int | None] = request.seeds or [None for _ in range(request.count or 1)]
        count = request.count or len(seeds)
        if len(seeds) != count:
            raise bad_input("seeds", f"expected one for each of the {count} forks; got {len(seeds)}")
        tokens = [
            f"{request.token}/{number}" if request.token is not None and number else request.token
            for number in range(count)
        ]
        by_id = dict(zip(map(self._scope.new_id, tokens), seeds, strict=True))
        async with self._scope.reserve(by_id):
            children = await actions.fork(self._engine, parent, by_id, request.temporary)
        statuses = [self._status(self._use(child)) for child in children]
        is_one = request.count is None and request.seeds is None
        return statuses[0] if is_one else {"type": "sessions", "sessions": statuses}

    async def _encode(self, session: Session, request: messages.Encode) -> dict[str, Any]:
        """The picture is scaled as a start image would be."""
        mode = session.mode
        if not {"frames", "latents"} <= mode.outputs.keys():
            raise ServiceError(Code.UNSUPPORTED, f"{session.model.name} gives no latents, so it encodes no pictures")
        scaling = mode.start["image"].scaling if "image" in mode.start else "lanczos"
        field = Field(kind="image", shape=mode.outputs["frames"].shape, required=True, any_size=True, scaling=scaling)
        async with validated({"image": request.image}, {"image": field}, self._socket, is_step=False) as inputs:
            return {"type": "latents", "latents": await actions.encode(self._engine, session, inputs["image"])}

    def _step_inputs(self, given: Mapping[str, Any], mode: Mode) -> AbstractAsyncContextManager[Inputs]:
        refuse_unknown(given, [*mode.inputs, *mode.ignored])
        return validated(given, mode.inputs, self._socket, is_step=True)

    def _start_inputs(self, given: Mapping[str, Any], mode: Mode) -> AbstractAsyncContextManager[Inputs]:
        refuse_unknown(given, list(mode.start))
        return validated(given, mode.start, self._socket, is_step=False)

    async def _push(self, session: Session, request: messages.Input) -> None:
        async with self._step_inputs(request.inputs, session.mode) as inputs:
            stream = session.stream
            if not isinstance(stream, Stream):
                raise ServiceError(Code.NOT_STREAMING, "the session is not streaming; send `stream` first")
            stream.push(request.input, inputs)
            if inputs.has_large_frames:
                await stream.wait_until_used()

    async def _reset(self, session: Session, request: messages.Reset) -> None:
        # Without inputs, it goes back to those that the session was opened with.
        checked = self._start_inputs(request.inputs, session.mode) if request.inputs else nullcontext(Inputs())
        async with checked as start:
            await actions.reset(self._engine, session, start, request.seed, request.prompt, request.token)

    def _use(self, session: Session) -> Session:
        self._used.add(session)
        session.users.add(self)
        return session

    async def _opened_before(self, session_id: str) -> Session | None:
        """The session that an earlier sending of this request has opened."""
        session = self._engine.registry.lookup(self._owner, session_id)
        if session is None:
            return None
        async with session.turn:
            session.check_alive()
        return session

    async def _open(self, request: messages.Open) -> Session:
        name = self._scope.model_to_open(request.model)
        session_id = self._scope.new_id(request.token)
        async with self._scope.reserve([session_id]):
            return await self._opened_before(session_id) or await self._open_new(request, name, session_id)

    async def _open_new(self, request: messages.Open, name: str | None, session_id: str) -> Session:
        model = await self._engine.model(name, lambda each: each.modes)
        mode = next(iter(model.modes), "") if request.mode is None else request.mode
        if mode not in model.modes:
            problem = f"{model.name} has no mode {brief(mode)}; its modes are {', '.join(model.modes) or 'none'}"
            raise ServiceError(Code.UNKNOWN_MODE, problem, "mode")
        async with self._start_inputs(request.inputs, model.modes[mode]) as inputs:
            metadata = SessionMetadata(
                id=session_id,
                owner=self._owner,
                model=model.name,
                mode=mode,
                created_at=time.time(),
                prompt=request.prompt if "prompt" in request.model_fields_set else model.modes[mode].default_prompt,
                seed=request.seed,
            )
            # The same request may have come on another connection while this one was validated.
            return await self._opened_before(session_id) or await self._engine.open(metadata, model, inputs)

    async def _stream(self, session: Session, request: messages.Stream) -> None:
        stream = await start_stream(self._engine, session, request.fps, request.token, request.require_realtime)
        self._streams[session.id] = stream
        self._subscribe(session, request)

    def _subscribe(self, session: Session, request: messages.Subscribe) -> None:
        if session.id in self._subscriptions:
            self._subscriptions[session.id].cancel()
        self._subscriptions[session.id] = Subscription(self._socket, session, request, self._engine.metrics)

    async def _stop(self, session_id: str, may_resume: bool = False) -> None:
        if subscription := self._subscriptions.pop(session_id, None):
            subscription.cancel()
        if stream := self._streams.pop(session_id, None):
            await stream.stop(keeps_time=may_resume)
