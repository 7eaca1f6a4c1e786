"""Finding, sizing and planning the releases of the Self-Forcing family and Matrix-Game."""

import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from testkit.dreamzero import released_shapes
from testkit.releases import GAME_FILES, MATRIX_GAME, SELF_FORCING, read, write_matrix_game, write_self_forcing
from tests.support.hub import hub, unreachable_hub
from tests.support.servers import Server, worldsvc
from worldsvc.diffusion import native
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import Stored
from worldsvc.protocol.errors import StartupError
from worldsvc.sdk import CheckpointFile, Weights
from worldsvc.worker.models.discovery import find_adapters

BASE = "Wan-AI/Wan2.1-T2V-1.3B"
GAME = "Skywork/Matrix-Game-2.0"
HUB_IDS = {
    "self_forcing": "gdhe17/Self-Forcing",
    "causvid": "tianweiy/CausVid",
    "longlive": "Efficient-Large-Model/LongLive-1.3B",
    "krea": "krea/krea-realtime-video",
}


def adapter(location, **options):
    return find_adapters([str(location)], options)[0]


def load(location, **options):
    return adapter(location, **options).load(torch.device("cpu"), torch.float32, Workspace())


@pytest.fixture(autouse=True)
def empty_hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.slow
def test_each_hub_id_downloads_just_what_it_needs_and_then_works_offline(tmp_path, monkeypatch):
    root = tmp_path / "hub"
    for preset, hub_id in HUB_IDS.items():
        write_self_forcing(root / hub_id, preset, companions=root / BASE)
    for variant in GAME_FILES:
        write_matrix_game(root / GAME, variant)
    (root / BASE / "diffusion_pytorch_model.safetensors").write_bytes(b"not needed")
    models = [*HUB_IDS.values(), GAME, "--option=size=48x32", "--option=variant=gta_drive"]
    with hub(root) as (address, downloads):
        variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_ENDPOINT": address}
        # Unlike the real ones, these releases are too narrow for heads of 128, so they need their configurations.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        for hub_id, folder in [*((each, "") for each in HUB_IDS.values()), (GAME, "gta_distilled_model/")]:
            hf_hub_download(hub_id, f"{folder}config.json", endpoint=address)
        downloads.clear()
        with Server(*models, HF_HUB_OFFLINE="0", **variables) as server:
            assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == models[:5]
            assert f"downloading Wan2.1_VAE.pth of {GAME}" in server.log
    assert sorted(downloads) == sorted(
        [
            "gdhe17/Self-Forcing/checkpoints/self_forcing_dmd.pt",
            "tianweiy/CausVid/autoregressive_checkpoint/model.pt",
            "Efficient-Large-Model/LongLive-1.3B/models/longlive_base.pt",
            "Efficient-Large-Model/LongLive-1.3B/models/lora.pt",
            "krea/krea-realtime-video/krea-realtime-video-14b.safetensors",
            f"{BASE}/Wan2.1_VAE.pth",
            f"{BASE}/models_t5_umt5-xxl-enc-bf16.pth",
            f"{BASE}/google/umt5-xxl/tokenizer.json",
            f"{GAME}/gta_distilled_model/gta_keyboard2dim.safetensors",
            f"{GAME}/Wan2.1_VAE.pth",
            f"{GAME}/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
        ]
    )
    with unreachable_hub() as variables["HF_ENDPOINT"], Server(*models, HF_HUB_OFFLINE="0", **variables) as server:
        assert server.http.get("/readyz").is_success and "Retrying" not in server.log


def released_tensors(vectors, name):
    keys = read(vectors / "keys.json")
    entry = keys[name]
    shapes = entry.get("tensors") or keys["universal"]["tensors"] | entry["tensors_unlike_universal"]
    layers = 40 if "14B" in name else 30
    tensors = {
        pattern.format(i=index).removeprefix("model."): Stored("keys.json", tuple(shape), _meta(shape))
        for pattern, shape in shapes.items()
        if pattern not in entry.get("tensors_absent", ())
        for index in range(15 if "action_model" in pattern else layers)
    }
    assert len(tensors) == entry["tensor_count"]
    return tensors


def _meta(shape):
    return lambda device: torch.empty(shape, device="meta")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hub_id", "vectors", "name"),
    [
        (HUB_IDS["self_forcing"], SELF_FORCING, "transformer_1.3B"),
        (HUB_IDS["krea"], SELF_FORCING, "transformer_14B"),
        *((GAME, MATRIX_GAME, variant) for variant in GAME_FILES),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_full_size_names_and_shapes_load_and_equal_the_presets(hub_id, vectors, name, monkeypatch):
    found = adapter(hub_id, **{"variant": name} if hub_id == GAME else {})
    planned = found.plan(torch.bfloat16)
    described = found.describe()
    encoders = {"text_encoder": native.TEXT_FILE, "image_encoder": native.CLIP_FILE}

    def weights(file):
        if file.name in encoders.values():
            prefix = "text_encoder." if file.name == native.TEXT_FILE else "image_encoder.model."
            return Weights(encoder_tensors(f"action_head.{prefix}"))
        return Weights(released_tensors(vectors, "vae" if file.name == native.VAE_FILE else name))

    monkeypatch.setattr(CheckpointFile, "weights", weights)
    monkeypatch.setattr(
        CheckpointFile, "fetch", lambda file: vectors.parent / "dreamzero/checkpoint/tokenizer/tokenizer.json"
    )
    model = found.load(torch.device("meta"), torch.bfloat16, Workspace())
    assert (found.plan(torch.bfloat16), found.describe()) == (planned, described)
    unused = 15 * 64 * (2 if name == "templerun" else 4) if hub_id == GAME else 0
    counted = sum(found.plan(torch.float32).weights.get(part, 0) for part in ("transformer", "actions")) // 4
    assert counted + unused == read(vectors / "keys.json")[name]["parameter_count"]
    assert model.networks.transformer.config.head_dim == 128


def encoder_tensors(prefix):
    """DreamZero's release holds the same two encoders, under Wan's names."""
    shapes = {name.removeprefix(prefix): shape for name, shape in released_shapes().items() if name.startswith(prefix)}
    return {name: Stored("keys-14b.json", tuple(shape), _meta(shape)) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("hub_id", "options", "timesteps", "window", "sink", "more"),
    [
        (HUB_IDS["self_forcing"], {}, (1000, 750, 500, 250), 21, 0, {"cache": "rolling", "size": (832, 480)}),
        (HUB_IDS["causvid"], {}, (1000, 757, 522), 21, 0, {"warp": False, "shift": 8}),
        (HUB_IDS["longlive"], {}, (1000, 750, 500, 250), 12, 3, {"cache": "recache", "global_sink": True}),
        (HUB_IDS["krea"], {}, (1000, 750, 500, 250, 0), 6, 0, {"blend": 4, "keep_first_frame": False}),
        (GAME, {}, (1000, 666, 333), 6, 0, {"size": (640, 352)}),
        (GAME, {"variant": "gta_drive"}, (1000, 666, 333), 4, 0, {}),
        (GAME, {"variant": "templerun"}, (1000, 750, 500, 250), 6, 0, {}),
    ],
)
def test_presets_are_the_published_settings(hub_id, options, timesteps, window, sink, more):
    expected = {"timesteps": timesteps, "window": window, "sink": sink, "chunk": 3, "warp": True, "shift": 5} | more
    assert adapter(hub_id, **options)._options.model_dump(include=set(expected)) == expected


@pytest.mark.slow
def test_plans_agree_with_the_published_state_sizes():
    stock, longlive, krea = (
        adapter(HUB_IDS[name]).plan(torch.bfloat16) for name in ("self_forcing", "longlive", "krea")
    )
    assert (stock.units["KV of one frame"], krea.units["KV of one frame"]) == (287_539_200, 1_277_952_000)
    assert (stock.items["kv_cache"], longlive.items["kv_cache"]) == (18 * 287_539_200, 9 * 287_539_200)
    assert (round(stock.items["text_context"], -6), round(krea.items["text_context"], -6)) == (94e6, 419e6)
    assert stock.items["vae_decoder_cache"] == krea.items["vae_decoder_cache"] == 2 * 944_286_720
    assert "kv_cache" not in krea.items
    game = json.loads(worldsvc("plan", GAME, "--dtype", "bfloat16", "--json").stdout)["bfloat16"]
    assert list(game["units"].values()) == [162_201_600, 54_067_200]
    assert (game["items"]["vae_decoder_cache"], game["items"]["condition"]) == (2 * 532_674_560, 30 * 112_640)
    assert round(game["session"] - game["items"]["condition_encoder_cache"], -7) == 1.77e9


@pytest.mark.slow
def test_the_plan_counts_the_streams_that_a_card_plays():
    def plan(*flags):
        arguments = "--dtype", "bfloat16", "--json", *flags
        return json.loads(worldsvc("plan", HUB_IDS["self_forcing"], *arguments).stdout)["bfloat16"]

    on_an_h100 = plan("--memory", "80GiB")
    chunk_tflop = on_an_h100["stream_time"] * on_an_h100["tflops"] * 12 / 16
    assert on_an_h100["streams"] == 1 and chunk_tflop == pytest.approx(58 + 140 + 40, rel=0.03)
    assert plan("--memory", "48GiB", "--tflops", 1e6)["streams"] == 4  # Memory is the limit.


def test_companions_are_found_in_the_authors_folder_or_by_option_with_one_fingerprint(tmp_path):
    folder = tmp_path / "release"
    inside = tmp_path / "release/wan_models/Wan2.1-T2V-1.3B"
    write_self_forcing(folder, "causvid", companions=inside)
    load(folder)
    before = adapter(folder).fingerprint()
    elsewhere = str(shutil.move(inside, tmp_path / "elsewhere"))
    load(folder, base_model=elsewhere)
    assert adapter(folder, base_model=elsewhere).fingerprint() == before
    assert adapter(folder, base_model=elsewhere, sink="3").fingerprint() != before
    (folder / "config.json").write_text("")
    assert adapter(folder, base_model=elsewhere).fingerprint() != before
    with pytest.raises(StartupError, match=BASE):
        load(folder)


def test_a_folder_with_one_variant_serves_that_one(tmp_path):
    (mode,) = adapter(write_matrix_game(tmp_path, "templerun")).describe().modes.values()
    assert list(mode.inputs) == ["keyboard"]
    assert mode.inputs["keyboard"].controls[1].name == "jump"
    with pytest.raises(StartupError, match=r"has no gta_distilled_model/gta_keyboard2dim\.safetensors"):
        load(tmp_path, variant="gta_drive")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"window": "5", "sink": "3"}, "window must be at least sink \\+ chunk, which is 6"),
        ({"size": "100x100"}, "size.0: Input should be a multiple of 16"),
        ({"size": "big"}, "size: expected WIDTHxHEIGHT"),
        ({"timesteps": "1000,x"}, "timesteps.1"),
        ({"preset": "sora"}, "preset: Input should be 'self_forcing'"),
        ({"weights": "../other.pt"}, "outside itself"),
    ],
)
def test_bad_options_are_refused_by_name(options, problem):
    with pytest.raises(StartupError, match=problem):
        adapter(HUB_IDS["causvid"], **options).plan(torch.float32)


class Program:
    def __reduce__(self):
        return print, ("unpickled",)


def test_files_that_do_not_fit_are_refused_by_name(tmp_path, capsys):
    file = write_self_forcing(tmp_path, "causvid") / "autoregressive_checkpoint/model.pt"
    weights = load_file(SELF_FORCING / "model.safetensors")
    lacking = {name: each for name, each in weights.items() if name != "model.blocks.1.ffn.2.bias"}
    for content, problem in [
        ({"generator": lacking}, r"lacks the tensor blocks\.1\.ffn\.2\.bias"),
        ({"generator": weights | {"model.extra": torch.zeros(1)}}, "the tensor extra in .* has no place"),
        ({"critic": weights}, "no tensors under generator or under generator_ema or at its top"),
        ({"generator": Program()}, "holds more than tensors"),
    ]:
        torch.save(content, file)
        with pytest.raises(StartupError, match=problem):
            load(tmp_path)
    assert "unpickled" not in capsys.readouterr().out
    save_file(weights, tmp_path / "tuned.safetensors")
    load(tmp_path, weights="tuned.safetensors")
    (tmp_path / "config.json").unlink()
    with pytest.raises(StartupError, match="num_heads"):
        load(tmp_path, weights="tuned.safetensors")
