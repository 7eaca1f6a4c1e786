"""Tiny releases in the published file layouts, written from a folder of conformance vectors."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testkit.dreamzero import CHECKPOINT

SELF_FORCING = Path(__file__).parents[1] / "tests/data/self-forcing"
MATRIX_GAME = Path(__file__).parents[1] / "tests/data/matrix-game-2"
CAUSAL_FORCING = Path(__file__).parents[1] / "tests/data/causal-forcing"
LINGBOT_WORLD = Path(__file__).parents[1] / "tests/data/lingbot-world"
TOKENIZER = CHECKPOINT / "tokenizer/tokenizer.json"
SMALL = {"size": "48x32"}
GAME_FILES = {
    "universal": "base_distilled_model/base_distill.safetensors",
    "gta_drive": "gta_distilled_model/gta_keyboard2dim.safetensors",
    "templerun": "templerun_distilled_model/templerun_7dim_onlykey.safetensors",
}
CAUSAL_FORCING_FILES = {
    "causal_forcing": "chunkwise/causal_forcing.pt",
    "causal_forcing_framewise": "framewise/causal_forcing.pt",
    "causal_forcing_2step": "causal-forcing++/framewise-2step.pt",
    "causal_forcing_1step": "causal-forcing++/framewise-1step.pt",
}
WORLD_FILES = {
    "v1": "diffusion_pytorch_model.safetensors",
    "v2_14b": "transformers/diffusion_pytorch_model.safetensors",
    "v2_1.3b": "model.safetensors",
}


def write_self_forcing(folder, preset="self_forcing", vectors=SELF_FORCING, companions=None):
    """The companions go into the same folder, unless another is given."""
    weights = load_file(vectors / "model.safetensors")
    if preset == "self_forcing":  # The weights to use are the averaged ones.
        wrapped = {name.replace("model.", "model._fsdp_wrapped_module.", 1): each for name, each in weights.items()}
        zeros = {name: torch.zeros_like(each) for name, each in wrapped.items()}
        _save({"generator": zeros, "generator_ema": wrapped, "step": 1}, folder / "checkpoints/self_forcing_dmd.pt")
    elif preset in CAUSAL_FORCING_FILES:  # The other key's weights are wrong.
        zeros = {name: torch.zeros_like(each) for name, each in weights.items()}
        key = "generator" if preset == "causal_forcing" else "generator_ema"
        _save({"generator": zeros, "generator_ema": zeros, key: weights}, folder / CAUSAL_FORCING_FILES[preset])
    elif preset == "causvid":
        _save({"generator": weights}, folder / "autoregressive_checkpoint/model.pt")
    elif preset == "longlive":
        _save({"generator": weights}, folder / "models/longlive_base.pt")
        _save({"generator_lora": load_file(vectors / "lora.safetensors"), "critic_lora": {}}, folder / "models/lora.pt")
    else:
        _save(weights, folder / "krea-realtime-video-14b.safetensors")
    shutil.copyfile(vectors / "config.json", folder / "config.json")
    _write_base_files(companions or folder, vectors)
    return folder


def write_lingbot_world(folder, release="v2_1.3b", vectors=LINGBOT_WORLD):
    """In two shards."""
    weights = load_file(vectors / "model.safetensors")
    whole = folder / WORLD_FILES[release]
    shard_of = {name: f"{whole.stem}-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        _save({name: each for name, each in weights.items() if shard_of[name] == shard}, whole.with_name(shard))
    whole.with_name(f"{whole.name}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    shutil.copyfile(vectors / "config.json", whole.with_name("config.json"))
    _write_base_files(folder, vectors)
    return folder


def write_matrix_game(folder, variant="universal", vectors=MATRIX_GAME, model=None):
    """`model` names a file of the vectors, to be taken as it is."""
    name = model or ("model_keyboard_only" if variant == "templerun" else "model")
    weights = load_file(vectors / f"{name}.safetensors")
    config = read(vectors / f"config{name[5:]}.json")
    if variant == "gta_drive" and model is None:
        weights |= {key: each[:, :2].clone() for key, each in weights.items() if "keyboard_embed.0.weight" in key}
    _save(weights, folder / GAME_FILES[variant])
    config.pop("local_attn_size", None)  # As on the hub.
    (folder / GAME_FILES[variant]).with_name("config.json").write_text(json.dumps(config))
    _write_vae(folder, vectors)
    tower = _clip(len(weights["model.img_emb.proj.0.weight"]))
    _save(tower, folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
    return folder


def read(file):
    return json.loads(file.read_text())


def _write_base_files(folder, vectors):
    _write_vae(folder, vectors)
    _save(_umt5(read(vectors / "config.json")["text_dim"]), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    (folder / "google/umt5-xxl").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(TOKENIZER, folder / "google/umt5-xxl/tokenizer.json")


def _write_vae(folder, vectors):
    _save(load_file(vectors / "vae.safetensors"), folder / "Wan2.1_VAE.pth")
    shutil.copyfile(vectors / "vae_config.json", folder / "vae_config.json")


def _umt5(dim):
    layer = {
        **{f"attn.{name}": (8, dim) for name in "qkv"},
        "attn.o": (dim, 8),
        "ffn.gate.0": (16, dim),
        "ffn.fc1": (16, dim),
        "ffn.fc2": (dim, 16),
        "norm1": (dim,),
        "norm2": (dim,),
        "pos_embedding.embedding": (32, 2),
    }
    shapes = {"token_embedding": (len(read(TOKENIZER)["model"]["vocab"]), dim), "norm": (dim,)}
    shapes |= {f"blocks.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return _random({f"{name}.weight": shape for name, shape in shapes.items()})


def _clip(width):
    layer = {"norm1": (width,), "attn.to_qkv": (3 * width, width), "attn.proj": (width, width), "norm2": (width,)}
    layer |= {"mlp.0": (4 * width, width), "mlp.2": (width, 4 * width)}
    layers = {f"transformer.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes = {"cls_embedding": (1, 1, width), "pos_embedding": (1, 257, width), "head": (width, 8)}
    shapes["patch_embedding.weight"] = (width, 3, 14, 14)
    for name, shape in (layers | {"pre_norm": (width,), "post_norm": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _random({f"visual.{name}": shape for name, shape in shapes.items()} | {"log_scale": (), "textual.x": (2,)})


def _random(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: (0.5 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}


def _save(content, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    (save_file if file.suffix == ".safetensors" else torch.save)(content, file)
