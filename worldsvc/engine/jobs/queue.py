"""The queue of one-shot jobs. A worker runs one at a time, oldest first, which bounds the memory that they take."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from worldsvc.engine.conditions import Signal
from worldsvc.engine.engine import Engine
from worldsvc.engine.image_threads import run_on_image_thread
from worldsvc.engine.jobs.intake import count_pixels, decode_images
from worldsvc.engine.jobs.rendering import Rendering
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.protocol.jobs import JobRequest
from worldsvc.storage.jobs import Job, JobStore

log = logging.getLogger(__name__)

_MAX_STARTS = 3  # A job that is running whenever its worker dies is probably the cause.


@dataclass(frozen=True)
class _Run:
    task: asyncio.Task[None]
    replica: Replica


class JobQueue:
    """A job that a stop or a crash cut short starts again. Its seed was fixed when it was accepted."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine = engine
        self._settings = engine.settings
        self.store = JobStore(folder)
        self.jobs = {job.id: job for job in self.store.load()}
        for job in self.unfinished():
            _requeue(job)
        self._changed = Signal()
        self._running: dict[str, _Run] = {}

    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs.values() if not job.finished]

    def find(self, owner: str, job_id: str, kind: str = "video") -> Job:
        job = self.jobs.get(job_id)
        if job is None or job.owner != owner or job.request.kind != kind:
            raise ServiceError(Code.UNKNOWN_JOB, f"there is no {kind} {brief(job_id)}; it may have expired")
        return job

    def check_room(self) -> None:
        if len(self.unfinished()) >= self._settings.max_jobs:
            raise ServiceError(Code.QUEUE_FULL, f"{self._settings.max_jobs} jobs are waiting already; try again later")

    def submit(self, owner: str, request: JobRequest, images: Sequence[bytes], transient: bool) -> Job:
        self.check_room()
        job_id = f"{request.kind}_{time.time_ns():016x}{secrets.token_hex(8)}"  # Ids sort by time.
        job = Job(id=job_id, owner=owner, request=request, created_at=time.time(), transient=transient)
        try:
            self.store.create(job, images)
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the job cannot be stored: {error.strerror}") from error
        self.jobs[job.id] = job
        self._changed.announce()
        return job

    def keep(self, job: Job) -> None:
        """Let a transient job's results last until they expire."""
        job.transient = False
        self._save(job)

    async def delete(self, job: Job) -> None:
        """Returns once it has stopped and its files are gone."""
        if self.jobs.pop(job.id, None) is None:
            return
        if run := self._running.get(job.id):
            run.task.cancel()
            await asyncio.wait([run.task])
        self.store.remove(job)
        self._changed.announce()

    async def wait(self, job: Job) -> None:
        """Until it has finished or has been deleted."""
        await self._changed.until(lambda: job.finished or job.id not in self.jobs)

    async def expire(self) -> None:
        for job in [job for job in self.jobs.values() if job.expires_at is not None and job.expires_at <= time.time()]:
            await self.delete(job)

    async def run(self) -> None:
        """Until it is cancelled."""
        pool = self._engine.pool
        try:
            while True:
                await self._changed.until(self._waiting)
                idle = await pool.until(self._replicas_free_for_a_job)
                replica = min(idle, key=lambda each: each.worker.busy if each.worker else math.inf)
                job = next(iter(self._waiting()), None)  # It may have been deleted meanwhile.
                if job is not None and replica.worker is not None:
                    task = asyncio.create_task(self._carry_out(job, replica.worker))
                    task.add_done_callback(partial(self._on_run_ended, job.id))
                    self._running[job.id] = _Run(task, replica)
        finally:
            for run in self._running.values():
                run.task.cancel()

    def _waiting(self) -> list[Job]:
        return [job for job in self.unfinished() if job.id not in self._running]

    def _replicas_free_for_a_job(self) -> list[Replica]:
        busy = {run.replica for run in self._running.values()}
        idle = [replica for replica in self._engine.pool.available() if replica not in busy]
        return [replica for replica in idle if not self._engine.dispatcher.is_held_for_a_last_try(replica.worker)]

    def _on_run_ended(self, job_id: str, task: object) -> None:
        del self._running[job_id]
        self._changed.announce()
        self._engine.pool.announce()

    async def _carry_out(self, job: Job, worker: WorkerProcess) -> None:
        try:
            if job.starts >= _MAX_STARTS:
                raise ServiceError(Code.INTERNAL, f"the worker died {job.starts} times while it ran this job")
            job.status = "in_progress"
            job.starts += 1
            self.store.save(job)
            await self._render(job, worker)
        except WorkerGoneError:
            _requeue(job)
            if self._engine.pool.stopping:  # Then the job was not the cause.
                job.starts -= 1
            self._save(job)
        except ServiceError as error:
            self._finish(job, error)
        except OSError as error:
            self._finish(job, ServiceError(Code.STORAGE, f"the result cannot be stored: {error.strerror}"))
        except Exception:  # The queue must go on.
            log.exception("job %r failed", job.id)
            self._finish(job, ServiceError(Code.INTERNAL, "the job failed; the server's log has the cause"))
        else:
            self._finish(job, None)

    async def _render(self, job: Job, worker: WorkerProcess) -> None:
        model = await self._engine.model(job.request.model)  # A restart may have brought other models.
        files = await asyncio.to_thread(list, map(Path.read_bytes, self.store.images(job)))
        images = await run_on_image_thread(partial(decode_images, files, job.request, model), await count_pixels(files))
        rendering = Rendering(job.id, job.request, images, partial(_set_progress, job))
        job.performance = await rendering.run(worker, self.store.results(job))
        self._engine.performance_log.add(job.performance)
        self._engine.metrics.observe("job", job.performance)
        for index, thumbnail in enumerate(rendering.thumbnails):
            self.store.thumbnail(job, index).write_bytes(thumbnail)

    def _finish(self, job: Job, error: ServiceError | None) -> None:
        job.completed_at = time.time()
        job.expires_at = job.completed_at + self._settings.job_ttl
        if error is None:
            job.status = "completed"
            job.progress = 100
        else:
            job.status = "failed"
            job.error = {"code": str(error.code), "message": error.message}
        for file in [*self.store.images(job), *(self.store.results(job) if error else ())]:
            with contextlib.suppress(OSError):
                file.unlink()
        self._save(job)
        self._changed.announce()

    def _save(self, job: Job) -> None:
        try:
            self.store.save(job)
        except OSError as error:
            log.error("job %r will run again after a restart, because its record cannot be saved: %s", job.id, error)


def _requeue(job: Job) -> None:
    job.status = "queued"
    job.progress = 0


def _set_progress(job: Job, share: float) -> None:
    job.progress = min(int(100 * share), 99)  # 100 is for a job whose files are whole.
