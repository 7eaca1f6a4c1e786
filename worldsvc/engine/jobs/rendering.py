"""Running a one-shot request on a worker, and writing its results to files as they come."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldsvc.engine.performance import performance_record
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.ipc.jobs import AdvanceJob, EndJob, JobFinished, JobFrames, JobOutput, JobProgress, StartJob
from worldsvc.ipc.messages import Measurements
from worldsvc.media import payload
from worldsvc.media.audio import write_audio
from worldsvc.media.encoding import Frames, jpeg
from worldsvc.media.images import write_image
from worldsvc.media.writers import WRITERS, Write
from worldsvc.protocol.audio import AudioRequest
from worldsvc.protocol.images import ImageRequest
from worldsvc.protocol.jobs import JobRequest
from worldsvc.protocol.videos import VideoRequest


class Rendering:
    """`on_progress` is given the share that is done, from 0 to 1."""

    def __init__(
        self, name: str, request: JobRequest, images: Sequence[Frames], on_progress: Callable[[float], None]
    ) -> None:
        self._name = name
        self._request = request
        self._images = list(images)
        self._on_progress = on_progress
        self._key = f"job-{secrets.token_hex(8)}"
        self._measurements = Measurements(stages={}, steps=[], skipped=0, peak_bytes=0)
        self._writing: asyncio.Future[None] | None = None
        self._write_ms = 0.0
        self._transport_dtype: str | None = None
        self.thumbnails: list[bytes] = []

    async def run(self, worker: WorkerProcess, files: Sequence[Path]) -> dict[str, Any]:
        """Write the files, and return the performance record. Cancelling stops it within a slice."""
        request = self._request
        started = time.perf_counter()
        try:
            if isinstance(request, VideoRequest):
                for index, file in enumerate(files):
                    await self._render_video(worker, request, index, file)
            else:
                await self._render_images_or_audio(worker, request, files)
        finally:
            with contextlib.suppress(WorkerGoneError):
                await worker.call(EndJob(self._key))
        total_ms = 1000 * (time.perf_counter() - started)
        measurements = replace(self._measurements, stages=self._measurements.stages | {"write": self._write_ms})
        frames = len(files) * _frames_in_a_file(request)
        return performance_record(self._name, request.model, measurements, total_ms, frames, self._transport_dtype)

    async def _render_video(self, worker: WorkerProcess, request: VideoRequest, index: int, file: Path) -> None:
        with contextlib.ExitStack() as writer:
            write = writer.enter_context(WRITERS[request.output_format](file, request.fps, request.frames))
            try:
                written = 0
                async for part in self._pull(worker, index, request.outputs):
                    assert isinstance(part, JobFrames)
                    await self._start_writing(self._write_frames, request, write, part.frames, written)
                    written += len(part.frames["data"])
                await self._start_writing(writer.close)  # Closing an MP4 rewrites all of it.
            finally:  # The file must not be closed under the thread.
                await self._finish_writing()

    async def _render_images_or_audio(
        self, worker: WorkerProcess, request: ImageRequest | AudioRequest, files: Sequence[Path]
    ) -> None:
        remaining = iter(files)
        try:
            async for part in self._pull(worker):
                assert isinstance(part, JobOutput)
                await self._start_writing(_write_image_or_audio, request, next(remaining), part)
        finally:
            await self._finish_writing()

    async def _pull(
        self, worker: WorkerProcess, video_index: int = 0, videos: int = 1
    ) -> AsyncIterator[JobFrames | JobOutput]:
        """Each part of the result. The worker makes the next only when it is asked to."""
        report = await worker.call(StartJob(self._key, self._name, self._request, self._images, video_index))
        while not isinstance(report, JobFinished):
            if isinstance(report, JobProgress):
                self._on_progress((video_index + report.share) / videos)
            else:
                yield report
            report = await worker.call(AdvanceJob(self._key))
        self._measurements = report.measurements

    async def _start_writing(self, write: Callable[..., None], *arguments: object) -> None:
        """The worker makes the next part while this one is encoded."""

        def timed() -> None:
            started = time.perf_counter()
            write(*arguments)
            self._write_ms += 1000 * (time.perf_counter() - started)

        await self._finish_writing()
        self._writing = asyncio.ensure_future(asyncio.to_thread(timed))

    async def _finish_writing(self) -> None:
        if self._writing is not None:
            try:
                await asyncio.shield(self._writing)
            except asyncio.CancelledError:  # The thread goes on, and closing its file now could crash the process.
                await asyncio.wait([self._writing])
                raise

    def _write_frames(self, request: VideoRequest, write: Write, chunk: payload.Payload, first: int) -> None:
        self._transport_dtype = chunk["dtype"]
        frames = payload.as_float(chunk) if request.output_type == "float" else payload.as_uint8(chunk)
        if first < request.frames:  # A rollout's last chunk may run past the end.
            write(frames[: request.frames - first], first)
        if first == 0:
            self.thumbnails.append(jpeg(payload.as_uint8(chunk)[0]))


def _write_image_or_audio(request: ImageRequest | AudioRequest, file: Path, output: JobOutput) -> None:
    if isinstance(request, ImageRequest):
        write_image(file, request.output_format, output.array, request.quality)
    else:
        write_audio(file, request.output_format, output.array, request.sample_rate)


def _frames_in_a_file(request: JobRequest) -> int:
    if isinstance(request, VideoRequest):
        return request.frames
    return 1 if isinstance(request, ImageRequest) else 0
