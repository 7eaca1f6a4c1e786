"""`/v1/session`: reading requests, and answering each in its session's order."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine, Hashable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

from starlette.websockets import WebSocket
from websockets.frames import CloseCode

from worldsvc.engine.engine import Engine
from worldsvc.logs import request_id
from worldsvc.protocol import messages
from worldsvc.protocol.codec import MAX_MESSAGE_BYTES, MessageError, pack
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, as_service_error, bad_input, brief
from worldsvc.server.access import visible_models
from worldsvc.server.request_ids import note_refusal
from worldsvc.server.sockets.scope import TokenScope
from worldsvc.server.sockets.session_requests import SessionRequests
from worldsvc.server.sockets.socket import GOODBYE_S, Socket
from worldsvc.server.tokens import token_expired

MAX_REQUESTS_IN_FLIGHT = 32  # Beyond these, the socket is not read.

_SERVER = f"worldsvc/{version('worldsvc')}"


async def serve_session_socket(websocket: WebSocket) -> None:
    engine: Engine = websocket.app.state.engine
    async with Socket.accept(websocket) as socket:
        try:
            _negotiate(websocket.query_params, socket)
        except ServiceError as error:
            await _end(socket, error, CloseCode.PROTOCOL_ERROR)
            return
        models = visible_models(websocket, await engine.models())
        await socket.send(socket.pack(_hello(engine, websocket, models)))
        expiry = asyncio.create_task(_end_with_token(socket))
        try:
            await _Connection(engine, socket, models).run()
        finally:
            expiry.cancel()


def _negotiate(query: Mapping[str, str], socket: Socket) -> None:
    wanted = query.get("protocol", "1")
    if wanted != str(messages.VERSION):
        problem = f"this server speaks protocol {messages.VERSION}, not {brief(wanted)}"
        raise ServiceError(Code.UNSUPPORTED_VERSION, problem)
    keys = query.get("keys", "binary")
    if keys not in ("binary", "string"):
        raise bad_input("keys", f"expected binary or string; got {brief(keys)}")
    socket.reads_only_string_keys = keys == "string"


def _hello(engine: Engine, websocket: WebSocket, models: list[Description]) -> dict[str, Any]:
    caller = websocket.state
    return {
        "type": "hello",
        "protocol": messages.VERSION,
        "server": _SERVER,
        "models": [model.model_dump() for model in models],
        "limits": {"message_bytes": MAX_MESSAGE_BYTES, "requests_in_flight": MAX_REQUESTS_IN_FLIGHT},
        "owner": caller.owner if caller.grant is None else None,
        "admin": caller.is_admin,
        "sessions": []
        if caller.grant is None
        else TokenScope(caller.grant, caller.owner, engine.registry).usable_ids(),
    }


async def _end_with_token(socket: Socket) -> None:
    if socket.grant is not None:
        await asyncio.sleep(socket.grant.seconds_left)
        try:
            async with asyncio.timeout(GOODBYE_S):
                await _end(socket, token_expired(), CloseCode.POLICY_VIOLATION)
        except TimeoutError:  # The client is not reading, and its stream would run on.
            socket.abort()


async def _end(socket: Socket, error: ServiceError, code: CloseCode) -> None:
    await socket.send(pack({"type": "error", **error.as_map()}))
    await socket.close(code)


class _Connection:
    """Requests for different sessions run side by side."""

    def __init__(self, engine: Engine, socket: Socket, greeted_with: list[Description]) -> None:
        self._engine = engine
        self._socket = socket
        self._requests = SessionRequests(engine, socket, socket.owner, greeted_with)
        self._room = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)
        self._order: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._restarts = 0  # Resets, rewinds and starts of streams in progress.

    async def run(self) -> None:
        try:
            # A request that has begun is finished even if its client goes, so that it can be asked for again.
            async with asyncio.TaskGroup() as answers:
                async for data in self._socket:
                    await self._room.acquire()
                    answering = asyncio.gather(*map(answers.create_task, self._answers_to(data)))
                    answering.add_done_callback(lambda _: self._room.release())
                self._requests.rollouts.disconnect()
        finally:
            await self._requests.disconnect()

    def _answers_to(self, data: bytes | str) -> list[Coroutine[Any, Any, None]]:
        """One for each request in the message."""
        arrived_at = time.monotonic()
        message: dict[str, Any] = {}
        try:
            message = self._socket.unpack(data)
            return [self._answer(each, arrived_at) for each in messages.read_batch(message)]
        except Exception as error:
            return [self._refuse(error, error.raw if isinstance(error, MessageError) else message)]

    async def _answer(self, message: dict[str, Any], arrived_at: float) -> None:
        send = partial(self._send, request=message)
        given = message.get("request_id")
        if isinstance(given, str) and 0 < len(given) <= messages.MAX_REQUEST_ID_CHARACTERS:
            request_id.set(given)  # Each request has a task, and so a context, of its own.
        try:
            request = messages.read_request(message)
            async with self._in_order(request):
                if (reply := await self._requests.handle(request, arrived_at, send)) is not None:
                    await send(reply)
        except Exception as error:
            await self._refuse(error, message)

    async def _refuse(self, error: Exception, message: dict[str, Any]) -> None:
        refusal = as_service_error(error)
        await self._send({"type": "error", **refusal.as_map(), **note_refusal(self._engine, refusal)}, message)

    @contextlib.asynccontextmanager
    async def _in_order(self, request: messages.AnyRequest) -> AsyncIterator[None]:
        """A stream's inputs overtake requests that wait for a long step. Piling up, they would block the socket.

        They do not overtake a reset, a rewind or a stream that replaces an earlier one, which would discard them.
        """
        if isinstance(request, messages.Open | messages.Ping | messages.Ack | messages.Cancel):
            yield
            return
        is_restart = isinstance(request, messages.Reset | messages.Rewind | messages.Stream)
        overtakes = (
            isinstance(request, messages.Input) and self._requests.is_streaming(request.session) and not self._restarts
        )
        self._restarts += is_restart
        try:
            async with self._order.setdefault((request.session, overtakes), asyncio.Lock()):
                yield
        finally:
            self._restarts -= is_restart

    async def _send(self, reply: dict[str, Any], request: dict[str, Any]) -> None:
        kinds = {"request": int, "session": str}
        echoed = {key: request[key] for key, kind in kinds.items() if isinstance(request.get(key), kind)}
        if len(echoed.get("session", "")) > messages.MAX_ID_CHARACTERS:
            del echoed["session"]
        await self._socket.send(self._socket.pack(echoed | reply))
