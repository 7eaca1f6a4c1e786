import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.hub import hub
from tests.support.servers import Server, worldsvc
from tests.support.videos import SMALL, frames_of
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.lora.merging import Loras
from worldsvc.diffusion.weights.offload import Offload
from worldsvc.protocol import images
from worldsvc.protocol.loras import LoraUse
from worldsvc.sdk.adapter import Output, Timing
from worldsvc.slices import finish
from worldsvc.worker.models.discovery import find_adapters

QUICK = {"prompt": "a fox", "size": "64x48", "num_inference_steps": 2, "seed": 1}
CPU = torch.device("cpu")


def picture(server, **fields):
    return server.http.post("/v1/images/generations", json=QUICK | fields).raise_for_status().json()["data"]


def call(server, route, **fields):
    return server.http.post(f"/v1/{route}", json=fields)


def test_setting_listing_merging_and_unmerging(studio):
    def with_(**scales):
        return picture(studio, lora=[{"path": f"flux/{name}", "scale": scale} for name, scale in scales.items()])

    def after(route, **fields):
        assert call(studio, route, **fields).json()["status"] == "ok"
        return picture(studio)

    plain = with_()
    a = with_(a=1)
    both = with_(a=0.5, b=2)
    assert plain != a != both
    assert after("set_lora", lora_nickname="style", lora_path="flux/a.safetensors") == a
    assert picture(studio, lora=[]) == plain
    assert after("set_lora", lora_nickname=["style", "x"], lora_path=[None, "flux/b"], strength=[0.5, 2]) == both
    listed = studio.http.get("/v1/list_loras").json()
    assert listed["loaded_adapters"] == [
        {"nickname": "style", "path": "flux/a.safetensors"},
        {"nickname": "x", "path": "flux/b"},
    ]
    assert [listed["active"]["transformer"][0][key] for key in ("nicknames", "strengths", "merged")] == [
        ["style", "x"],
        [0.5, 2],
        True,
    ]
    assert after("unmerge_lora_weights") == plain
    assert picture(studio, lora={"name": "style"}) == a
    assert after("merge_lora_weights") == both
    assert after("set_lora", lora_nickname="style", lora_path="flux/b") == with_(b=1)
    assert after("merge_lora_weights", strength=0) == plain


def test_each_expert_has_its_own(studio):
    def video(**fields):
        return frames_of(studio, **SMALL | {"model": "wan-a14b"} | fields)

    uses = [{"path": "wan-a14b/a", "target": "transformer"}, {"path": "wan-a14b/b", "target": "transformer_2"}]
    for use in uses:
        fields = {"lora_nickname": use["path"], "lora_path": use["path"], "target": use["target"]}
        assert call(studio, "set_lora", model="wan-a14b", **fields).is_success
    np.testing.assert_array_equal(video(), video(lora=uses))
    call(studio, "unmerge_lora_weights", model="wan-a14b", target="transformer")
    np.testing.assert_array_equal(video(), video(lora=uses[1]))
    assert not np.array_equal(video(), video(lora=uses))
    call(studio, "unmerge_lora_weights", model="wan-a14b")


def test_a_lora_that_cannot_be_used_is_refused_with_the_reason(studio, tmp_path):
    loras = studio.folder / "loras"
    good = load_file(studio.folder / "loras/flux/a.safetensors")
    save_file(good, tmp_path / "outside.safetensors")
    (loras / "link.safetensors").symlink_to(tmp_path / "outside.safetensors")
    (loras / "junk.safetensors").write_text("junk")
    (loras / "pickle.pt").write_text("junk")
    save_file({name: torch.cat([each, each], 1) for name, each in good.items()}, loras / "wide.safetensors")
    save_file(good | {"transformer.nowhere.lora_A.weight": torch.zeros(1, 1)}, loras / "part.safetensors")
    problems = {
        "wan-a14b/a": "fits no layer",
        "wide": "for another model",
        "part": "fits only in part",
        "junk": "cannot be read",
        "pickle.pt": "not a .safetensors",
        "absent": "not in --lora-dir",
        "a\0b": "not in --lora-dir",
        **dict.fromkeys(["../flux/vae/diffusion_pytorch_model", "link", str(tmp_path / "outside")], "stay inside"),
    }
    for path, problem in problems.items():
        by_route = call(studio, "set_lora", lora_nickname="bad", lora_path=path)
        by_request = call(studio, "images/generations", **QUICK, lora={"path": path})
        assert (by_route.status_code, by_request.status_code) == (400, 400), path
        assert problem in by_route.json()["detail"] and problem in by_request.json()["error"]["message"]
    assert "bad" not in studio.http.get("/v1/list_loras").text
    for fields, problem in [
        ({"model": "tabletop"}, "sessions' weights must never change"),
        ({"target": "transformer_2"}, "has no transformer_2"),
        ({"strength": [1, 2]}, "one for each"),
    ]:
        assert problem in call(studio, "set_lora", lora_nickname="x", lora_path="flux/a", **fields).json()["detail"]


@pytest.mark.slow
def test_start_up_and_the_hub_which_is_for_the_administrator(studio, tmp_path):
    (tmp_path / "hub/someone/style").mkdir(parents=True)
    shutil.copy(
        studio.folder / "loras/flux/b.safetensors", tmp_path / "hub/someone/style/pytorch_lora_weights.safetensors"
    )
    flags = [studio.folder / "flux", "--lora-dir", studio.folder / "loras"]
    with hub(tmp_path / "hub") as (address, downloads):
        variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "cache")}
        with Server(*flags, "--lora", "flux/a:0.5", "--admin-key", "boss", **variables) as server:
            assert picture(server) == picture(studio, lora={"path": "flux/a", "scale": 0.5})
            fields = {"lora_nickname": "style", "lora_path": "someone/style"}
            assert (call(server, "set_lora", **fields).status_code, downloads) == (403, [])
            server.http.headers["Authorization"] = "Bearer boss"
            assert call(server, "set_lora", **fields).is_success
            server.kill_worker()
            assert picture(server) == picture(studio, lora={"path": "flux/b"})
    failed = worldsvc("serve", "--port", 0, *flags, "--lora", "wan-a14b/a")
    assert (failed.returncode, failed.stderr.splitlines()[-1]) == (
        1,
        "worldsvc: --lora: 'a' fits no layer of this model",
    )


@pytest.mark.parametrize("offloads", [False, True])
def test_going_back_restores_bfloat16_weights_bit_for_bit(studio, tmp_path, offloads):
    def make():
        request = images.resolve(images.ImageParameters(**QUICK), "flux", adapter.describe().image, [])
        return next(each.array for each in model.make_images(request, [], Timing()) if isinstance(each, Output))

    (adapter,) = find_adapters([str(studio.folder / "flux")], {})
    offload = Offload("layers", 1, CPU, None)
    with offload.loading() if offloads else torch.no_grad():
        model = adapter.load(CPU, torch.bfloat16, Workspace())
    before = {name: each.clone() for name, each in model.networks.state_dict().items()}
    plain = make()
    a, b = (
        LoraUse(name=n, file=str(studio.folder / f"loras/flux/{n}.safetensors"), strength=1, target="all") for n in "ab"
    )
    for uses in ([a], [a, b], [b]):
        finish(model.loras.merge(uses))
        assert not np.array_equal(make(), plain)
    next(model.loras.merge([a]))  # A job that is cancelled in mid-merge.
    finish(model.loras.merge([]))
    offload.release()
    torch.testing.assert_close(model.networks.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_array_equal(make(), plain)


def test_trainers_formats_and_alphas_give_the_same_weights(studio):
    folder = studio.folder / "loras"
    ours = {n: t for n, t in load_file(folder / "wan-a14b/a.safetensors").items() if "attn1.to_q" in n}
    native = {
        n.replace("transformer.", "diffusion_model.").replace("attn1.to_q", "self_attn.q"): t for n, t in ours.items()
    }
    with_alpha = {n.replace("lora_A", "lora_down").replace("lora_B", "lora_up"): t for n, t in native.items()}
    with_alpha |= {n.replace("lora_A.weight", "alpha"): torch.tensor(2.0) for n in native if "lora_A" in n}
    save_file(ours, folder / "plain.safetensors")
    save_file(native, folder / "native.safetensors")
    save_file(with_alpha, folder / "alpha.safetensors")
    settings = json.dumps({"transformer.r": 4, "transformer.lora_alpha": 2})
    save_file(ours, folder / "peft.safetensors", {"format": "pt", "lora_adapter_metadata": settings})
    uses = [{"path": "plain", "scale": 2}, {"path": "native", "scale": 2}, {"path": "plain", "alpha": 8}]
    uses += [{"path": "alpha", "scale": 4}, {"path": "peft", "scale": 4}, {"path": "alpha", "alpha": 8}]
    uses += [{"path": "plain", "scale": 4}]
    first, *same, other = (
        frames_of(studio, **SMALL | {"model": "wan-a14b", "lora": use, "output_type": "float"}) for use in uses
    )
    assert max(np.abs(first - each).max() for each in same) < 1e-5 < 1e-3 < np.abs(first - other).max()


def added(folder, loader, layers, tensors, *targets):
    """What a file adds to each of these layers, which are given by network and name."""
    save_file(tensors, folder / "lora.safetensors")
    networks = {network: torch.nn.Module() for network in layers}
    weights = []
    for network, name in layers.items():
        layer = torch.nn.Linear(4, 4).requires_grad_(False)
        networks[network]._modules[name] = layer  # `add_module` refuses a name with dots.
        weights.append(layer.weight.zero_())
    file = str(folder / "lora.safetensors")
    finish(
        Loras(networks, loader).merge([LoraUse(name="lora", file=file, strength=1, target=each) for each in targets])
    )
    return [float(each.mean()) for each in weights]


@pytest.mark.parametrize(
    ("targets", "expected"), [(["all"], [2, 6]), (["transformer", "transformer_2"], [2, 6]), (["transformer"], [2, 0])]
)
def test_a_file_for_both_experts_gives_each_its_own(tmp_path, targets, expected):
    layers = dict.fromkeys(["transformer", "transformer_2"], "blocks.0.attn1.to_q")
    tensors = {}
    for value, (network, name) in zip((1.0, 3.0), layers.items(), strict=True):
        tensors[f"{network}.{name}.lora_A.weight"] = torch.ones(2, 4)
        tensors[f"{network}.{name}.lora_B.weight"] = torch.full((4, 2), value)
    assert added(tmp_path, "WanLoraLoaderMixin", layers, tensors, *targets) == expected


def test_kohyas_names_for_clip_are_found(tmp_path):
    layers = {"transformer": "transformer_blocks.0.attn.to_out.0", "text_encoder": "encoder.layers.0.self_attn.q_proj"}
    tensors = {}
    for name in ("lora_unet_double_blocks_0_img_attn_proj", "lora_te1_text_model_encoder_layers_0_self_attn_q_proj"):
        tensors |= {f"{name}.lora_down.weight": torch.ones(2, 4), f"{name}.lora_up.weight": torch.ones(4, 2)}
        tensors[f"{name}.alpha"] = torch.tensor(1.0)
    assert added(tmp_path, "FluxLoraLoaderMixin", layers, tensors, "all") == [1, 1]


def test_a_result_that_is_not_finite_is_an_error_and_not_a_black_image(studio):
    folder = studio.folder / "loras"
    broken = {name: each * torch.nan for name, each in load_file(folder / "flux/a.safetensors").items()}
    save_file(broken, folder / "broken.safetensors")
    answer = call(studio, "images/generations", **QUICK, lora={"path": "broken"})
    assert answer.status_code == 400 and "not finite" in answer.text
