"""The OpenAI Images API."""

import base64
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.intake import prepare_images
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.protocol.images import ImageParameters
from worldsvc.protocol.parsing import parse_input
from worldsvc.server.rest.input_images import pop_edit_images
from worldsvc.server.rest.submitting import MEDIA_TYPES, prepare, submit, wait_for
from worldsvc.server.rest.uploads import in_background, read_fields


class ContentQuery(BaseModel):
    index: int = Field(0, ge=0, description="Which of several outputs.")


async def generate_images(request: Request) -> Response:
    """Images from a prompt. Hanging up cancels the job."""
    return await _answer(request, await read_fields(request), [])


async def edit_images(request: Request) -> Response:
    """Images from a prompt and one or several images; or one image's layers."""
    fields = await read_fields(request)
    request.app.state.jobs.check_room(request.state.owner)
    images = await pop_edit_images(fields, request.app.state.engine.settings.image_host)
    if not images:
        raise bad_input("image", "an edit needs at least one")
    return await _answer(request, fields, images)


async def download_image(request: Request) -> Response:
    """An image that was asked for as a URL, until it expires."""
    jobs: JobQueue = request.app.state.jobs
    job = jobs.find(request.state.owner, request.path_params["id"], "image")
    index = parse_input(ContentQuery, dict(request.query_params)).index
    files = jobs.store.results(job)
    if index >= len(files):
        raise bad_input("index", f"the job has {len(files)} images, counted from 0")
    if job.status != "completed" or not files[index].is_file():
        raise ServiceError(Code.UNKNOWN_JOB, "the image's file is not in the state folder")
    return FileResponse(files[index], media_type=MEDIA_TYPES[files[index].suffix])


async def _answer(request: Request, fields: dict[str, Any], images: list[bytes]) -> Response:
    engine: Engine = request.app.state.engine
    jobs: JobQueue = request.app.state.jobs
    parameters = parse_input(ImageParameters, fields)
    model = await engine.model(parameters.model, _can_edit if images else _can_generate)
    job_request = await prepare(request, partial(prepare_images, parameters, model, images), images)
    job = await submit(request, job_request, parameters.lora, images, transient=True)
    headers = await wait_for(request, job)
    files = jobs.store.results(job)
    if parameters.response_format == "url":
        await jobs.keep(job)
        url = request.url_for("download_image", id=job.id)
        data = [{"url": str(url.include_query_params(index=index))} for index in range(len(files))]
    else:
        try:
            data = [{"b64_json": await in_background(_as_base64, file)} for file in files]
        finally:
            await jobs.delete(job)
    body = {
        "created": int(job.created_at),
        "data": data,
        "output_format": job_request.output_format,
        "seed": job_request.seed,
        "adjustments": job_request.adjustments,
        "performance": job.performance,
    }
    return JSONResponse(body, headers=headers)


def _can_edit(model: Description) -> bool:
    return model.image is not None and model.image.max_images > 0


def _can_generate(model: Description) -> bool:
    return model.image is not None and model.image.generates


def _as_base64(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


ROUTES = [
    Route("/v1/images/generations", generate_images, methods=["POST"]),
    Route("/v1/images/edits", edit_images, methods=["POST"]),
    Route("/v1/images/{id}/content", download_image),
]
