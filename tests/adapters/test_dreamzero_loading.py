import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit import dreamzero
from testkit.dreamzero import CHECKPOINT, Local, assert_matches, observation, released_shapes
from tests.support.servers import Server, worldsvc
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.dreamzero.weights import load_networks
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import Stored
from worldsvc.protocol.errors import StartupError
from worldsvc.sdk import Repository, Weights

DIT = "action_head.model."
LORA_LAYERS = [f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"] + ["ffn.0", "ffn.2"]


@pytest.fixture
def tensors():
    return {name: value for file in CHECKPOINT.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.fixture
def released(tmp_path):
    """The 14B configuration, with the keys left out that the release leaves out."""
    dit = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "freq_dim": 256, "frame_seqlen": 880}
    head = {
        "diffusion_model_cfg": dit | dict.fromkeys(["text_dim", "hidden_size", "clip_dim"]),
        "text_encoder_cfg": dict.fromkeys(["vocab", "dim", "dim_attn", "dim_ffn", "num_heads", "num_layers"]),
        "image_encoder_cfg": dict.fromkeys(["vision_dim", "vision_heads", "vision_layers", "embed_dim"]),
        "vae_cfg": {"dim": None},
    }
    return dreamzero.configure(tmp_path / "14b", head, resolution=(180, 320), view=(176, 320))


def test_the_14b_model_consumes_every_released_name_and_shape(released):
    shapes = released_shapes()
    read = set()

    def stored(name):
        return Stored(
            "shard", tuple(shapes[name]), lambda device: read.add(name) or torch.empty(shapes[name], device=device)
        )

    weights = Weights({name: stored(name) for name in shapes})
    load_networks(read_config(Repository(released)), weights, torch.device("meta"), torch.bfloat16, Workspace())
    unread = {name.removeprefix("action_head.image_encoder.model.") for name in shapes.keys() - read}
    last_layer = {name for name in unread if name.startswith("visual.transformer.31.")}
    assert len(last_layer) == 12
    assert unread - last_layer == {"log_scale", "visual.head", "visual.post_norm.weight", "visual.post_norm.bias"}


@pytest.mark.slow
def test_the_14b_plan_has_the_published_sizes(released):
    result = worldsvc("plan", released, "--option", "history=streaming", "--memory", "80GiB")
    rows = {line[:38].strip(): line[38:].split()[:2] for line in result.stdout.splitlines()}
    assert rows["vae_encoder_cache"] == ["603.3", "MiB"]
    assert rows["kv_cache"] == ["9625.0", "MiB"]
    assert rows["text_context"] == ["400.0", "MiB"]
    assert rows["image_context"] == ["200.8", "MiB"]
    assert "687.5 MiB" in result.stdout
    assert rows["sessions that fit in 80.0 GiB"] == ["3", "0"]
    assert rows["streams in real time"] == ["0", "0"]
    assert 140 <= int(rows["time that one takes"][0].rstrip("%")) <= 150  # About 920 TFLOP in each 1.6 s.


def add_lora(tensors, scale):
    """Returns the LoRA's tensors, under PEFT's names, and the weights that merging it must give."""
    generator = torch.Generator().manual_seed(0)
    lora = {}
    merged = dict(tensors)
    for layer in (f"blocks.{block}.{name}" for block in range(3) for name in LORA_LAYERS):
        weight = tensors[f"{DIT}{layer}.weight"]
        down, up = (
            0.05 * torch.randn(shape, generator=generator) for shape in [(2, weight.shape[1]), (len(weight), 2)]
        )
        lora |= {f"{DIT}base_model.model.{layer}.lora_{n}.default.weight": t for n, t in (("A", down), ("B", up))}
        merged[f"{DIT}{layer}.weight"] = weight.float() + scale * up @ down
    return lora, merged


def write_base(folder, tensors):
    """The layout of Wan's own release."""
    folder.mkdir()

    def under(prefix):
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    wan = {name: value for name, value in under(DIT).items() if not name.startswith(("action_", "state_"))}
    save_file(wan, folder / "diffusion_pytorch_model.safetensors")
    torch.save(under("action_head.text_encoder."), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    torch.save(under("action_head.vae.model."), folder / "Wan2.1_VAE.pth")
    clip = under("action_head.image_encoder.model.") | {"textual.norm.weight": torch.ones(2)}
    torch.save(clip, folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
    return str(folder)


@pytest.mark.parametrize("lora_only", [False, True])
def test_a_lora_checkpoint_equals_its_merged_weights(tmp_path, tensors, lora_only):
    lora, merged = add_lora(tensors, scale=3)
    save_file(merged, dreamzero.configure(tmp_path / "merged") / "model.safetensors")
    for name, value in tensors.items():
        layer, _, kind = name.removeprefix(DIT).rpartition(".")
        if name.startswith((f"{DIT}action_", f"{DIT}state_")) or (name.startswith(DIT) and not lora_only):
            wrapped = ".base_layer" if layer.endswith(tuple(LORA_LAYERS)) else ""
            lora[f"{DIT}base_model.model.{layer}{wrapped}.{kind}"] = value
        elif not lora_only:
            lora[name] = value
    head = {"train_architecture": "lora", "lora_alpha": 6, "lora_rank": 2}
    folder = dreamzero.configure(tmp_path / "lora", head, conf={"save_lora_only": lora_only})
    save_file(lora, folder / "model.safetensors")
    options = {"base_model": write_base(tmp_path / "base", tensors)} if lora_only else {}
    actions = Local(folder, **options).infer(observation(0))["actions"]
    np.testing.assert_allclose(actions, Local(tmp_path / "merged").infer(observation(0))["actions"], rtol=0, atol=1e-5)
    assert np.abs(actions - dreamzero.ARRAYS["00/actions"]).max() > 1e-2


@pytest.mark.slow
def test_a_hub_id_is_served_with_the_tokenizer_from_its_own_repository(tmp_path):
    def cache(repository, source):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        shutil.copytree(source, root / "snapshots" / ("a" * 40), ignore=shutil.ignore_patterns("tokenizer"))
        (root / "refs").mkdir()
        (root / "refs/main").write_text("a" * 40)

    cache("GEAR-Dreams/DreamZero-DROID", CHECKPOINT)
    cache("google/umt5-xxl", CHECKPOINT / "tokenizer")
    with Server("GEAR-Dreams/DreamZero-DROID", HF_HUB_CACHE=str(tmp_path)) as server, server.robot() as robot:
        assert_matches(robot.infer("a", **observation(0)), 0)
        assert server.session("a")["model"] == "GEAR-Dreams/DreamZero-DROID"


FILES = ["config.json", "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json", "model-00002-of-00003.safetensors"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    file = shutil.copytree(CHECKPOINT, tmp_path / "model") / name
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:1500])
    with pytest.raises(StartupError, match=name) as refusal:
        Local(tmp_path / "model")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("head", "removed", "cause"),
    [
        (
            {},
            "action_head.vae.model.decoder.head.0.gamma",
            "lacks the tensor action_head.vae.model.decoder.head.0.gamma",
        ),
        ({"diffusion_model_cfg": {"ffn_dim": 32}}, "", r"blocks.0.ffn.0.weight .* \[96, 64\].* \[32, 64\]"),
        ({"diffusion_model_cfg": {"num_layers": 2}}, "", "blocks.2.* has no place"),
        ({"diffusion_model_cfg": {"frame_seqlen": 13}}, "", "frame_seqlen"),
        ({"diffusion_model_cfg": {"dim": None}}, "", "config.json: diffusion_model_cfg.dim"),
    ],
)
def test_weights_and_configuration_must_agree(tmp_path, tensors, head, removed, cause):
    tensors.pop(removed, None)
    save_file(tensors, dreamzero.configure(tmp_path / "model", head) / "model.safetensors")
    with pytest.raises(StartupError, match=cause):
        Local(tmp_path / "model")


@pytest.mark.parametrize(
    ("options", "cause"), [({"history": "ring"}, "history.*streaming"), ({"histry": "x"}, "histry")]
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(StartupError, match=cause):
        Local(**options)
