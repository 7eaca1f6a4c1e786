"""Checking a one-shot request in full before it is queued."""

import asyncio
from collections.abc import Sequence

from worldsvc.engine.image_threads import total_pixels
from worldsvc.media.encoding import Frames
from worldsvc.media.images import MAX_PIXELS, load_image, pixels_in_file, to_array
from worldsvc.media.scaling import Target
from worldsvc.protocol import audio, images, videos
from worldsvc.protocol.controls import read_script
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import bad_input
from worldsvc.protocol.jobs import JobRequest


def prepare_video(
    parameters: videos.VideoParameters, model: Description, files: Sequence[bytes], image_field: str
) -> videos.VideoRequest:
    if model.video is None:
        raise bad_input("model", f"{model.name} makes no one-shot video")
    size = next(iter(_sizes(files, image_field)), None)
    if size is None and model.video.image == "required":
        raise bad_input(image_field, f"{model.name} needs a start image")
    if size is not None and model.video.image == "unsupported":
        raise bad_input(image_field, f"{model.name} takes no start image")
    request = videos.resolve(parameters, model.name, model.video, model.fps, size)
    if "controls" in request.sampling:
        first_mode = next(iter(model.modes.values()))
        try:
            read_script(request.sampling["controls"], first_mode.inputs)
        except ValueError as error:
            raise bad_input("controls", str(error)) from error
    return request


def prepare_images(
    parameters: images.ImageParameters, model: Description, files: Sequence[bytes]
) -> images.ImageRequest:
    offer = model.image
    if offer is None:
        raise bad_input("model", f"{model.name} makes no images")
    if files and not offer.max_images:
        raise bad_input("model", f"{model.name} does not edit images")
    if not files and not offer.generates:
        raise bad_input("image", f"{model.name} only edits, and needs an image")
    if len(files) > offer.max_images:
        raise bad_input("image", f"{model.name} takes at most {offer.max_images}; got {len(files)}")
    return images.resolve(parameters, model.name, offer, _sizes(files, "image"))


def prepare_audio(parameters: audio.AudioParameters, model: Description) -> audio.AudioRequest:
    if model.audio is None:
        raise bad_input("model", f"{model.name} makes no audio")
    return audio.resolve(parameters, model.name, model.audio)


async def count_pixels(files: Sequence[bytes]) -> int:
    """From their headers."""
    return await asyncio.to_thread(total_pixels, map(pixels_in_file, files))


def decode_images(files: Sequence[bytes], request: JobRequest, model: Description) -> list[Frames]:
    """As the model is given them."""
    target = None
    if request.kind == "video" and model.video is not None and model.video.prescale is not None:
        target = Target(request.height, request.width, model.video.prescale)
    return [to_array(load_image(file, keep_alpha="layers" in request.sampling), target) for file in files]


def _sizes(files: Sequence[bytes], field: str) -> list[tuple[int, int]]:
    """Width first. They share the limit on pixels. Each is decoded, so that a damaged one is refused now."""
    try:
        return [load_image(file, MAX_PIXELS // len(files)).size for file in files]
    except ValueError as error:
        raise bad_input(field, str(error)) from error
