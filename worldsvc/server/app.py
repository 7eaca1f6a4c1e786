"""The routes."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import WebSocketRoute

from worldsvc.engine.engine import Engine
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.server import admin, page
from worldsvc.server.robot import OmniConnection, OpenPiConnection
from worldsvc.server.session_socket import serve_session_socket

_STATUS: dict[str, int] = {
    Code.BAD_MESSAGE: 400,
    Code.BAD_INPUT: 400,
    Code.UNKNOWN_MODEL: 404,
    Code.UNKNOWN_SESSION: 404,
    Code.UNAVAILABLE: 503,
}


def create_app(engine: Engine) -> Starlette:
    app = Starlette(
        routes=[
            WebSocketRoute("/", OpenPiConnection.serve),
            WebSocketRoute("/v1/realtime/robot/openpi", OmniConnection.serve),
            WebSocketRoute("/v1/session", serve_session_socket),
            *admin.ROUTES,
            *page.ROUTES,
        ],
        exception_handlers={ServiceError: _error_response},
    )
    app.state.engine = engine
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """OpenAI's form of an error."""
    assert isinstance(error, ServiceError)
    status = _STATUS.get(error.code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    return JSONResponse({"error": body}, status)
