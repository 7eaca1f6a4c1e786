"""The ASGI application: every route, behind access control."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute

from worldsvc.engine.changes.models import ModelChanges
from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.stats import StatsCollector
from worldsvc.protocol.errors import ServiceError
from worldsvc.server import admin, page
from worldsvc.server.access import access_middleware
from worldsvc.server.http_errors import error_response
from worldsvc.server.openapi import openapi_document
from worldsvc.server.request_ids import RequestIds
from worldsvc.server.rest import audio, images, keys, loras, models, tokens, transfers, videos
from worldsvc.server.sockets.robot import OmniConnection
from worldsvc.server.sockets.root_route import RootConnection
from worldsvc.server.sockets.session_socket import serve_session_socket
from worldsvc.server.tokens import TokenSigner


def create_app(engine: Engine, jobs: JobQueue, stats: StatsCollector) -> Starlette:
    modules = (videos, images, audio, models, loras, keys, tokens, transfers, admin)
    api = [route for module in modules for route in module.ROUTES]
    signer = TokenSigner(engine.folder / "token-secret")

    async def openapi(request: Request) -> Response:
        return JSONResponse(openapi_document(api))

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(request, error)

    app = Starlette(
        routes=[
            WebSocketRoute("/", RootConnection.serve),
            WebSocketRoute("/v1/realtime/robot/openpi", OmniConnection.serve),
            WebSocketRoute("/v1/session", serve_session_socket),
            Route("/openapi.json", openapi),
            *api,
            *page.ROUTES,
        ],
        middleware=[Middleware(RequestIds), *access_middleware(engine.settings, engine.keys, signer)],
        exception_handlers={ServiceError: refuse, HTTPException: refuse},
    )
    app.state.engine = engine
    app.state.jobs = jobs
    app.state.changes = ModelChanges(engine, jobs)
    app.state.stats = stats
    app.state.tokens = signer
    return app
