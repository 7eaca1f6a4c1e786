"""Health, memory and the administration of sessions."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.engine.stats import StatsCollector
from worldsvc.engine.workers.replica import Replica
from worldsvc.metadata import session_key
from worldsvc.protocol.errors import bad_input
from worldsvc.server.access import require_admin, require_reader


async def healthz(request: Request) -> Response:
    """The process answers."""
    return PlainTextResponse("OK\n")


async def readyz(request: Request) -> Response:
    """The models are warm and a worker answers; else 503."""
    if request.app.state.engine.pool.ready:
        return PlainTextResponse("OK\n")
    return PlainTextResponse("the worker is loading, or does not answer\n", 503)


async def stats(request: Request) -> Response:
    """Who holds the memory."""
    return JSONResponse(await _stats(request))


async def metrics(request: Request) -> Response:
    """Metrics for Prometheus."""
    return Response(request.app.state.engine.metrics.render(await _stats(request)), media_type=CONTENT_TYPE_LATEST)


async def list_sessions(request: Request) -> Response:
    """The key's own sessions, as in /stats. The admin gets everyone's."""
    caller = request.state
    if not caller.owner:  # Without API keys, anyone who knows an id can use the session.
        require_admin(request)
    sessions = (await request.app.state.stats.collect())["sessions"]
    own = [session for session in sessions if caller.is_admin or session["owner"] == caller.owner]
    return JSONResponse({"object": "list", "data": own})


async def delete_session(request: Request) -> Response:
    """Close a session. If several keys have one with this id, add `?owner=` as /stats gives it."""
    require_admin(request)
    engine: Engine = request.app.state.engine
    await engine.models()
    session_id = request.path_params["id"]
    owner = owner_meant(request, session_id)
    if not await engine.dismiss(session_key(owner, session_id)):
        await engine.close(engine.registry.find(owner, session_id), "was closed by an administrator")
    return JSONResponse({"id": session_id, "object": "session.deleted", "deleted": True})


def owner_meant(request: Request, session_id: str) -> str:
    """Whose session an admin means: that of `?owner=`, or else of the only key that has one with this id."""
    owners: set[str] = request.app.state.engine.registry.owners_of(session_id)
    if len(owners) > 1 and "owner" not in request.query_params:
        raise bad_input("owner", "several keys have a session with this id; say whose")
    return request.query_params.get("owner", next(iter(owners), ""))


async def drain_worker(request: Request) -> Response:
    """Move a worker's sessions to the others, and give it no more work. It answers when they have moved."""
    replica = _replica(request)
    moved = await request.app.state.engine.placement.drain(replica)
    return JSONResponse({"id": replica.number, "draining": replica.draining, "moved": moved})


async def resume_worker(request: Request) -> Response:
    """Let a drained worker take new work again."""
    replica = _replica(request)
    request.app.state.engine.placement.resume(replica)
    return JSONResponse({"id": replica.number, "draining": False})


def _replica(request: Request) -> Replica:
    require_admin(request)
    replicas: list[Replica] = request.app.state.engine.pool.replicas
    number = int(request.path_params["id"])
    for replica in replicas:
        if replica.number == number and replica.starts:
            return replica
    raise bad_input("worker", f"there is no worker {number}")


async def _stats(request: Request) -> dict[str, Any]:
    require_reader(request)
    collector: StatsCollector = request.app.state.stats
    return await collector.collect()


ROUTES = [
    Route("/healthz", healthz),
    Route("/readyz", readyz),
    Route("/stats", stats),
    Route("/metrics", metrics),
    Route("/v1/workers/{id:int}/drain", drain_worker, methods=["POST"]),
    Route("/v1/workers/{id:int}/resume", resume_worker, methods=["POST"]),
    Route("/v1/sessions", list_sessions),
    Route("/v1/sessions/{id:path}", delete_session, methods=["DELETE"]),
]
