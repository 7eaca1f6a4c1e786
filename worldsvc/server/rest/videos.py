"""The OpenAI Videos API."""

from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.intake import prepare_video
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.protocol.parsing import parse_input
from worldsvc.protocol.videos import VideoParameters
from worldsvc.server.rest.input_images import pop_start_image
from worldsvc.server.rest.submitting import MEDIA_TYPES, OneTimeDownload, prepare, submit, wait_for
from worldsvc.server.rest.uploads import read_fields
from worldsvc.storage.jobs import Job

_POLL = {"openai-poll-after-ms": "250"}


class ListQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=1000)
    order: Literal["asc", "desc"] = "desc"


class ContentQuery(BaseModel):
    variant: Literal["video", "thumbnail"] = "video"
    index: int = Field(0, ge=0, description="Which of several outputs.")


class DeleteQuery(BaseModel):
    keep_completed: bool = Field(False, description="Only cancel: a completed video stays.")


async def create_video(request: Request) -> Response:
    """Queue a job."""
    return JSONResponse(describe_job(await _submit(request, waits=False)), headers=_POLL)


async def create_video_and_wait(request: Request) -> Response:
    """Run a job, and answer with the video itself. Hanging up cancels it, and nothing is kept."""
    job = await _submit(request, waits=True)
    headers = await wait_for(request, job)
    return OneTimeDownload(request.app.state.jobs, job, headers)


async def retrieve_video(request: Request) -> Response:
    """A job's status. A failed job is answered with 200 too."""
    job = request.app.state.jobs.find(request.state.owner, request.path_params["id"])
    return JSONResponse(describe_job(job), headers=_POLL)


async def list_videos(request: Request) -> Response:
    """Jobs, newest first by default."""
    jobs: JobQueue = request.app.state.jobs
    query = parse_input(ListQuery, dict(request.query_params))
    is_ascending = query.order == "asc"
    ordered = [job for job in jobs.jobs.values() if job.owner == request.state.owner and job.request.kind == "video"]
    if not is_ascending:
        ordered.reverse()
    if query.after is not None:
        # Ids sort by time, so a job that has been deleted since still marks its place.
        if not query.after.startswith("video_"):
            raise bad_input("after", "expected the id of a video")
        ordered = [job for job in ordered if (job.id > query.after if is_ascending else job.id < query.after)]
    page = [describe_job(job) for job in ordered[: query.limit]]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return JSONResponse({"object": "list", "data": page, **ends, "has_more": len(ordered) > len(page)})


async def download_video(request: Request) -> Response:
    """A completed job's video, or its first frame as a JPEG."""
    jobs: JobQueue = request.app.state.jobs
    job = jobs.find(request.state.owner, request.path_params["id"])
    query = parse_input(ContentQuery, dict(request.query_params))
    if job.error is not None:
        raise ServiceError(Code.JOB_FAILED, f"the job failed: {job.error['message']}")
    if not job.finished:
        raise ServiceError(Code.NOT_READY, f"the video is not ready: it is {job.status.replace('_', ' ')}")
    if query.index >= job.request.outputs:
        raise bad_input("index", f"the job has {job.request.outputs} outputs, counted from 0")
    file = jobs.store.results(job)[query.index] if query.variant == "video" else jobs.store.thumbnail(job, query.index)
    if not file.is_file():
        raise ServiceError(Code.UNKNOWN_JOB, "the video's file is gone from the state folder")
    name = job.id + file.suffix
    return FileResponse(file, media_type=MEDIA_TYPES[file.suffix], filename=name, content_disposition_type="inline")


async def delete_video(request: Request) -> Response:
    """Stop a job if it is running, and remove its files."""
    jobs: JobQueue = request.app.state.jobs
    job = jobs.find(request.state.owner, request.path_params["id"])
    is_kept = parse_input(DeleteQuery, dict(request.query_params)).keep_completed and job.status == "completed"
    if not is_kept:
        await jobs.delete(job)
    return JSONResponse({"id": job.id, "object": "video.deleted", "deleted": not is_kept})


def describe_job(job: Job) -> dict[str, Any]:
    request = job.request
    performance = job.performance
    assert request.kind == "video"
    return {
        "id": job.id,
        "object": "video",
        "model": request.model,
        "status": job.status,
        "progress": job.progress,
        "created_at": int(job.created_at),
        "completed_at": job.completed_at and int(job.completed_at),
        "expires_at": job.expires_at and int(job.expires_at),
        "prompt": request.prompt,
        "seconds": f"{request.frames / request.fps:.6g}",
        "size": f"{request.width}x{request.height}",
        "remixed_from_video_id": None,
        "error": job.error,
        "num_frames": request.frames,
        "fps": request.fps,
        "seed": request.seed,
        "num_outputs_per_prompt": request.outputs,
        **request.sampling,
        "lora": [{"name": use.name, "scale": use.strength, "target": use.target} for use in request.loras],
        "adjustments": request.adjustments,
        "inference_time_s": performance and performance["total_duration_ms"] / 1000,
        "peak_memory_mb": performance and performance["peak_memory_mb"],
        "performance": performance,
    }


async def _submit(request: Request, waits: bool) -> Job:
    engine: Engine = request.app.state.engine
    jobs: JobQueue = request.app.state.jobs
    fields = await read_fields(request)
    jobs.check_room(request.state.owner)
    image_field, image = await pop_start_image(fields, engine.settings.image_host)
    parameters = parse_input(VideoParameters, fields)
    if waits and parameters.num_outputs_per_prompt > 1:
        raise bad_input("num_outputs_per_prompt", "this route answers with one video; use /v1/videos for several")
    images = [] if image is None else [image]
    model = await engine.model(parameters.model, lambda each: each.video)
    job_request = await prepare(request, partial(prepare_video, parameters, model, images, image_field), images)
    return await submit(request, job_request, parameters.lora, images, transient=waits)


ROUTES = [
    Route("/v1/videos", create_video, methods=["POST"]),
    Route("/v1/videos", list_videos),
    Route("/v1/videos/sync", create_video_and_wait, methods=["POST"]),
    Route("/v1/videos/{id}", retrieve_video),
    Route("/v1/videos/{id}", delete_video, methods=["DELETE"]),
    Route("/v1/videos/{id}/content", download_video),
]
