"""Health, memory and the administration of sessions."""

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.engine.stats import collect_stats


async def healthz(request: Request) -> Response:
    return PlainTextResponse("OK\n")


async def readyz(request: Request) -> Response:
    if request.app.state.engine.supervisor.ready:
        return PlainTextResponse("OK\n")
    return PlainTextResponse("the models are loading\n", 503)


async def stats(request: Request) -> Response:
    return JSONResponse(await collect_stats(request.app.state.engine))


async def list_sessions(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": (await collect_stats(request.app.state.engine))["sessions"]})


async def delete_session(request: Request) -> Response:
    engine: Engine = request.app.state.engine
    session = engine.find(request.path_params["id"])
    await engine.close(session, "was closed by an administrator")
    return JSONResponse({"id": session.id, "object": "session.deleted", "deleted": True})


ROUTES = [
    Route("/healthz", healthz),
    Route("/readyz", readyz),
    Route("/stats", stats),
    Route("/v1/sessions", list_sessions),
    Route("/v1/sessions/{id:path}", delete_session, methods=["DELETE"]),
]
