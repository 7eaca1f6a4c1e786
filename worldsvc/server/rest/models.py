"""The OpenAI Models API."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.protocol.description import Description
from worldsvc.server.access import visible_models


async def list_models(request: Request) -> Response:
    """The models, with their modes and their defaults for one-shot requests."""
    engine: Engine = request.app.state.engine
    models = visible_models(request, await engine.models())
    return JSONResponse({"object": "list", "data": [_describe_model(engine, each) for each in models]})


async def retrieve_model(request: Request) -> Response:
    """One model."""
    engine: Engine = request.app.state.engine
    return JSONResponse(_describe_model(engine, await engine.model(request.path_params["id"])))


def _describe_model(engine: Engine, model: Description) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(engine.started_at),
        "owned_by": "worldsvc",
        **model.model_dump(),
    }


ROUTES = [Route("/v1/models", list_models), Route("/v1/models/{id:path}", retrieve_model)]
