"""Running a one-shot request on a worker, and writing its frames to files as they come."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from worldsvc.engine.performance import performance_record
from worldsvc.engine.worker_process import WorkerGoneError, WorkerProcess
from worldsvc.media import payload
from worldsvc.media.encoding import Frames, jpeg
from worldsvc.media.writers import WRITERS, Write
from worldsvc.protocol.videos import VideoRequest


class Rendering:
    """`on_progress` is given the share that is done, from 0 to 1."""

    def __init__(
        self, name: str, request: VideoRequest, image: Frames | None, on_progress: Callable[[float], None]
    ) -> None:
        self._name, self._request, self._image, self._on_progress = name, request, image, on_progress
        self._key = f"job-{secrets.token_hex(8)}"
        self._measured: dict[str, Any] = {}
        self._peak_bytes, self._write_ms = 0, 0.0
        self._transport: str | None = None
        self.thumbnails: list[bytes] = []

    async def run(self, worker: WorkerProcess, files: Sequence[Path]) -> dict[str, Any]:
        """Write one file for each output, and return the performance record. Cancelling stops it within a slice."""
        request, started = self._request, time.perf_counter()
        try:
            for output, file in enumerate(files):
                with WRITERS[request.output_format](file, request.fps, request.frames) as write:
                    await self._render(worker, output, write)
        finally:
            with contextlib.suppress(WorkerGoneError):
                await worker.call("close", owner=self._key)
        self._measured["stages"]["write"] = self._write_ms
        measured, total_ms = self._measured | {"peak_bytes": self._peak_bytes}, 1000 * (time.perf_counter() - started)
        return performance_record(
            self._name, request.model, measured, total_ms, request.frames * len(files), self._transport
        )

    async def _render(self, worker: WorkerProcess, output: int, write: Write) -> None:
        request, written = self._request, 0
        job = {
            "owner": self._key,
            "name": self._name,
            "model": request.model,
            "as_float": request.output_type == "float",
        }
        start = {"video": request.model_dump(), "image": self._image, "output": output}
        writing: asyncio.Future[None] | None = None
        try:
            while (report := await worker.call("generate", **job, **start)).keys() & {"frames", "progress"}:
                start = {}
                if "progress" in report:
                    self._on_progress((output + report["progress"]) / request.outputs)
                    continue
                if writing is not None:
                    await asyncio.shield(writing)
                # The worker decodes the next chunk while this one is encoded.
                writing = asyncio.ensure_future(asyncio.to_thread(self._write, write, report["frames"], written))
                written += len(report["frames"]["data"])
            self._measured, self._peak_bytes = report["measured"], report["peak_bytes"]
        finally:
            if writing is not None:  # The file must not be closed under the thread.
                await asyncio.shield(writing)

    def _write(self, write: Write, chunk: payload.Payload, first: int) -> None:
        started, self._transport = time.perf_counter(), chunk["dtype"]
        frames = payload.as_float(chunk) if self._request.output_type == "float" else payload.as_uint8(chunk)
        if first < self._request.frames:  # A rollout's last chunk may run past the end.
            write(frames[: self._request.frames - first], first)
        if first == 0:
            self.thumbnails.append(jpeg(payload.as_uint8(chunk)[0]))
        self._write_ms += 1000 * (time.perf_counter() - started)
