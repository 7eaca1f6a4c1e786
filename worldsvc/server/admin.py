"""Health, memory and the administration of sessions."""

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.engine.stats import collect_stats


async def healthz(request: Request) -> Response:
    """The process answers."""
    return PlainTextResponse("OK\n")


async def readyz(request: Request) -> Response:
    """The models are loaded and the worker is alive; else 503."""
    if request.app.state.engine.supervisor.ready:
        return PlainTextResponse("OK\n")
    return PlainTextResponse("the models are loading\n", 503)


async def stats(request: Request) -> Response:
    """Who holds the memory."""
    return JSONResponse(await collect_stats(request.app.state.engine, request.app.state.jobs))


async def list_sessions(request: Request) -> Response:
    """The sessions, as in /stats."""
    report = await collect_stats(request.app.state.engine, request.app.state.jobs)
    return JSONResponse({"object": "list", "data": report["sessions"]})


async def delete_session(request: Request) -> Response:
    """Close a session."""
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
