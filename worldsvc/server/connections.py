"""Limits on connections that have not yet said what they want."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HANDSHAKE_S = 10

_BODY = b'{"error": {"message": "too many connections", "type": "server_error", "code": "too_many_connections"}}'
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"


def limited_http(most_connections: int) -> type[H11Protocol]:
    class LimitedHttp(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._is_extra = len(self.connections) > most_connections
            self._deadline: asyncio.TimerHandle | None = None
            self._await_headers()

        def data_received(self, data: bytes) -> None:
            if self._is_extra:
                self.transport.write(_REFUSAL % (len(_BODY), _BODY))
                self.transport.close()
                return
            super().data_received(data)

        def on_response_complete(self) -> None:
            self._await_headers()
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
            super().connection_lost(error)

        def _await_headers(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
            self._deadline = self.loop.call_later(
                1 if self._is_extra else HANDSHAKE_S, self._close_if_still, self.cycle
            )

        def _close_if_still(self, cycle: object) -> None:
            if self.cycle is cycle and self.transport.get_protocol() is self:
                self.transport.close()

    return LimitedHttp
