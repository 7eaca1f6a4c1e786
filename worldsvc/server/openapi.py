"""The OpenAPI document, made from the routes and from the classes that validate their requests."""

from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from starlette.routing import Route

from worldsvc.protocol.audio import AudioParameters
from worldsvc.protocol.images import ImageParameters
from worldsvc.protocol.loras import LoraChoice
from worldsvc.protocol.videos import VideoParameters
from worldsvc.server.rest import audio, images, keys, loras, models, tokens, videos

_QUERIES: dict[Callable[..., Any], type[BaseModel]] = {
    videos.list_videos: videos.ListQuery,
    videos.delete_video: videos.DeleteQuery,
    videos.download_video: videos.ContentQuery,
    images.download_image: images.ContentQuery,
}
# Each body's class, and the name of its image parameter if it has one.
_BODIES: dict[Callable[..., Any], tuple[type[BaseModel], str | None]] = {
    videos.create_video: (VideoParameters, "input_reference"),
    videos.create_video_and_wait: (VideoParameters, "input_reference"),
    images.generate_images: (ImageParameters, None),
    images.edit_images: (ImageParameters, "image"),
    audio.generate_audio: (AudioParameters, None),
    tokens.create_token: (tokens.TokenParameters, None),
    keys.create_key: (keys.NewKey, None),
    keys.rotate_key: (keys.Rotation, None),
    models.load_model: (models.LoadParameters, None),
    loras.set_lora: (loras.SetLora, None),
    loras.merge_lora_weights: (loras.Merge, None),
    loras.unmerge_lora_weights: (loras.Unmerge, None),
}
_REFERENCE = "#/components/schemas/{model}"
_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_FILE = {"type": "string", "format": "binary"}
_JOB = {
    "type": "object",
    "required": ["id", "object", "model", "status", "progress", "created_at", "seconds", "size"],
    "properties": {
        **dict.fromkeys(["id", "object", "model", "prompt", "seconds", "size"], _TEXT),
        **dict.fromkeys(["progress", "created_at", "num_frames", "seed"], _INTEGER),
        **{name: {"type": ["integer", "null"]} for name in ("completed_at", "expires_at")},
        **{name: {"type": ["object", "null"]} for name in ("error", "performance")},
        "status": {"enum": ["queued", "in_progress", "completed", "failed"]},
        "adjustments": {"type": "array", "items": _TEXT},
    },
}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "code": _TEXT, "param": {"type": ["string", "null"]}}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _ERROR_FIELDS}}}
_RESULTS: dict[Callable[..., Any], dict[str, Any]] = {
    videos.create_video: {"application/json": {"schema": _JOB}},
    videos.retrieve_video: {"application/json": {"schema": _JOB}},
    videos.create_video_and_wait: {"video/mp4": {}, "application/octet-stream": {}},
    videos.download_video: {"video/mp4": {}, "image/jpeg": {}, "application/octet-stream": {}},
}


def openapi_document(routes: Iterable[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        for method in (route.methods or set()) - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route)
    info = {"title": "worldsvc", "version": version("worldsvc")}
    schemas = {"LoraChoice": LoraChoice.model_json_schema()}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


def _operation(route: Route) -> dict[str, Any]:
    endpoint = route.endpoint
    query = _QUERIES[endpoint].model_json_schema()["properties"] if endpoint in _QUERIES else {}
    operation: dict[str, Any] = {
        "operationId": route.name,
        "summary": endpoint.__doc__,
        "parameters": [
            *({"name": name, "in": "path", "required": True, "schema": _TEXT} for name in route.param_convertors),
            *({"name": name, "in": "query", "schema": schema} for name, schema in query.items()),
        ],
        "responses": {
            "200": {"description": "Done.", "content": _RESULTS.get(endpoint, {"*/*": {}})},
            "default": {"description": "Refused.", "content": {"application/json": {"schema": _ERROR}}},
        },
    }
    if endpoint in _BODIES:
        parameters, image = _BODIES[endpoint]
        by_url = {"type": "object", "properties": {"image_url": _TEXT}}
        bodies = {"application/json": _body(parameters, image, by_url)}
        if image:
            bodies["multipart/form-data"] = _body(parameters, image, _FILE)
        operation["requestBody"] = {"required": True, "content": bodies}
    return operation


def _body(parameters: type[BaseModel], image_name: str | None, image: dict[str, Any]) -> dict[str, Any]:
    schema = parameters.model_json_schema(ref_template=_REFERENCE)
    schema.pop("$defs", None)
    if image_name:
        schema["properties"][image_name] = image
    return {"schema": schema}
