"""The OpenAI Models API, and SGLang's route for the same."""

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


async def describe_as_sglang(request: Request) -> Response:
    """The first model for one-shot requests, or that of `?model=`, as SGLang describes its only one."""
    engine: Engine = request.app.state.engine
    model = await engine.model(request.query_params.get("model"), _task_type)
    ranks = [rank for replica in engine.pool.replicas if replica.worker for rank in replica.worker.ranks]
    gpus = sum(rank.info.device.startswith("cuda") for rank in ranks)
    return JSONResponse({"model_path": model.name, "task_type": _task_type(model), "num_gpus": gpus})


def _task_type(model: Description) -> str | None:
    if model.video is not None:
        return {"unsupported": "T2V", "optional": "TI2V", "required": "I2V"}[model.video.image]
    if model.image is None:
        return "T2A" if model.audio else None
    if not model.image.generates:
        return "I2I"
    return "TI2I" if model.image.max_images else "T2I"


def _describe_model(engine: Engine, model: Description) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(engine.started_at),
        "owned_by": "worldsvc",
        **model.model_dump(),
    }


ROUTES = [
    Route("/v1/models", list_models),
    Route("/v1/models/{id:path}", retrieve_model),
    Route("/models", describe_as_sglang),
]
