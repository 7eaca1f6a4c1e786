"""`worldsvc generate`: a one-shot request, on a worker of its own and with no server."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from worldsvc.engine.jobs import intake
from worldsvc.engine.jobs.rendering import Rendering
from worldsvc.engine.loras import ServerLoras
from worldsvc.engine.performance import PerformanceLog
from worldsvc.engine.workers.launching import LocalLauncher
from worldsvc.engine.workers.process import WorkerConfig, WorkerProcess
from worldsvc.hub.pins import Pins
from worldsvc.media import audio
from worldsvc.media.encoding import load_codecs
from worldsvc.media.writers import WRITERS
from worldsvc.protocol.audio import AudioParameters
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import ServiceError, StartupError, bad_input
from worldsvc.protocol.images import ImageParameters
from worldsvc.protocol.jobs import JobRequest
from worldsvc.protocol.parsing import parse_input
from worldsvc.protocol.videos import VideoParameters
from worldsvc.settings import Settings

_IMAGE_FORMS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp"}
_FLAGS = {
    "num_frames": "frames",
    "num_inference_steps": "steps",
    "guidance_scale": "guidance",
    "guidance_scale_2": "guidance-2",
    "output_type": "float",
    "output_format": "output",
    "model": "output",
    "input": "prompt",
    "audio_length": "seconds",
}


def generate_files(settings: Settings, fields: dict[str, Any], images: Sequence[Path], output: Path) -> None:
    """`fields` are the parameters of the routes. A file appears only once it is whole."""
    load_codecs()
    form = output.suffix.lower().removeprefix(".")
    forms = dict.fromkeys([*WRITERS, *_IMAGE_FORMS, *audio.FORMATS])
    if form not in forms:
        raise StartupError(f"--output: the name must end in {', '.join(f'.{each}' for each in forms)}")
    if form == "png" and fields["num_frames"] not in (None, 1):
        raise StartupError("--frames: a .png holds one frame")
    try:
        if form in WRITERS.keys() - _IMAGE_FORMS.keys():  # So that a mistake shows before the model is loaded.
            parse_input(VideoParameters, fields | {"output_format": "npy"})
        files = [read_file("--image", image) for image in images]
        # An unwritable place shows now, not after the work.
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as folder:
            results = asyncio.run(_render(settings, fields, files, form, Path(folder)))
            for number, result in enumerate(results):
                result.replace(output.with_stem(f"{output.stem}-{number}") if len(results) > 1 else output)
    except ServiceError as error:
        flag = error.field and "--" + _FLAGS.get(error.field, error.field).replace("_", "-")
        raise StartupError(error.message.replace(f"{error.field}:", f"{flag}:", 1)) from error
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from error


async def _render(
    settings: Settings, fields: dict[str, Any], images: list[bytes], form: str, folder: Path
) -> list[Path]:
    log = PerformanceLog(settings.perf_log)
    links = await LocalLauncher(settings).launch(0)
    config = WorkerConfig(settings, folder, Pins(folder / "pins"), serves=False)
    async with WorkerProcess.starting(links, config.pins) as worker:
        await worker.load(config)
    try:
        request = _request(worker.info.models[0], fields, images, form)
        request = await _with_loras(request, worker, settings)
        for adjustment in request.adjustments:
            print(adjustment, file=sys.stderr)
        files = [folder / f"{number}.{form}" for number in range(request.files)]
        with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
            task = bar.add_task("generating", total=1)
            pictures = intake.decode_images(images, request, worker.info.models[0])
            rendering = Rendering("generate", request, pictures, lambda share: bar.update(task, completed=share))
            record = await rendering.run(worker, files)
    finally:
        await worker.stop()
    log.add(record)
    print(f"{_summary(request)} in {record['total_duration_ms'] / 1000:.1f} s, with seed {request.seed}")
    return files


def _request(model: Description, fields: dict[str, Any], images: list[bytes], form: str) -> JobRequest:
    """The file's ending says what to make. A .png from a video model is its first frame."""
    if form in audio.FORMATS:
        if images:
            raise bad_input("image", "audio is made from text alone")
        fields = {{"prompt": "input", "seconds": "audio_length"}.get(name, name): each for name, each in fields.items()}
        return intake.prepare_audio(parse_input(AudioParameters, fields | {"response_format": form}), model)
    if form not in WRITERS or (form == "png" and model.video is None):
        asked = parse_input(ImageParameters, fields | {"output_format": _IMAGE_FORMS[form]})
        return intake.prepare_images(asked, model, images)
    if len(images) > 1:
        raise bad_input("image", "a video starts from one")
    fields = fields | {"output_format": "npy" if form == "npy" else "mp4"}
    if form == "png":
        fields["num_frames"] = 1
    video = intake.prepare_video(parse_input(VideoParameters, fields), model, images, "image")
    return video.model_copy(update={"output_format": form})


async def _with_loras(request: JobRequest, worker: WorkerProcess, settings: Settings) -> JobRequest:
    async def the_worker(model: str | None) -> WorkerProcess:
        return worker

    loras = ServerLoras(settings, the_worker)
    await loras.start()
    return request.model_copy(update={"loras": await loras.for_request(worker.info.models[0], None, True)})


def _summary(request: JobRequest) -> str:
    if request.kind == "video":
        return f"{request.frames} frames of {request.width}x{request.height}"
    return f"{request.seconds:g} s of audio" if request.kind == "audio" else f"{request.files} image(s)"


def read_file(flag: str, file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {file}: {error.strerror}") from error
