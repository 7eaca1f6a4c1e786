"""Wan checkpoints as people have them give diffusers' frames for the same weights, through the REST route."""

import shutil

import diffusers
import pytest
from safetensors.torch import save_file
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModelWithProjection

from testkit.tiny_wan import save_pipeline
from tests.support.hub import hub
from tests.support.servers import Server
from tests.support.videos import SMALL, as_file, frames_of, photo
from tests.support.wan_files import (
    as_fp8,
    assert_same_frames,
    edit_json,
    edit_weights,
    native_transformer,
    stock,
    write_release,
)
from worldsvc.protocol.errors import StartupError
from worldsvc.worker.models.discovery import find_adapters

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
CASES = {}  # By the model's name: a function that writes it, and gives the pipeline that it must equal.


def case(*names):
    return lambda write: CASES.update(dict.fromkeys(names, write)) or write


def saved_with(folder, variant="t2v", **parts):
    pipeline = save_pipeline(variant, folder.with_suffix(".original"))
    config = {name: pipeline.config[name] for name in ("boundary_ratio", "expand_timesteps")}
    changed = type(pipeline)(**pipeline.components | config | parts)
    changed.set_progress_bar_config(disable=True)
    changed.save_pretrained(folder)
    return changed


@case("fp8-scale_weight", "fp8-weight_scale")
def fp8(folder):
    pipeline = save_pipeline("t2v", folder)
    scale_name = folder.name.removeprefix("fp8-")
    for name in ("transformer", "text_encoder"):
        network = getattr(pipeline, name)
        stored, meant = as_fp8(network.state_dict(), scale_name, by_row=scale_name == "weight_scale")
        network.load_state_dict(meant)
        edit_weights(folder / name, lambda _, stored=stored: stored)
    return pipeline


SCHEDULERS = {
    "dpm": lambda: diffusers.DPMSolverMultistepScheduler(**FLOW),
    "unipc-order-3": lambda: diffusers.UniPCMultistepScheduler(**FLOW, solver_order=3),
    "unipc-karras": lambda: diffusers.UniPCMultistepScheduler(**FLOW, use_karras_sigmas=True),
    "heun": lambda: diffusers.FlowMatchHeunDiscreteScheduler(shift=2.0),
    "euler-terminal": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0, shift_terminal=0.1),
    "euler-from-unipc": lambda: diffusers.FlowMatchEulerDiscreteScheduler.from_config(
        diffusers.UniPCMultistepScheduler(**FLOW).config, shift=8.0
    ),
}


@case(*SCHEDULERS)
def other_scheduler(folder):
    return saved_with(folder, scheduler=SCHEDULERS[folder.name]())


@case("torch-files", "variant")
def other_files(folder):
    pipeline = save_pipeline("t2v", folder.with_suffix(".original"))
    options = (
        {"variant": "fp16", "max_shard_size": "200KB"} if folder.name == "variant" else {"safe_serialization": False}
    )
    pipeline.save_pretrained(folder, **options)
    return pipeline


@case("stock-patch", "stock-no-norm", "stock-image-as-text")
def other_transformer(folder):
    changes = {
        "stock-patch": ("t2v", {"patch_size": (1, 1, 1)}),
        "stock-no-norm": ("t2v", {"cross_attn_norm": False}),
        "stock-image-as-text": ("i2v", {"added_kv_proj_dim": None}),
    }
    variant, change = changes[folder.name]
    config = save_pipeline(variant, folder.with_suffix(".original")).transformer.config
    settings = {name: value for name, value in config.items() if not name.startswith("_")}
    return saved_with(folder, variant, transformer=diffusers.WanTransformer3DModel(**settings | change).eval())


@case("stock-low-noise-only")
def one_expert(folder):
    return saved_with(folder, "a14b", transformer=None, boundary_ratio=1.0)


@case("release-t2v", "release-ti2v", "release-a14b", "release-a14b-i2v", "release-i2v")
def release(folder):
    variant = folder.name.removeprefix("release-")
    parts = {}
    if variant == "i2v":  # Wan's own CLIP files differ only in width and depth.
        sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 1}
        clip = CLIPVisionConfig(**sizes, image_size=224, patch_size=14, hidden_act="gelu")
        parts["image_encoder"] = CLIPVisionModelWithProjection(clip).eval()
        parts["image_processor"] = CLIPImageProcessorPil(size={"height": 224, "width": 224}, do_center_crop=False)
    if variant == "a14b-i2v":
        parts["boundary_ratio"] = 0.9
    if variant == "ti2v":
        parts["scheduler"] = diffusers.UniPCMultistepScheduler(**FLOW | {"flow_shift": 5.0})
    pipeline = saved_with(folder.with_suffix(".diffusers"), variant, **parts)
    model_type = {"a14b": "t2v", "a14b-i2v": "i2v"}.get(variant, variant)
    write_release(pipeline, folder.with_suffix(".diffusers"), folder, model_type)
    return pipeline


@case("bare.safetensors", "prefixed.safetensors")
def single_file(file):
    """It is deeper and wider than its base's transformer."""
    wider = save_pipeline("t2v", file.with_suffix(".diffusers"), heads=3, layers=3).transformer
    tensors = native_transformer(wider, file.with_suffix(".diffusers"))
    if file.stem == "prefixed":
        stored, meant = as_fp8(tensors, "scale_weight")
        tensors = {f"model.diffusion_model.{name}": each for name, each in stored.items()}
        ours = find_adapters([str(file.with_suffix(".diffusers"))], {})[0].outline().transformer
        wider.load_state_dict({ours.diffusers_name(name): each for name, each in meant.items()})
    save_file(tensors, file)
    return saved_with(file.with_suffix(".expected"), transformer=wider)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    pipelines = {name: write(folder / name) for name, write in CASES.items()}
    save_pipeline("t2v", folder / "base")
    with Server(*(folder / name for name in CASES), "--option", f"base_model={folder / 'base'}") as server:
        server.folder = folder
        yield server, pipelines


@pytest.mark.parametrize("name", CASES)
def test_it_gives_diffusers_frames(served, name):
    server, pipelines = served
    pipeline = pipelines[name]
    takes_image = isinstance(pipeline, diffusers.WanImageToVideoPipeline)
    frames = frames_of(
        server, as_file(photo()) if takes_image else None, model=name.removesuffix(".safetensors"), **SMALL
    )
    assert_same_frames(frames, stock(pipeline, **({"image": photo()} if takes_image else {}))[0])
    assert (f"{name} runs on diffusers' own pipeline" in server.log) == name.startswith("stock-")


def test_a_release_comes_from_the_hub(served, tmp_path):
    server, pipelines = served
    shutil.copytree(server.folder / "release-a14b", tmp_path / "hub/someone/wan")
    for config in (tmp_path / "hub").rglob("*_noise_model/config.json"):
        edit_json(config, dim=64, ffn_dim=128, num_layers=2)
    with hub(tmp_path / "hub") as (address, _):
        variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "cache")}
        with Server("someone/wan", **variables) as from_hub:
            assert_same_frames(frames_of(from_hub, **SMALL), stock(pipelines["release-a14b"])[0])


def test_one_file_replaces_the_expert_that_is_named(served):
    server, pipelines = served
    base = pipelines["release-a14b"]
    flags = ["--option", f"base_model={server.folder / 'release-a14b'}", "--option", "replaces=transformer_2"]
    changed = type(base)(
        **base.components | {"transformer_2": pipelines["bare.safetensors"].transformer}, boundary_ratio=0.875
    )
    with Server(server.folder / "bare.safetensors", *flags) as tuned:
        assert_same_frames(frames_of(tuned, **SMALL), stock(changed)[0])


@pytest.mark.parametrize(
    ("base", "problem"),
    [
        (None, "--option base_model="),
        ("release-a14b", "say which"),
        ("release-ti2v", "channels do not fit"),
        (".", "not a whole"),
    ],
)
def test_a_single_file_needs_a_base_that_fits(served, base, problem):
    folder = served[0].folder
    with pytest.raises(StartupError, match=problem):
        find_adapters([str(folder / "bare.safetensors")], {"base_model": str(folder / base)} if base else {})
