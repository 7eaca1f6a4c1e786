"""One call of a stock pipeline, paused before each block so that live sessions keep their priority."""

import copy
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import nn

from worldsvc.adapters.overflow import check_finite
from worldsvc.adapters.pipelines import block_cache
from worldsvc.adapters.pipelines.families import Family
from worldsvc.adapters.pipelines.pausing import pausable, pause
from worldsvc.sdk import (
    AudioRequest,
    Generation,
    Image,
    ImageRequest,
    JobRequest,
    Loras,
    Model,
    Output,
    Progress,
    Timing,
    Video,
    VideoRequest,
    bad_input,
)

_FRAMES_PER_YIELD = 16
# Estimates of the numbers that are held for each pixel of the result.
_HELD_FOR_AN_IMAGE = 5 * 256  # A decoder's activations, at the full size.
_HELD_FOR_A_VIDEO = 64  # Tokens and copies of the frames. Its decoder works in tiles.
_USUAL_IMAGE_SIZE = (1024, 1024)


def _blocks(networks: nn.Module) -> Iterator[nn.Module]:
    """The members of every `ModuleList`, apart from those that are a single layer."""
    for module in networks.modules():
        if isinstance(module, nn.ModuleList):
            yield from (block for block in module if list(block.children()))


class PipelineModel(Model):
    networks: nn.ModuleDict

    def __init__(self, pipeline: Any, networks: nn.ModuleDict, family: Family, decodes_in_tiles: bool) -> None:
        self._pipeline = pipeline
        self.networks = networks
        self._family = family
        self._transformers = [network for name, network in networks.items() if name.startswith("transformer")]
        pipeline.set_progress_bar_config(disable=True)
        if family.lora_loader is not None:
            targets = {name: network for name, network in networks.items() if name != "vae"}
            self.loras = Loras(targets, family.lora_loader)
        if family.task == "image":
            block_cache.install(pipeline.transformer)
            # The pipeline itself turns the pixels into integers, and NaN into black.
            pipeline.vae.decoder.register_forward_hook(lambda *call: check_finite(call[-1], "in the decoder"))
        if decodes_in_tiles:  # Without them, HunyuanVideo's default clip fits on no GPU.
            pipeline.vae.enable_tiling()
        for block in _blocks(networks):
            block.register_forward_pre_hook(lambda *_: pause())

    def job_bytes(self, request: JobRequest) -> int | None:
        itemsize: int = next(self._transformers[0].parameters()).dtype.itemsize
        if isinstance(request, ImageRequest):
            return itemsize * _HELD_FOR_AN_IMAGE * request.files * math.prod(request.size or _USUAL_IMAGE_SIZE)
        if isinstance(request, VideoRequest):
            return itemsize * _HELD_FOR_A_VIDEO * request.frames * request.width * request.height
        return None

    def make_images(self, request: ImageRequest, images: Sequence[Image], timing: Timing) -> Generation:
        is_layered = "layers" in request.sampling
        pictures = [PIL.Image.fromarray(image).convert("RGBA" if is_layered else "RGB") for image in images]
        arguments: dict[str, Any] = {"num_images_per_prompt": request.outputs}
        if pictures:
            arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
        if request.size:
            arguments["width"], arguments["height"] = request.size
        result = yield from self._call(request, request.seed, timing, arguments)
        for picture in result.images[0] if is_layered else result.images:
            yield Output(np.asarray(picture))

    def make_audio(self, request: AudioRequest, timing: Timing) -> Generation:
        arguments = {"audio_start_in_s": request.start, "audio_end_in_s": request.start + request.seconds}
        result = yield from self._call(request, request.seed, timing, arguments)
        yield Output(result.audios[0].float().cpu().numpy())

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        arguments: dict[str, Any] = {
            "width": request.width,
            "height": request.height,
            "num_frames": request.frames,
            "output_type": "pt",
        }
        if image is not None:
            arguments["image"] = PIL.Image.fromarray(image)
        result = yield from self._call(request, request.seed + output, timing, arguments)
        for frames in result.frames.split(_FRAMES_PER_YIELD, dim=1):
            yield Video(frames.transpose(1, 2), value_range=(0, 1))

    def _call(
        self, request: VideoRequest | ImageRequest | AudioRequest, seed: int, timing: Timing, arguments: dict[str, Any]
    ) -> Generator[Any, None, Any]:
        sampling = {name: value for name, value in request.sampling.items() if value is not None}
        steps = sampling["num_inference_steps"]
        threshold = sampling.pop("cache_threshold", 0)
        cache = block_cache.BlockCache(threshold, steps) if threshold else None
        # A pipeline stores a call's settings on itself and its progress in its scheduler, so each call needs copies.
        pipeline = copy.copy(self._pipeline)
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)

        def after_step(index: int, latents: torch.Tensor) -> dict[str, Any]:
            timing.end_denoising_step(skipped=cache is not None and cache.end_step())
            if index == steps - 1:
                if not latents.isfinite().all():  # They would decode to black, or to silence.
                    raise bad_input("num_inference_steps", "the result is not finite: try more steps, or no LoRA")
                timing.enter("decode")
            pause(Progress(min(index + 1, steps) / (steps + 1)))
            return {}

        def begin_denoising(*_: object) -> None:
            timing.enter("denoise")
            first_pass.remove()

        if self._family.task == "audio":
            arguments["callback"] = lambda index, _, latents: after_step(index, latents)
        else:
            arguments["callback_on_step_end"] = lambda _, index, __, named: after_step(index, named["latents"])
        arguments |= sampling | {"prompt": request.prompt, "generator": torch.Generator().manual_seed(seed)}
        timing.enter("encode")
        with self._transformers[0].register_forward_pre_hook(begin_denoising) as first_pass:
            return (yield from pausable(lambda: pipeline(**arguments), cache))
