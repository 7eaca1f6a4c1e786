"""The OpenAI Models API, SGLang's route for the same, and loading and unloading."""

from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.changes.models import ModelChanges
from worldsvc.engine.engine import Engine
from worldsvc.protocol.addresses import is_loopback
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.parsing import parse_input
from worldsvc.server.access import require_admin, visible_models
from worldsvc.server.rest.uploads import read_fields


class LoadParameters(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    model: str = Field(min_length=1, max_length=1024, description="A folder on the server's machine, or a hub id.")
    options: dict[str, str] = Field({}, description="As `--option` gives them. The server's own do not apply.")


async def list_models(request: Request) -> Response:
    """The models, with their modes and their defaults for one-shot requests."""
    engine: Engine = request.app.state.engine
    models = visible_models(request, await engine.models())
    return JSONResponse({"object": "list", "data": [_describe_model(engine, each) for each in models]})


async def retrieve_model(request: Request) -> Response:
    """One model."""
    engine: Engine = request.app.state.engine
    return JSONResponse(_describe_model(engine, await engine.model(request.path_params["id"])))


async def load_model(request: Request) -> Response:
    """Add a model while the server runs. It answers when the model is ready, which may take minutes."""
    changes = _changes(request)
    asked = parse_input(LoadParameters, await read_fields(request))
    return JSONResponse(_describe_model(request.app.state.engine, await changes.load(asked.model, asked.options)))


async def unload_model(request: Request) -> Response:
    """Remove a model. Its sessions wait on disk for its return."""
    name = request.path_params["id"]
    waiting = await _changes(request).unload(name)
    return JSONResponse({"id": name, "object": "model", "deleted": True, "waiting_sessions": waiting})


async def describe_as_sglang(request: Request) -> Response:
    """The first model for one-shot requests, or that of `?model=`, as SGLang describes its only one."""
    engine: Engine = request.app.state.engine
    model = await engine.model(request.query_params.get("model"), _task_type)
    ranks = [rank for replica in engine.pool.available(model.name) if replica.worker for rank in replica.worker.ranks]
    gpus = sum(rank.info.device.startswith("cuda") for rank in ranks)
    return JSONResponse({"model_path": model.name, "task_type": _task_type(model), "num_gpus": gpus})


def _changes(request: Request) -> ModelChanges:
    require_admin(request)
    if request.state.key is None and not is_loopback(request.app.state.engine.settings.host):
        raise ServiceError(Code.FORBIDDEN, "beyond loopback, models can be changed only with an --admin-key")
    changes: ModelChanges = request.app.state.changes
    return changes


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
    Route("/v1/models", load_model, methods=["POST"]),
    Route("/v1/models/{id:path}", unload_model, methods=["DELETE"]),
    Route("/models", describe_as_sglang),
]
