"""`/v1/session`: reading requests, and answering each in its session's order."""

import asyncio
import logging
from collections.abc import Hashable
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

from starlette.websockets import WebSocket

from worldsvc.engine.engine import Engine
from worldsvc.protocol import messages
from worldsvc.protocol.codec import MAX_MESSAGE_BYTES, MessageError, pack, unpack_map
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.server.session_requests import SessionRequests
from worldsvc.server.sockets import Socket

log = logging.getLogger(__name__)

MAX_REQUESTS_IN_FLIGHT = 32  # Beyond these, the socket is not read.

_SERVER = f"worldsvc/{version('worldsvc')}"


async def serve_session_socket(websocket: WebSocket) -> None:
    engine: Engine = websocket.app.state.engine
    async with Socket.accept(websocket) as socket:
        if (wanted := websocket.query_params.get("protocol", "1")) != str(messages.VERSION):
            problem = f"this server speaks protocol {messages.VERSION}, not {brief(wanted)}"
            await socket.send(pack({"type": "error", **ServiceError(Code.UNSUPPORTED_VERSION, problem).as_map()}))
            await socket.close(1002)
            return
        models = [model.model_dump() for model in await engine.models()]
        limits = {"message_bytes": MAX_MESSAGE_BYTES, "requests_in_flight": MAX_REQUESTS_IN_FLIGHT}
        hello = {"type": "hello", "protocol": messages.VERSION, "server": _SERVER, "models": models, "limits": limits}
        await socket.send(pack(hello))
        await _Connection(engine, socket).run()


class _Connection:
    """Requests for different sessions run side by side."""

    def __init__(self, engine: Engine, socket: Socket) -> None:
        self._socket, self._requests = socket, SessionRequests(engine, socket)
        self._room = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)
        self._order: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        try:
            # A request that has begun is finished even if its client goes, so that it can be asked for again.
            async with asyncio.TaskGroup() as answers:
                async for data in self._socket:
                    await self._room.acquire()
                    answers.create_task(self._answer(data)).add_done_callback(lambda _: self._room.release())
        finally:
            await self._requests.disconnect()

    async def _answer(self, data: bytes | str) -> None:
        message: dict[str, Any] = {}
        try:
            if isinstance(data, str):
                raise ServiceError(Code.BAD_MESSAGE, "expected a binary frame with a msgpack map; got a text frame")
            message = unpack_map(data)
            request = messages.read_request(message)
            async with self._order.setdefault(message.get("session") or object(), asyncio.Lock()):
                if (reply := await self._requests.handle(request)) is not None:
                    await self._send(reply, message)
        except ServiceError as error:
            await self._send(
                {"type": "error", **error.as_map()}, error.raw if isinstance(error, MessageError) else message
            )
        except Exception:  # A bug in one request must not take the connection's other sessions with it.
            log.exception("session %s: a request failed", brief(message.get("session")))
            await self._send({"type": "error", **ServiceError(Code.INTERNAL, "the request failed").as_map()}, message)

    async def _send(self, reply: dict[str, Any], request: dict[str, Any]) -> None:
        kinds = {"request": int, "session": str}
        echoed = {key: request[key] for key, kind in kinds.items() if isinstance(request.get(key), kind)}
        await self._socket.send(pack(echoed | reply))
