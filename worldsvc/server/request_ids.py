"""Taking a request's id from its `X-Request-Id` header, and giving it back."""

import logging

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from worldsvc.engine.engine import Engine
from worldsvc.logs import request_id, working_on
from worldsvc.protocol.errors import ServiceError
from worldsvc.protocol.messages import MAX_REQUEST_ID_CHARACTERS

log = logging.getLogger(__name__)

_HEADER = "X-Request-Id"


class RequestIds:
    """Middleware. A WebSocket's id holds for each of its messages that has none of its own."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy may have set it, so a long one is cut and not refused.
        given = Headers(scope=scope).get(_HEADER, "")[:MAX_REQUEST_ID_CHARACTERS].strip()
        if not given or not given.isprintable():
            await self._app(scope, receive, send)
            return

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[_HEADER] = given
            await send(message)

        with working_on(given):
            await self._app(scope, receive, send_with_id)


def note_refusal(engine: Engine, error: ServiceError) -> dict[str, str]:
    """Count it. If its request has an id, log it under that, and return the field for the client's error."""
    engine.metrics.refusals.labels(error.code).inc()
    if (given := request_id.get()) is None:
        return {}
    log.info("a request was refused with %s: %r", error.code, error.message)
    return {"request_id": given}
