"""Learning how far a client has read. It answers a ping only when it has read all that was sent before."""

import itertools
import socket
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request
from websockets.protocol import State

EXTENSION = "worldsvc.pings"

_MOST_UNSENT_BYTES = 128 << 10
_MOST_UNANSWERED = 1024  # A client need not answer at all.


class PingingWebSocket(WebSocketsSansIOProtocol):
    """ASGI has no pings. The application finds this object among its scope's extensions."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._numbers = itertools.count()
        self._on_pong: dict[bytes, Callable[[], None]] = {}

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):  # Else the handshake was refused.
            self.scope["extensions"][EXTENSION] = {"protocol": self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_pong.clear()
        if hasattr(self, "scope"):  # The cycle would keep the socket's buffers until the collector runs.
            del self.scope["extensions"][EXTENSION]

    def ping(self, on_pong: Callable[[], None]) -> None:
        if self.conn.state is not State.OPEN or self.transport.is_closing() or len(self._on_pong) >= _MOST_UNANSWERED:
            return
        payload = next(self._numbers).to_bytes(8)  # Uvicorn's own pings have four bytes.
        self._on_pong[payload] = on_pong
        self.conn.send_ping(payload)
        self.transport.write(b"".join(self.conn.data_to_send()))

    def handle_pong(self, event: Frame) -> None:
        """A client may answer only the newest of several pings."""
        payload = bytes(event.data)
        while payload in self._on_pong:
            self._on_pong.pop(next(iter(self._on_pong)))()
        super().handle_pong(event)

    def limit_unsent_bytes(self) -> None:
        """Else the kernel takes megabytes for a slow link. This also helps with a client that answers no pings."""
        if not self.transport.is_closing():
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
