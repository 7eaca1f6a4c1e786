"""Wan pipelines that diffusers saved give diffusers' own frames, through the REST route."""

import io
import json

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler, WanImageToVideoPipeline

from testkit.tiny_wan import VARIANTS, save_pipeline
from tests.support.servers import Server, until, worldsvc
from tests.support.videos import SMALL, as_file, frames_of, photo, post
from tests.support.wan_files import assert_same_frames, edit_json, stock
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.protocol.errors import StartupError
from worldsvc.worker.models.discovery import find_adapters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wan")


@pytest.fixture(scope="module")
def pipelines(folder):
    return {variant: save_pipeline(variant, folder / variant) for variant in VARIANTS}


@pytest.fixture(scope="module")
def wan(folder, pipelines):
    with Server(*(folder / variant for variant in VARIANTS)) as server:
        yield server


@pytest.mark.parametrize(
    ("variant", "arguments"),
    [
        ("t2v", {}),
        ("t2v", {"guidance_scale": 1.0, "num_inference_steps": 1, "num_frames": 1}),
        ("t2v", {"negative_prompt": "blurry", "guidance_scale": 7.5, "num_inference_steps": 9, "num_frames": 16}),
        ("euler", {}),
        ("ti2v", {}),
        ("a14b", {"guidance_scale": 4.0, "guidance_scale_2": 2.0}),
        ("a14b", {"guidance_scale": 3.0}),
    ],
)
def test_text_to_video(wan, pipelines, variant, arguments):
    assert_same_frames(frames_of(wan, model=variant, **SMALL | arguments), stock(pipelines[variant], **arguments)[0])


@pytest.mark.parametrize("variant", ["i2v", "ti2v", "a14b-i2v"])
def test_image_to_video(wan, pipelines, variant):
    pipeline = pipelines[variant]
    if variant == "ti2v":
        pipeline = WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
    assert_same_frames(frames_of(wan, as_file(photo()), model=variant, **SMALL), stock(pipeline, image=photo())[0])


def test_flow_shift_and_the_expert_boundary(wan, pipelines):
    pipeline = pipelines["a14b"]
    scheduler = UniPCMultistepScheduler.from_config(pipeline.scheduler.config, flow_shift=8.0)
    changed = type(pipeline)(**pipeline.components | {"scheduler": scheduler}, boundary_ratio=0.98)
    assert_same_frames(frames_of(wan, model="a14b", flow_shift=8, boundary_ratio=0.98, **SMALL), stock(changed)[0])


def test_several_outputs(wan, pipelines):
    job = post(wan, num_outputs_per_prompt=2, output_format="npy", **SMALL).json()
    until(lambda: wan.http.get(f"/v1/videos/{job['id']}").json()["status"] == "completed")
    for index, expected in enumerate(stock(pipelines["t2v"], num_videos_per_prompt=2)):
        content = wan.http.get(f"/v1/videos/{job['id']}/content", params={"index": index}).content
        assert_same_frames(np.load(io.BytesIO(content)), expected)


def test_fastwan_follows_its_published_schedule(wan, pipelines):
    """Timesteps 1000, 757 and 522, each at the nearest level of the table for shift 8, and no guidance."""
    pipeline = pipelines["fastwan"]
    table = FlowMatchEulerDiscreteScheduler(shift=8.0)
    text, _ = pipeline.encode_prompt(SMALL["prompt"], do_classifier_free_guidance=False, max_sequence_length=512)
    generator = torch.Generator().manual_seed(SMALL["seed"])
    clean = None
    for timestep in (1000, 757, 522):
        sigma = table.sigmas[(table.timesteps - timestep).abs().argmin()]
        if clean is None:
            sample = torch.randn(1, 16, 3, 4, 8, generator=generator)
        else:
            sample = (1 - sigma) * clean + sigma * torch.randn(1, 3, 16, 4, 8, generator=generator).transpose(1, 2)
        clean = sample - sigma * pipeline.transformer(sample, torch.tensor([timestep]), text).sample
    mean, std = (torch.tensor(pipeline.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    expected = pipeline.video_processor.postprocess_video(pipeline.vae.decode(clean * std + mean).sample)[0]
    assert_same_frames(frames_of(wan, model="fastwan", **SMALL | {"num_inference_steps": 3}), expected)
    assert post(wan, model="fastwan", **SMALL).json()["error"]["param"] == "num_inference_steps"


def test_float_output_equals_diffusers_and_agrees_with_the_reduced_frames(wan, pipelines):
    replies = [
        post(wan, "/v1/videos/sync", output_format="npy", output_type=kind, **SMALL) for kind in ("float", "uint8")
    ]
    assert [json.loads(each.headers["x-performance"])["transport_dtype"] for each in replies] == ["float32", "uint8"]
    floats, levels = (np.load(io.BytesIO(each.content)) for each in replies)
    assert (floats.dtype, levels.dtype) == (np.float32, np.uint8)
    np.testing.assert_allclose(floats, stock(pipelines["t2v"])[0], rtol=0, atol=1e-4)
    np.testing.assert_array_equal((floats * 255).round(), levels)


@pytest.mark.slow
def test_generate_gives_the_same_frames_with_the_reduction_on_and_off(folder, pipelines, tmp_path):
    arguments = [
        folder / "t2v",
        "--prompt",
        SMALL["prompt"],
        "--size",
        "64X32",
        "--frames",
        9,
        "--steps",
        4,
        "--seed",
        3,
    ]
    arguments += ["--perf-log", tmp_path / "log"]
    for name in ("device-reduction", "no-device-reduction"):
        result = worldsvc(
            "generate", *arguments, f"--{name}", "--dtype", "bfloat16", "--output", tmp_path / f"{name}.npy"
        )
        assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(each["transport_dtype"], len(each["steps"])) for each in records] == [("uint8", 4), ("bfloat16", 4)]
    np.testing.assert_array_equal(*(np.load(file) for file in tmp_path.glob("*.npy")), strict=True)
    assert worldsvc("generate", *arguments, "--output", tmp_path / "exact.npy").returncode == 0
    assert_same_frames(np.load(tmp_path / "exact.npy"), stock(pipelines["t2v"])[0])


@pytest.mark.parametrize(
    ("fields", "image", "parameter"),
    [
        ({"model": "t2v"}, as_file(photo()), "input_reference"),
        ({"model": "i2v"}, None, "input_reference"),
        ({"guidance_scale_2": 2}, None, "guidance_scale_2"),
        ({"size": "8x8"}, None, "size"),
        ({"size": "4096x4096"}, None, "size"),
        ({"size": None, "height": 5}, None, "height"),
    ],
    ids=range(6),
)
def test_what_a_model_cannot_do_is_refused_by_name(wan, fields, image, parameter):
    response = post(wan, image=image, **SMALL | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, parameter)


def test_defaults_are_diffusers_and_adjustments_are_reported(wan):
    jobs = [post(wan, prompt="a", **fields).json() for fields in ({}, {"seconds": "1", "size": "70x40"})]
    for job in jobs:
        wan.http.delete(f"/v1/videos/{job['id']}")
    keys = ("size", "num_frames", "fps", "num_inference_steps", "guidance_scale", "flow_shift", "adjustments")
    assert [jobs[0][key] for key in keys] == ["832x480", 81, 16, 50, 5, 3, []]
    assert (jobs[1]["size"], jobs[1]["num_frames"], len(jobs[1]["adjustments"])) == ("64x32", 17, 2)


def test_a_scheduler_that_diffusers_cannot_run_either_stops_start_up(tmp_path):
    save_pipeline("euler", tmp_path)
    edit_json(tmp_path / "scheduler/scheduler_config.json", use_dynamic_shifting=True)
    with pytest.raises(StartupError, match=r"FlowMatchEulerDiscreteScheduler cannot run: .*mu"):
        find_adapters([str(tmp_path)], {})[0].load(torch.device("cpu"), torch.float32, Workspace())
