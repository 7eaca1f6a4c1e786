"""A handler for each request that concerns a one-shot job."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from worldsvc import allocator
from worldsvc.ipc.jobs import CheckLoras, JobFinished, JobFrames, JobOutput, JobProgress, JobReport, StartJob
from worldsvc.ipc.messages import Done, Measurements
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.media.video import Video
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.sdk.adapter import Generation, Output, Progress
from worldsvc.settings import Settings
from worldsvc.slices import Slices, Turn, Waiting
from worldsvc.timing import Timing
from worldsvc.worker import devices
from worldsvc.worker.jobs.resuming import Resumable
from worldsvc.worker.jobs.sizing import bytes_to_reserve
from worldsvc.worker.memory import limits
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.models.startup import ReadyModels
from worldsvc.worker.retries import OutOfMemoryRetries
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.room import Room

# While a job runs, larger blocks go back to the kernel at once. A few holes of that size could exhaust the host.
_KEPT_BLOCK_BYTES = 256 << 20


@dataclass(eq=False)
class RunningJob:
    start: StartJob
    generation: Generation
    timing: Timing
    peak_bytes: int


class JobHandlers:
    def __init__(
        self,
        ready: ReadyModels,
        device: torch.device,
        settings: Settings,
        room: Room,
        retries: OutOfMemoryRetries,
        lender: Lender,
    ) -> None:
        self._ready = ready
        self._room = room
        self._device = device
        self._settings = settings
        self._retries = retries
        self._lender = lender
        self.running: dict[str, RunningJob] = {}
        self._attempts: dict[str, Generation] = {}  # Of the jobs that hold memory.
        self._peaks: dict[str, int] = {}  # What each job reserves.
        room.displace_jobs = self.displace
        retries.displace_jobs = self._displace_for_good

    def start(self, start: StartJob) -> RunningJob:
        """Nothing is computed until `advance`."""
        earlier = self.running.get(start.key)  # The job's videos so far, whose costs add up.
        timing = earlier.timing if earlier else Timing()
        generation = self._run(start, timing)
        job = RunningJob(start, generation, timing, peak_bytes=earlier.peak_bytes if earlier else 0)
        self.running[start.key] = job
        return job

    def advance(self, job: RunningJob) -> Slices[JobReport]:
        """Run it up to its next report."""
        for report in job.generation:
            job.peak_bytes = max(job.peak_bytes, devices.peak(self._device))
            match report:
                case Progress():
                    return JobProgress(float(report.share))
                case Output():
                    _check_finite(np.isfinite(report.array).all())
                    return JobOutput(report.array)
                case Video():
                    return self._transfer(job, report)
            yield report if isinstance(report, Waiting | Turn) else None
        return JobFinished(Measurements(**job.timing.report(), peak_bytes=job.peak_bytes))

    def end(self, key: str) -> Done:
        job = self.running.pop(key, None)
        if job is None:
            return Done()
        try:
            job.generation.close()  # It runs the model's own clean-up, which may raise.
        finally:
            self._peaks.pop(key, None)
            self._room.release(key)
            self._lender.resume_after(key)
            if self._device.type == "cpu" and not self.running:
                limits.lift_cap()
                allocator.use_fast_bins(True)
                allocator.keep_freed_memory()
                allocator.release_freed_memory()
        return Done()

    def check_loras(self, request: CheckLoras) -> Done:
        loras = self._ready.models[request.model].model.loras
        if loras is None:
            raise bad_input("lora", "it cannot be merged into FP8 weights")
        loras.check(request.loras)
        return Done()

    def displace(self) -> bool:
        """A session needs what a job holds. The job waits for room, and starts over. Says whether one was running."""
        attempts = list(self._attempts.items())
        self._attempts.clear()
        for key, attempt in attempts:
            attempt.close()
            self._room.release(key)
        return bool(attempts)

    def _displace_for_good(self) -> bool:
        """A session has run out of memory, so a job has taken more than it reserved. Next it asks for everything."""
        self._peaks |= dict.fromkeys(self._attempts, self._ready.budgets[str(self._device)])
        return self.displace()

    def _run(self, start: StartJob, timing: Timing) -> Generation:
        key = start.key
        resumable = Resumable(partial(self._generate, start, timing))
        has_room = key in self._peaks  # From the job's last video.
        self._peaks.setdefault(key, bytes_to_reserve(start.request, self._ready, self._device))
        while True:
            if self._peaks[key] and not has_room:
                with timing.aside("queue"):
                    yield from self._room.reserve_for_job(key, self._peaks[key])
                yield Turn.TAKE
            self._prepare_memory(key)
            attempt = self._retries.run(resumable, f"job {start.name!r}", _is_not_live, timing, is_job=True)
            self._attempts[key] = attempt
            try:
                yield from attempt
            finally:
                is_displaced = self._attempts.pop(key, None) is None
            if not is_displaced:
                return
            timing.start_over()
            has_room = False

    def _prepare_memory(self, key: str) -> None:
        self._lender.suspend_for(key)  # A job's peak is only an estimate.
        if self._device.type == "cpu":
            limits.cap_allocations()
            allocator.keep_freed_memory(blocks_up_to=_KEPT_BLOCK_BYTES)
            allocator.use_fast_bins(False)

    def _generate(self, start: StartJob, timing: Timing) -> Generation:
        request = start.request
        model = self._ready.models[request.model].model
        if model.loras is not None:  # The queue runs one job at a time, so the weights are this one's until it ends.
            yield from model.loras.merge(request.loras)
        elif request.loras:
            raise bad_input("lora", f"{request.model} no longer takes one")
        if request.kind == "video":
            start_image = next(iter(start.images), None)
            yield from model.generate(request, start_image, start.video_index, timing)
        elif request.kind == "image":
            yield from model.make_images(request, start.images, timing)
        else:
            yield from model.make_audio(request, timing)

    def _transfer(self, job: RunningJob, video: Video) -> JobFrames:
        request = job.start.request
        wants_floats = request.kind == "video" and request.output_type == "float"
        with job.timing.aside("transfer"):
            if video.tensor.is_floating_point() and video.tensor.numel():
                _check_finite(video.tensor.amax().isfinite())  # One NaN makes the maximum NaN, and no mask is built.
            on_host = prepare_for_transport(video, self._settings.device_reduction and not wants_floats)
            return JobFrames(as_payload(on_host))


def _check_finite(is_finite: object) -> None:
    """NaN would be written as black, or as silence."""
    if not is_finite:
        raise ServiceError(Code.JOB_FAILED, "the result is not finite: try another --dtype, less guidance, or no LoRA")


def _is_not_live(session: WorkerSession) -> bool:
    return not session.is_live
