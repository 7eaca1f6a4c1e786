"""What the one-shot routes share: queueing a job, waiting for it, and answering with its file."""

import asyncio
import json
from collections.abc import Callable, Sequence
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.types import Receive, Scope, Send

from worldsvc.engine.engine import Engine
from worldsvc.engine.image_threads import run_on_image_thread
from worldsvc.engine.jobs.intake import count_pixels
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.media.audio import FORMATS
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.jobs import JobRequest
from worldsvc.protocol.loras import LoraChoice
from worldsvc.slices import T
from worldsvc.storage.jobs import Job

MEDIA_TYPES = {
    ".mp4": "video/mp4",
    ".npy": "application/octet-stream",
    ".jpg": "image/jpeg",
    **{f".{form}": f"image/{form}" for form in ("png", "jpeg", "webp")},
    **{f".{form}": media_type for form, (*_, media_type) in FORMATS.items()},
}
_MAX_STEPS_IN_HEADER = 256


async def prepare(request: Request, check: Callable[[], T], images: Sequence[bytes]) -> T:
    """Run the checks of a request, which decode its `images`, on the thread for their size."""
    disconnected = asyncio.ensure_future(request.receive())  # The body has been read, so only a hang-up can come.
    try:
        return await run_on_image_thread(check, await count_pixels(images), is_wanted=lambda: not disconnected.done())
    finally:
        disconnected.cancel()


async def submit(
    request: Request, job_request: JobRequest, loras: list[LoraChoice] | None, images: Sequence[bytes], transient: bool
) -> Job:
    engine: Engine = request.app.state.engine
    jobs: JobQueue = request.app.state.jobs
    model = await engine.model(job_request.model)
    uses = await engine.loras.for_request(model, loras, request.state.is_admin)
    return await jobs.submit(request.state.owner, job_request.model_copy(update={"loras": uses}), images, transient)


async def wait_for(request: Request, job: Job) -> dict[str, str]:
    """Wait for a job, and return the headers that describe it. If it fails or the client hangs up, it is deleted."""
    jobs: JobQueue = request.app.state.jobs
    finished = asyncio.ensure_future(jobs.wait(job))
    disconnected = asyncio.ensure_future(request.receive())  # The body has been read, so only a hang-up can come.
    try:
        await asyncio.wait([finished, disconnected], return_when=asyncio.FIRST_COMPLETED)
        if job.performance is None or job.status != "completed":
            raise ServiceError(**job.error or {"code": Code.UNKNOWN_JOB, "message": "the job was deleted"})
    except BaseException:
        await jobs.delete(job)
        raise
    finally:
        finished.cancel()
        disconnected.cancel()
    stages = {stage["name"]: stage["execution_time_ms"] / 1000 for stage in job.performance["stages"]}
    steps = [round(milliseconds, 1) for milliseconds in job.performance["steps"][:_MAX_STEPS_IN_HEADER]]
    return {
        "X-Request-Id": job.id,
        "X-Model": quote(job.request.model),
        "X-Seed": str(job.request.seed),
        "X-Adjustments": json.dumps(job.request.adjustments),
        "X-Inference-Time-S": f"{job.performance['total_duration_ms'] / 1000:.3f}",
        "X-Stage-Durations": json.dumps(stages),
        "X-Peak-Memory-MB": f"{job.performance['peak_memory_mb']:.1f}",
        "X-Performance": json.dumps(job.performance | {"steps": steps}),
    }


class OneTimeDownload(FileResponse):
    """Sends a job's file and then deletes the job, even if the client hangs up first."""

    def __init__(self, jobs: JobQueue, job: Job, headers: dict[str, str]) -> None:
        (file,) = jobs.store.results(job)
        super().__init__(file, headers=headers, media_type=MEDIA_TYPES[file.suffix])
        self._jobs = jobs
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._jobs.delete(self._job)
