"""Reading a WebSocket so that it stays alive however long a request takes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.frames import CloseCode

from worldsvc.engine.workers.process import WorkerGoneError
from worldsvc.protocol.codec import pack_reply, pack_with_string_keys, unpack_map
from worldsvc.server.access import SUBPROTOCOL, until_revoked
from worldsvc.server.sockets.pings import EXTENSION, PingingWebSocket
from worldsvc.server.tokens import Grant

GOODBYE_S = 1
_READ_AHEAD = 2


class Socket:
    """Uvicorn stops reading, pings included, while a message waits for the application. So this reads ahead."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self.owner = str(websocket.state.owner)
        self.grant: Grant | None = websocket.state.grant  # If it came with a token.
        self.reads_only_string_keys = False  # As JavaScript's msgpack does.
        self.connected = True
        self.was_lost = False  # It ended without a goodbye, so its client is likely to come back.
        self._writes_text_keys = False  # In the maps of its arrays.
        self._received: asyncio.Queue[bytes | str | None] = asyncio.Queue(_READ_AHEAD)
        self._sending = asyncio.Lock()

    @classmethod
    @contextlib.asynccontextmanager
    async def accept(cls, websocket: WebSocket) -> AsyncIterator["Socket"]:
        await websocket.accept(SUBPROTOCOL if SUBPROTOCOL in websocket.scope["subprotocols"] else None)
        socket = cls(websocket)
        reader = asyncio.create_task(socket._read())
        guard = asyncio.create_task(socket._end_with_key())
        try:
            yield socket
        except WorkerGoneError:
            await socket.close(1012)  # The server is stopping.
        finally:
            reader.cancel()
            guard.cancel()

    async def __aiter__(self) -> AsyncIterator[bytes | str]:
        while (message := await self._received.get()) is not None:
            yield message

    def unpack(self, message: bytes | str) -> dict[Any, Any]:
        return unpack_map(message, self._note_text_keys)

    def pack(self, reply: object) -> bytes:
        """So that the client can read it with the codec that it writes in."""
        if self.reads_only_string_keys:
            return pack_with_string_keys(reply)
        return pack_reply(reply, self._writes_text_keys)

    async def send(self, message: bytes | str) -> None:
        """Sending to a client that has gone does nothing: the end of its messages is how that shows."""
        kind = "text" if isinstance(message, str) else "bytes"
        async with self._sending:  # Messages leave in the order of their calls.
            try:
                await self._websocket.send({"type": "websocket.send", kind: message})
            except (WebSocketDisconnect, RuntimeError):
                self.connected = False  # The reader may not know yet, if many messages are unread.

    @property
    def is_sending(self) -> bool:
        """Whether a message is waiting for room in the buffers."""
        return self._sending.locked()

    def ping(self, on_pong: Callable[[], None]) -> None:
        """`on_pong` is called when the client has read all that has been sent so far."""
        if protocol := self._protocol():
            protocol.ping(on_pong)

    def limit_unsent_bytes(self) -> None:
        if protocol := self._protocol():
            protocol.limit_unsent_bytes()

    async def close(self, code: int, reason: str = "") -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._websocket.close(code, reason)

    def abort(self) -> None:
        if protocol := self._protocol():
            protocol.transport.abort()

    async def _end_with_key(self) -> None:
        await until_revoked(self._websocket, self._websocket.app.state.engine.keys)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_S):
                await self.close(CloseCode.POLICY_VIOLATION, "the key no longer works")
                await asyncio.Event().wait()
        self.abort()  # The client has not closed its end, and its stream would run on.

    def _note_text_keys(self) -> None:
        self._writes_text_keys = True

    def _protocol(self) -> PingingWebSocket | None:
        """None once the connection is lost."""
        protocol: PingingWebSocket | None = self._websocket.scope["extensions"].get(EXTENSION, {}).get("protocol")
        return protocol

    async def _read(self) -> None:
        while (event := await self._websocket.receive())["type"] == "websocket.receive":
            await self._received.put(event["text"] if event.get("bytes") is None else event["bytes"])
        self.connected = False
        self.was_lost = event.get("code") not in (CloseCode.NORMAL_CLOSURE, CloseCode.GOING_AWAY)
        await self._received.put(None)
