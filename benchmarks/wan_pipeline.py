"""One-shot Wan at the 1.3B model's widths, from prompt to uint8 frames, against diffusers' WanPipeline."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import UMT5Config, UMT5EncoderModel

from benchmarks.comparing import Machine, agree, counted, report
from benchmarks.tiny_wan import tokenizer
from worldsvc.diffusion.workspace import Workspace
from worldsvc.engine.adapter import Model, Timing
from worldsvc.engine.discovery import find_adapters
from worldsvc.engine.loaded import accelerate
from worldsvc.media.reduction import prepare_for_transport
from worldsvc.media.video import Video
from worldsvc.protocol.videos import VideoParameters, VideoRequest, resolve
from worldsvc.settings import Settings

# Width, height, frames and steps.
ON_CPU = [(64, 64, 1, 8), (96, 64, 9, 8), (320, 192, 1, 8), (128, 96, 17, 1)]
ON_GPU = [(832, 480, 33, 4), (832, 480, 33, 1)]


def stock_pipeline(layers: int) -> Any:
    """The text encoder has one layer of the released width. With all 24, its padding would flatter us."""
    torch.manual_seed(0)
    text = UMT5Config(vocab_size=64, d_model=4096, d_kv=64, d_ff=64, num_layers=1, num_heads=1, dropout_rate=0.0)
    pipeline = WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=UMT5EncoderModel(text).eval(),
        vae=AutoencoderKLWan().eval(),
        transformer=WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=layers).eval(),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def ours(model: Model, request: VideoRequest) -> torch.Tensor:
    chunks = (each for each in model.generate(request, None, 0, Timing()) if isinstance(each, Video))
    return torch.cat([prepare_for_transport(each).tensor[0] for each in chunks])


def theirs(pipeline: Any, request: VideoRequest) -> np.ndarray:
    sizes = {"width": request.width, "height": request.height, "num_frames": request.frames}
    sampling = {"num_inference_steps": request.sampling["num_inference_steps"], "negative_prompt": ""}
    frames = pipeline(request.prompt, **sizes, **sampling, generator=torch.Generator().manual_seed(request.seed)).frames
    return np.rint(255 * frames[0]).astype(np.uint8)


def run(machine: Machine) -> None:
    layers, workspace = 30 if machine.is_gpu else 2, Workspace()
    with tempfile.TemporaryDirectory() as folder:
        stock_pipeline(layers).save_pretrained(Path(folder))
        pipeline = WanPipeline.from_pretrained(folder, dtype=machine.dtype).to(machine.device)
        (adapter,) = find_adapters([folder], {})
        model, offer = adapter.load(machine.device, machine.dtype, workspace), adapter.describe().video
    pipeline.set_progress_bar_config(disable=True)
    accelerate(model.networks, machine.device, workspace, Settings())
    for width, height, frames, steps in ON_GPU if machine.is_gpu else ON_CPU:
        asked = {"size": f"{width}x{height}", "num_frames": frames, "num_inference_steps": steps, "seed": 0}
        request = resolve(VideoParameters(prompt="a cat walks on the grass", **asked), "wan", offer, 16, None)
        sides = {"ours": partial(ours, model, request), "WanPipeline": partial(theirs, pipeline, request)}
        agree(sides["ours"](), sides["WanPipeline"](), machine)
        seconds, title = (
            machine.alternate(sides),
            f"Wan, {layers} layers, {frames} frames of {width}x{height}, {steps} steps",
        )
        report(title, seconds, counted(sides["ours"])[1], machine)
