"""LoRAs as trainers write them give diffusers' frames, with the weights changed by plain arithmetic."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.tiny_wan import save_pipeline
from tests.support.servers import Server
from tests.support.videos import SMALL, frames_of, post
from tests.support.wan_files import assert_same_frames, stock

RANK = 4
# By Wan's name, that of diffusers.
LAYERS = {
    "blocks.0.self_attn.q": "blocks.0.attn1.to_q",
    "blocks.1.cross_attn.o": "blocks.1.attn2.to_out.0",
    "blocks.1.ffn.2": "blocks.1.ffn.net.2",
}
DIFFERENCES = {
    "patch_embedding.diff": "patch_embedding.weight",
    "head.head.diff": "proj_out.weight",
    "blocks.0.self_attn.q.diff_b": "blocks.0.attn1.to_q.bias",
    "blocks.0.self_attn.v.diff_b": "blocks.0.attn1.to_v.bias",
    "blocks.0.self_attn.norm_q.diff": "blocks.0.attn1.norm_q.weight",
    "blocks.1.norm3.diff_b": "blocks.1.norm2.bias",
    "time_projection.1.diff_b": "condition_embedder.time_proj.bias",
    "blocks.0.diff_m": "blocks.0.scale_shift_table",
    "head.modulation.diff": "scale_shift_table",
}


@pytest.fixture(scope="module", params=[[], ["--offload", "layers"]], ids=["resident", "offloaded"])
def wan(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    pipeline = save_pipeline("t2v", folder / "wan")
    (folder / "loras").mkdir()
    with Server(folder / "wan", "--lora-dir", folder / "loras", *request.param) as server:
        server.pipeline = pipeline
        server.loras = folder / "loras"
        yield server


def noise(*shape):
    return 0.2 * torch.randn(shape)


def pairs(wan, key, down="lora_A.weight", up="lora_B.weight", alpha=None):
    """A file's tensors, and what they add to each of diffusers' parameters. `key` takes Wan's name of a layer."""
    torch.manual_seed(1)
    tensors, added = {}, {}
    for native, name in LAYERS.items():
        outputs, inputs = wan.pipeline.transformer.get_parameter(f"{name}.weight").shape
        a, b = noise(RANK, inputs), noise(outputs, RANK)
        tensors |= {f"{key(native)}.{down}": a, f"{key(native)}.{up}": b}
        if alpha:
            tensors[f"{key(native)}.alpha"] = torch.tensor(alpha)
        added[f"{name}.weight"] = (alpha or RANK) / RANK * b @ a
    return tensors, added


def check(wan, lora, added, strength=1):
    changed = copy.deepcopy(wan.pipeline)
    for name, delta in added.items():
        changed.transformer.get_parameter(name).add_(strength * delta)
    plain = frames_of(wan, **SMALL, output_type="float")
    expected = stock(changed)[0]
    assert np.abs(expected - plain).max() > 5 / 255
    assert_same_frames(frames_of(wan, **SMALL, lora=lora), expected)
    np.testing.assert_array_equal(frames_of(wan, **SMALL, output_type="float"), plain)


def saved(wan, tensors):
    name = f"lora-{len(list(wan.loras.iterdir()))}.safetensors"
    save_file(tensors, wan.loras / name)
    return name


KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": 2.0}


@pytest.mark.parametrize(
    ("key", "form"),
    [
        (str, {"down": "lora_A.default.weight", "up": "lora_B.default.weight"}),
        (lambda name: f"lora_unet_{name.replace('.', '_')}", KOHYA),
        (lambda name: f"diffusion_model.{name}", KOHYA),
        (lambda name: f"pipe.dit.{name}", {}),
        (lambda name: f"transformer.{LAYERS[name]}", {"alpha": 8}),
    ],
    ids=["DiffSynth", "musubi", "ComfyUI", "wrapped", "diffusers"],
)
def test_each_trainers_names(wan, key, form):
    tensors, added = pairs(wan, key, **form)
    check(wan, {"path": saved(wan, tensors), "scale": 1.5}, added, 1.5)


def test_whole_differences_are_applied_and_undone(wan):
    tensors, added = pairs(wan, lambda name: f"diffusion_model.{name}", **KOHYA)
    for native, name in DIFFERENCES.items():
        added[name] = noise(*wan.pipeline.transformer.get_parameter(name).shape)
        tensors[f"diffusion_model.{native}"] = added[name]
    check(wan, {"path": saved(wan, tensors), "scale": 0.7}, added, 0.7)


def test_a_pair_on_the_patch_embedding(wan):
    down, up = noise(RANK, 16, 1, 2, 2), noise(64, RANK, 1, 1, 1)
    tensors = {"patch_embedding.lora_A.weight": down, "patch_embedding.lora_B.weight": up}
    check(
        wan,
        {"path": saved(wan, tensors)},
        {"patch_embedding.weight": torch.einsum("or,ritxy->oitxy", up.flatten(1), down)},
    )


def test_image_attention_is_skipped_on_a_text_model_with_a_log_line(wan):
    tensors, added = pairs(wan, str)
    tensors |= {"blocks.0.cross_attn.k_img.lora_A.weight": noise(RANK, 64), "img_emb.proj.0.diff_b": noise(8)}
    tensors |= {"lora_unet_blocks_0_cross_attn_v_img.lora_up.weight": noise(64, RANK)}
    check(wan, {"path": saved(wan, tensors)}, added)
    assert "skipping 3 tensors, such as 'blocks.0.cross_attn.k_img.lora_A.weight'" in wan.log


def test_a_peft_folder_by_its_absolute_path_as_vllm_omni_names_it(wan):
    from peft import LoraConfig, get_peft_model

    settings = {
        "r": RANK,
        "lora_alpha": 12,
        "alpha_pattern": {"to_v": 2},
        "use_rslora": True,
        "init_lora_weights": False,
    }
    trained = get_peft_model(
        copy.deepcopy(wan.pipeline.transformer), LoraConfig(target_modules=["to_q", "to_v"], **settings)
    )
    trained.save_pretrained(wan.loras / "peft")
    merged = trained.merge_and_unload().state_dict()
    added = {name: merged[name] - each for name, each in wan.pipeline.transformer.state_dict().items()}
    check(wan, {"name": "style", "local_path": str(wan.loras / "peft"), "scale": 0.5, "int_id": 7}, added, 0.5)

    config = wan.loras / "peft/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    assert "trained on changed weights" in post(wan, **SMALL, lora={"path": "peft"}).text


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("blocks.0.self_attn.q.dora_scale", (64, 1), "is a DoRA"),
        ("blocks.0.self_attn.q.lora_magnitude_vector.weight", (64,), "is a DoRA"),
        ("blocks.0.self_attn.k.lokr_w1", (2, 2), "no place"),
        ("blocks.7.self_attn.q.diff_b", (64,), "no place"),
        ("blocks.0.self_attn.k.lora_A.weight", (RANK, 64), "no whole pair"),
        ("blocks.0.self_attn.k.alpha", (), "no whole pair"),
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", (RANK, 64), "no place"),
        ("patch_embedding.diff", (64, 36, 1, 2, 2), "other sizes"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(wan, name, shape, problem):
    tensors, _ = pairs(wan, str)
    error = post(wan, **SMALL, lora={"path": saved(wan, tensors | {name: noise(*shape)})}).json()["error"]
    assert problem in error["message"] and name in error["message"]


def test_what_diffusers_converters_would_leave_out_is_refused_by_name(studio):
    def answer(tensors):
        save_file(tensors, studio.folder / "loras/kohya.safetensors")
        request = {
            "model": "flux",
            "prompt": "a fox",
            "size": "64x48",
            "num_inference_steps": 1,
            "lora": {"path": "kohya"},
        }
        return studio.http.post("/v1/images/generations", json=request)

    weights = load_file(studio.folder / "flux/transformer/diffusion_pytorch_model.safetensors")
    width = len(weights["transformer_blocks.0.attn.to_out.0.weight"])
    layer = "lora_unet_double_blocks_0_img_attn_proj"
    tensors = {f"{layer}.lora_down.weight": noise(2, width), f"{layer}.lora_up.weight": noise(width, 2)}
    tensors[f"{layer}.alpha"] = torch.tensor(1.0)
    assert answer(tensors | {f"{layer}.diff_b": torch.zeros(width)}).is_success
    for name in (f"{layer}.diff_b", f"{layer}.dora_scale", "lora_te1_text_projection.lora_up.weight"):
        assert name in answer(tensors | {name: noise(width)}).json()["error"]["message"]


def test_a_peft_folder_for_a_stock_pipeline(studio):
    def picture(path):
        request = {"model": "flux", "prompt": "a", "size": "64x48", "num_inference_steps": 2, "seed": 1, "lora": path}
        return studio.http.post("/v1/images/generations", json=request).raise_for_status().json()["data"]

    tensors = load_file(studio.folder / "loras/flux/a.safetensors")
    rank = next(len(each) for name, each in tensors.items() if "lora_A" in name)
    (folder := studio.folder / "loras/peft").mkdir()
    save_file(
        {name.replace("transformer.", "base_model.model.", 1): each for name, each in tensors.items()},
        folder / "adapter_model.safetensors",
    )
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
    assert picture({"path": "peft"}) == picture({"path": "flux/a", "scale": 2}) != picture({"path": "flux/a"})


def test_sglangs_route_for_the_model(studio):
    def described(**query):
        reply = studio.http.get("/models", params=query).json()
        return reply["model_path"], reply["task_type"]

    assert described() == ("flux", "T2I")
    assert [described(model=name)[1] for name in ("klein", "wan-a14b", "tabletop")] == ["TI2I", "T2V", "TI2V"]
