"""The robot sockets: OpenPI, RoboArena and DreamZero clients on `/`, and vLLM-Omni's on its own route."""

import time
from abc import ABC, abstractmethod
from typing import Any

from starlette.websockets import WebSocket

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result
from worldsvc.protocol.codec import pack
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import ServiceError, as_service_error, bad_input, brief
from worldsvc.server.sockets.inputs import validated
from worldsvc.server.sockets.robot_keys import RobotKeys
from worldsvc.server.sockets.robot_sessions import MODE, RobotSessions, read_id
from worldsvc.server.sockets.socket import Socket

_RESET_DONE = "reset successful"


class RobotConnection(ABC):
    """The server speaks first, with the model's metadata. After that each request gets exactly one reply."""

    _ignores_text = False
    _mode = MODE

    def __init__(self, engine: Engine, socket: Socket, model: Description) -> None:
        self._engine = engine
        self._socket = socket
        self._model = model
        self._sessions = RobotSessions(engine, model, socket.owner, lambda: socket.connected, self._mode)
        self._keys = RobotKeys(model.modes[MODE].inputs)
        self._previous_cycle_ms: float | None = None

    @classmethod
    async def serve(cls, websocket: WebSocket) -> None:
        engine: Engine = websocket.app.state.engine
        async with Socket.accept(websocket) as socket:
            wanted = websocket.query_params.get("model")
            models = [model for model in await engine.described_models() if model.robot_metadata is not None]
            if model := next((model for model in models if wanted in (None, model.name)), None):
                await cls._dialect_for(model)(engine, socket, model)._converse()
            else:
                names = ", ".join(model.name for model in models) or "none"
                await socket.send(f"no such robot model here; there are: {names}")
                await socket.close(1011)

    @classmethod
    def _dialect_for(cls, model: Description) -> type["RobotConnection"]:
        return cls

    async def _converse(self) -> None:
        await self._socket.send(self._socket.pack(self._model.robot_metadata))
        cycle_start = time.perf_counter()
        try:
            async for message in self._socket:
                await self._engine.models()  # They may still be loading.
                try:
                    if not (self._ignores_text and isinstance(message, str)):
                        await self._on_request(self._socket.unpack(message))
                except Exception as error:
                    refusal = as_service_error(error)
                    self._engine.metrics.refusals.labels(refusal.code).inc()
                    if not await self._report(refusal):
                        return
                now = time.perf_counter()
                self._previous_cycle_ms = 1000 * (now - cycle_start)
                cycle_start = now
        finally:
            await self._sessions.disconnect()

    async def _on_request(self, request: dict[str, Any]) -> None:
        endpoint = request.get("endpoint", "infer")
        if not isinstance(endpoint, str) or endpoint not in ("infer", "reset"):
            raise bad_input("endpoint", f"expected 'infer' or 'reset'; got {brief(endpoint)}")
        if endpoint == "reset":
            await self._sessions.reset(_reset_targets(request))
            await self._socket.send(self._reset_reply())
            return
        started = time.perf_counter()
        session_id = None if request.get("session_id") is None else read_id(request["session_id"])
        _check_sampling_params(request.get("sampling_params"), self._model)
        request = self._keys.translate(request)
        async with validated(request, self._model.modes[MODE].inputs, self._socket, is_step=True) as inputs:
            result = await self._sessions.step(session_id, inputs)
        infer_ms = 1000 * (time.perf_counter() - started)
        await self._socket.send(self._socket.pack(self._reply(request, result, infer_ms)))

    @abstractmethod
    def _reply(self, request: dict[str, Any], result: Result, infer_ms: float) -> object: ...

    @abstractmethod
    def _reset_reply(self) -> bytes | str: ...

    @abstractmethod
    async def _report(self, error: ServiceError) -> bool:
        """Tell the client, and say whether the connection goes on."""


class OpenPiConnection(RobotConnection):
    """OpenPI's exchange, and that of RoboArena and DreamZero, whose requests carry an `endpoint`."""

    def _reply(self, request: dict[str, Any], result: Result, infer_ms: float) -> object:
        is_authors_client = "endpoint" in request and not self._keys.counts_from_one
        if is_authors_client and self._engine.settings.robot_reply == "array" and len(result.outputs) == 1:
            return result.outputs["actions"]
        return {**result.outputs, "server_timing": self._server_timing(infer_ms), "policy_timing": result.timing}

    def _server_timing(self, infer_ms: float) -> dict[str, float]:
        previous = {} if self._previous_cycle_ms is None else {"prev_total_ms": self._previous_cycle_ms}
        return {"infer_ms": infer_ms} | previous

    def _reset_reply(self) -> str:
        return _RESET_DONE

    async def _report(self, error: ServiceError) -> bool:
        """Some clients skip text frames while they wait for actions, so only a close stops them."""
        await self._socket.send(error.message)
        await self._socket.close(1011)
        return False


class OmniConnection(RobotConnection):
    """vLLM-Omni's dialect: everything is binary, and an error leaves the socket open."""

    _ignores_text = True

    def _reply(self, request: dict[str, Any], result: Result, infer_ms: float) -> object:
        return result.outputs["actions"] if len(result.outputs) == 1 else result.outputs

    def _reset_reply(self) -> bytes:
        return pack({"status": _RESET_DONE})

    async def _report(self, error: ServiceError) -> bool:
        await self._socket.send(pack({"type": "error", "message": error.message}))
        return True


def _reset_targets(request: dict[str, Any]) -> list[str] | None:
    several = request.get("session_ids")
    one = request.get("session_id")
    if several is None and one is None:
        return None
    if not isinstance(several, list | None):
        raise bad_input("session_ids", f"expected a list of session ids, or nil; got {brief(several)}")
    return [read_id(each, "session_ids") for each in several or ()] + ([] if one is None else [read_id(one)])


def _check_sampling_params(given: object, model: Description) -> None:
    """Ignoring other values than the model's own would answer with other numbers than were asked for."""
    fixed = model.video.fixed if model.video else {}
    if not isinstance(given, dict | None):
        raise bad_input("sampling_params", f"expected a map; got {brief(given)}")
    for name, value in (given or {}).items():
        if value is not None and not (isinstance(value, int | float) and value == fixed.get(name)):
            only = f"can only be {fixed[name]}" if name in fixed else "cannot be set"
            raise bad_input("sampling_params", f"{brief(name)} {only} for {model.name}")
