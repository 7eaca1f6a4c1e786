"""Every tensor of a checkpoint is used, or known to be harmless, or the load is refused with its name."""

import json
import shutil
import struct

import psutil
import pytest
import torch
from safetensors.torch import save_file

from testkit.tiny_wan import save_pipeline
from tests.support.servers import Server
from tests.support.videos import SMALL, frames_of, post
from tests.support.wan_files import as_fp8, assert_same_frames, edit_json, edit_weights, native_transformer, stock
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.checkpoint import Weights
from worldsvc.protocol.errors import StartupError
from worldsvc.repository import Repository
from worldsvc.sdk.wan import WAN_21_VAE, WanVae
from worldsvc.worker.models.discovery import find_adapters

CPU = torch.device("cpu")
QUICK = {"prompt": "a fox", "size": "64x48", "num_inference_steps": 2, "seed": 1}


def load(folder, **options):
    return find_adapters([str(folder)], options)[0].load(CPU, torch.float32, Workspace())


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    save_pipeline("i2v", folder)
    return folder


@pytest.mark.parametrize(
    ("model", "network"),
    [
        *(("wan", each) for each in ("transformer", "vae", "text_encoder", "image_encoder")),
        *(("flux", each) for each in ("transformer", "vae", "text_encoder", "text_encoder_2")),
    ],
)
def test_a_tensor_too_many_or_too_few_is_named(wan, studio, tmp_path, model, network):
    source = wan if model == "wan" else studio.folder / model
    extra = shutil.copytree(source, tmp_path / "extra")
    edit_weights(extra / network, lambda tensors: tensors | {"adapter.gain": torch.ones(3)})
    with pytest.raises(StartupError, match=r"adapter\.gain .* has no place"):
        load(extra)
    short = shutil.copytree(source, tmp_path / "short")
    edit_weights(short / network, lambda tensors: {name: each for name, each in tensors.items() if ".0." not in name})
    with pytest.raises(StartupError, match=r"lacks the tensor \S*\.0\."):
        load(short)


def test_so_it_is_for_the_built_in_model(tmp_path):
    folder = shutil.copytree(TabletopAdapter.built_in, tmp_path / "encoder")
    edit_weights(folder, lambda tensors: tensors | {"adapter.gain": torch.ones(3)})
    with pytest.raises(StartupError, match=r"adapter\.gain"):
        load(folder)


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({"proj_out.weight_scale": torch.ones(2, 2)}, "proj_out.weight_scale .* one for each row"),
        ({"proj_out.weight_scale_inv": torch.ones(1)}, "proj_out.weight_scale_inv .* no place"),
        ({"nowhere.scale_weight": torch.ones(1)}, "nowhere.scale_weight .* no place"),
        ({"proj_out.bias": torch.ones(64, dtype=torch.int8)}, "proj_out.bias .* holds integers"),
        (
            {"proj_out.weight": torch.ones(64, 64, dtype=torch.int8), "proj_out.weight_scale": torch.ones(64, 1)},
            "proj_out.weight_scale .* scales integers",
        ),
        ({"blocks.0.to_gate_compress.weight": torch.ones(2)}, "to_gate_compress.* --option attention=dense"),
    ],
    ids=range(6),
)
def test_a_format_that_is_not_known_is_refused(wan, tmp_path, tensors, problem):
    folder = shutil.copytree(wan, tmp_path / "wan")
    edit_weights(folder / "transformer", lambda stored: stored | tensors)
    with pytest.raises(StartupError, match=problem):
        load(folder)
    if "dense" in problem:
        assert load(folder, attention="dense").networks.transformer


def test_shards_win_over_a_stale_whole_file_as_in_diffusers(tmp_path):
    transformer = save_pipeline("t2v", tmp_path).transformer
    transformer.save_pretrained(tmp_path / "whole")
    transformer.proj_out.weight.data.add_(1)
    transformer.save_pretrained(tmp_path / "transformer", max_shard_size="200KB")
    shutil.copy(tmp_path / "whole/diffusion_pytorch_model.safetensors", tmp_path / "transformer")
    expected = type(transformer).from_pretrained(tmp_path / "transformer").proj_out.weight
    assert torch.equal(load(tmp_path).networks.transformer.head.head.weight, expected) and expected.mean() > 0.9


def test_one_expert_cannot_be_replaced_by_a_file_with_other_inputs(tmp_path):
    save_pipeline("a14b-i2v", tmp_path / "base")
    for_text = save_pipeline("t2v", tmp_path / "t2v").transformer
    save_file(native_transformer(for_text, tmp_path / "t2v"), tmp_path / "t2v.safetensors")
    with pytest.raises(StartupError, match="takes other inputs"):
        load(tmp_path / "t2v.safetensors", base_model=str(tmp_path / "base"), replaces="transformer_2")


def test_our_names_for_wans_own_files_are_those_that_diffusers_converts(wan):
    """The other tests write such files under our names."""
    from diffusers.loaders import single_file_utils

    ours = find_adapters([str(wan)], {})[0].outline()
    cases = [
        (single_file_utils.convert_wan_transformer_to_diffusers, ours.transformer, str, ours.transformer.diffusers_name)
    ]
    with torch.device("meta"):
        released = WanVae(WAN_21_VAE)
    names = (released.config.native_name, released.config.diffusers_name)
    cases.append((single_file_utils.convert_wan_vae_to_diffusers, released, *names))
    for convert, network, native_name, diffusers_name in cases:
        parameters = dict(network.named_parameters())
        converted = convert({native_name(name): each for name, each in parameters.items()})
        assert all(converted[diffusers_name(name)] is each for name, each in parameters.items())


def test_a_model_for_a_last_frame_is_refused(wan, tmp_path):
    folder = shutil.copytree(wan, tmp_path / "wan")
    edit_json(folder / "transformer/config.json", pos_embed_seq_len=34)
    with pytest.raises(StartupError, match="needs a last frame"):
        load(folder)


@pytest.mark.parametrize("scale_name", ["scale_weight", "weight_scale"])
def test_a_stock_pipelines_fp8_weights_are_their_codes_times_their_scales(studio, tmp_path, scale_name):
    folder = shutil.copytree(studio.folder / "flux", tmp_path / "flux")
    expected = {}

    def quantise(network, tensors):
        stored, expected[network] = as_fp8(tensors, scale_name)
        return stored

    for network in ("transformer", "text_encoder_2"):
        edit_weights(folder / network, lambda tensors, network=network: quantise(network, tensors))
    edit_json(folder / "transformer/config.json", quantization_config=None)
    networks = load(folder).networks
    for network, meant in expected.items():
        loaded = networks[network].state_dict()
        torch.testing.assert_close({name: loaded[name] for name in meant}, meant, rtol=0, atol=0)


def test_a_file_larger_than_the_hosts_memory_opens(tmp_path):
    """It is a sparse file, and takes no room."""
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = {
        "small": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "huge": {"dtype": "U8", "shape": [size], "data_offsets": [8, 8 + size]},
    }
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + struct.pack("<2f", 3, 4))
        file.truncate(file.tell() + size)
    weights = Weights.open(Repository(tmp_path), "model.safetensors")
    assert (weights.shape("huge"), weights["small"].read(CPU).tolist()) == ((size,), [3, 4])
    (tmp_path / "model.safetensors").unlink()


def test_an_overflow_fails_its_job_and_not_the_next(studio, tmp_path):
    def overflowing(source, network, layer):
        folder = shutil.copytree(source, tmp_path / f"{source.name}-{network}")
        edit_weights(folder / network, lambda tensors: tensors | {layer: tensors[layer] * 3e38 * 1e4})
        return folder

    pipeline = save_pipeline("t2v", tmp_path / "wan")
    broken = [
        overflowing(tmp_path / "wan", "transformer", "blocks.0.ffn.net.2.weight"),
        overflowing(tmp_path / "wan", "vae", "decoder.conv_in.weight"),
    ]
    image_model = overflowing(studio.folder / "flux", "vae", "decoder.conv_in.weight")
    with Server(tmp_path / "wan", *broken, image_model) as server:
        for folder, cause in zip(broken, ("not finite after step 1", "not finite"), strict=True):
            answer = post(server, "/v1/videos/sync", model=folder.name, **SMALL)
            assert (answer.status_code, cause in answer.text) == (422, True)
        answer = server.http.post("/v1/images/generations", json=QUICK)
        assert (answer.status_code, "not finite" in answer.text) == (422, True)
        assert_same_frames(frames_of(server, model="wan", **SMALL), stock(pipeline)[0])
