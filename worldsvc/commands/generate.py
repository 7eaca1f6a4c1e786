"""`worldsvc generate`: a one-shot request, on a worker of its own and with no server."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from worldsvc.engine.jobs.intake import prepare_request
from worldsvc.engine.jobs.rendering import Rendering
from worldsvc.engine.performance import PerformanceLog
from worldsvc.engine.worker_process import WorkerProcess
from worldsvc.media.writers import WRITERS
from worldsvc.protocol.errors import ServiceError, StartupError
from worldsvc.protocol.parsing import parse_input
from worldsvc.protocol.videos import VideoParameters
from worldsvc.settings import Settings

_FLAGS = {
    "num_frames": "frames",
    "num_inference_steps": "steps",
    "guidance_scale": "guidance",
    "guidance_scale_2": "guidance-2",
    "output_type": "float",
}


def generate_file(settings: Settings, fields: dict[str, Any], image: Path | None, output: Path) -> None:
    """`fields` are the parameters of the Videos API. The file appears only once it is whole."""
    form = output.suffix.lower().removeprefix(".")
    if form not in WRITERS:
        hint = "no model here makes audio; " if form == "wav" else ""
        raise StartupError(f"--output: {hint}the name must end in {', '.join(f'.{each}' for each in WRITERS)}")
    if form == "png" and fields["num_frames"] not in (None, 1):
        raise StartupError("--frames: a .png holds one frame")
    fields = (
        fields | {"output_format": "npy" if form == "npy" else "mp4"} | ({"num_frames": 1} if form == "png" else {})
    )
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        asked, image_file = parse_input(VideoParameters, fields), None if image is None else _read(image)
        partial.touch()  # An unwritable place shows now, not after the work.
        asyncio.run(_render(settings, asked, image_file, form, partial))
        partial.replace(output)
    except ServiceError as error:
        flag = error.field and "--" + _FLAGS.get(error.field, error.field).replace("_", "-")
        raise StartupError(error.message.replace(f"{error.field}:", f"{flag}:", 1)) from error
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


async def _render(settings: Settings, asked: VideoParameters, image_file: bytes | None, form: str, file: Path) -> None:
    log = PerformanceLog(settings.perf_log)
    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with bar, tempfile.TemporaryDirectory() as folder:
        task = bar.add_task("loading", total=None)
        worker = await WorkerProcess.start(settings, Path(folder))
        try:
            request, image = prepare_request(asked, worker.models[0], image_file, "image")
            request = request.model_copy(update={"output_format": form})
            for adjustment in request.adjustments:
                print(adjustment, file=sys.stderr)
            bar.update(task, description="generating", total=1)
            rendering = Rendering("generate", request, image, lambda share: bar.update(task, completed=share))
            record = await rendering.run(worker, [file])
        finally:
            await worker.stop()
    log.add(record)
    seconds = record["total_duration_ms"] / 1000
    print(f"{request.frames} frames of {request.width}x{request.height} in {seconds:.1f} s, with seed {request.seed}")


def _read(image: Path) -> bytes:
    try:
        return image.read_bytes()
    except OSError as error:
        raise StartupError(f"--image: cannot read {image}: {error.strerror}") from error
