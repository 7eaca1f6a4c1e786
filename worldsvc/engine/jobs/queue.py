"""The queue of one-shot jobs. A worker runs one at a time, which bounds the memory that they take."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from worldsvc.engine.conditions import Signal
from worldsvc.engine.engine import Engine
from worldsvc.engine.image_threads import run_on_image_thread
from worldsvc.engine.jobs.files import JobFiles
from worldsvc.engine.jobs.intake import count_pixels, decode_images
from worldsvc.engine.jobs.rendering import Rendering
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.logs import request_id, working_on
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
    """Keys take turns, and each key's jobs run oldest first.

    A job that a stop or a crash cut short starts again. Its seed was fixed when it was accepted.
    """

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine = engine
        self._settings = engine.settings
        self.store = JobStore(folder)
        self._files = JobFiles(self.store)
        self.jobs = {job.id: job for job in self.store.load()}
        for job in self.unfinished():
            _requeue(job)
        self._changed = Signal()
        self._running: dict[str, _Run] = {}
        self._arriving: dict[str, Job] = {}  # They have their place in the queue, and are still being stored.
        self._draining: str | None = None
        self._turns = itertools.count()
        self._last_turn: dict[str, int] = {}  # By owner.

    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs.values() if not job.finished]

    async def drain(self, model: str) -> None:
        """Refuse new jobs for a model, and wait for those that it has, for as long as a worker can run them."""
        pool = self._engine.pool

        def has_jobs() -> bool:
            return any(job.request.model == model for job in [*self.unfinished(), *self._arriving.values()])

        self._draining = model
        try:
            await pool.until(lambda: not has_jobs() or not pool.available(model))
        finally:
            self._draining = None

    def find(self, owner: str, job_id: str, kind: str = "video") -> Job:
        job = self.jobs.get(job_id)
        if job is None or job.owner != owner or job.request.kind != kind:
            raise ServiceError(Code.UNKNOWN_JOB, f"there is no {kind} {brief(job_id)}; it may have expired")
        return job

    def check_room(self, owner: str) -> None:
        max_jobs = self._settings.max_jobs
        jobs = [*self.unfinished(), *self._arriving.values()]
        if len(jobs) >= max_jobs:
            raise ServiceError(Code.QUEUE_FULL, f"{max_jobs} jobs are waiting already; try again later")
        share = max(max_jobs // 2, 1)
        has_several_keys = sum(key.role == "user" for key in self._engine.keys.current()) > 1
        if has_several_keys and sum(job.owner == owner for job in jobs) >= share:
            problem = f"this key has its share of the queue, {share} of {max_jobs} jobs"
            raise ServiceError(Code.QUEUE_FULL, f"{problem}; try again when one of them has finished")

    async def submit(self, owner: str, request: JobRequest, images: Sequence[bytes], transient: bool) -> Job:
        """Returns once the job would survive a power cut."""
        self.check_room(owner)
        if request.model == self._draining:
            raise ServiceError(Code.UNKNOWN_MODEL, f"the model {request.model} is being unloaded", "model")
        job_id = f"{request.kind}_{time.time_ns():016x}{secrets.token_hex(8)}"  # Ids sort by time.
        job = Job(id=job_id, owner=owner, request=request, created_at=time.time(), transient=transient)
        job.request_id = request_id.get()
        self._arriving[job.id] = job
        try:
            await self._files.create(job, images)
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the job cannot be stored: {error.strerror}") from error
        finally:
            del self._arriving[job.id]
            self._engine.pool.announce()
        self.jobs[job.id] = job
        return job

    async def keep(self, job: Job) -> None:
        """Let a transient job's results last until they expire."""
        job.transient = False
        await _record(job, self._files.save(job))

    async def delete(self, job: Job) -> None:
        """Returns once it has stopped and its files are gone."""
        if self.jobs.pop(job.id, None) is None:
            return
        if run := self._running.get(job.id):
            run.task.cancel()
            await asyncio.wait([run.task])
        self._changed.announce()
        self._engine.pool.announce()
        await self._files.remove(job)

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
                job, replica, worker = await pool.until(self._next_run)
                self._last_turn[job.owner] = next(self._turns)
                with working_on(job.request_id):
                    task = asyncio.create_task(self._carry_out(job, worker))
                task.add_done_callback(partial(self._on_run_ended, job.id))
                self._running[job.id] = _Run(task, replica)
        finally:
            for run in self._running.values():
                run.task.cancel()
            await self._files.wait_until_idle()  # The state folder is about to be given up.

    def _next_run(self) -> tuple[Job, Replica, WorkerProcess] | None:
        """The oldest job of the key whose last turn is longest ago, among those that a free worker can run."""
        for job in sorted(self._waiting(), key=lambda job: self._last_turn.get(job.owner, -1)):
            workers = {each: each.worker for each in self._replicas_free_for(job) if each.worker}
            if workers:
                replica = min(workers, key=lambda each: workers[each].busy)
                return job, replica, workers[replica]
        return None

    def _waiting(self) -> list[Job]:
        return [job for job in self.unfinished() if job.id not in self._running]

    def _replicas_free_for(self, job: Job) -> list[Replica]:
        """If its model is gone, any will do, because it fails at once."""
        pool = self._engine.pool
        model = job.request.model if pool.has(job.request.model) else None
        busy = {run.replica for run in self._running.values()}
        idle = [replica for replica in pool.available(model) if replica not in busy]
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
            await self._files.save(job)
            await self._render(job, worker)
        except WorkerGoneError:
            _requeue(job)
            if self._engine.pool.stopping:  # Then the job was not the cause.
                job.starts -= 1
            await _record(job, self._files.save(job))
        except ServiceError as error:
            await self._finish(job, error)
        except OSError as error:
            await self._finish(job, ServiceError(Code.STORAGE, f"the result cannot be stored: {error.strerror}"))
        except Exception:  # The queue must go on.
            log.exception("job %r failed", job.id)
            await self._finish(job, ServiceError(Code.INTERNAL, "the job failed; the server's log has the cause"))
        else:
            await self._finish(job, None)

    async def _render(self, job: Job, worker: WorkerProcess) -> None:
        model = await self._engine.model(job.request.model)  # A restart may have brought other models.
        files = await self._files.read_images(job)
        images = await run_on_image_thread(partial(decode_images, files, job.request, model), await count_pixels(files))
        rendering = Rendering(job.id, job.request, images, partial(_set_progress, job))
        job.performance = await rendering.run(worker, self.store.results(job))
        self._engine.performance_log.add(job.performance)
        self._engine.metrics.observe("job", job.performance)
        await self._files.store_results(job, rendering.thumbnails)

    async def _finish(self, job: Job, error: ServiceError | None) -> None:
        """Clients learn the outcome only after it has been stored."""
        now = time.time()
        outcome: dict[str, object] = {"completed_at": now, "expires_at": now + self._settings.job_ttl}
        if error is None:
            outcome |= {"status": "completed", "progress": 100}
        else:
            outcome |= {"status": "failed", "error": {"code": str(error.code), "message": error.message}}
            log.warning("job %r failed: %s", job.id, error.message)
        await _record(job, self._files.finish(job.model_copy(update=outcome)))
        for name, value in outcome.items():
            setattr(job, name, value)
        self._changed.announce()


async def _record(job: Job, saving: Awaitable[None]) -> None:
    try:
        await saving
    except OSError as error:
        log.error("job %r will run again after a restart, because its record cannot be saved: %s", job.id, error)


def _requeue(job: Job) -> None:
    job.status = "queued"
    job.progress = 0


def _set_progress(job: Job, share: float) -> None:
    job.progress = min(int(100 * share), 99)  # 100 is for a job whose files are whole.
