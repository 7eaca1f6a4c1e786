"""Wan's weights in the layouts that people have, made from a diffusers pipeline, and that pipeline's frames."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.videos import SMALL
from worldsvc.diffusion.encoders.clip import ImageEncoder
from worldsvc.diffusion.encoders.text import TextEncoder
from worldsvc.worker.models.discovery import find_adapters


def stock(pipeline, **arguments):
    defaults = {"prompt": SMALL["prompt"], "width": 64, "height": 32, "num_frames": 9, "num_inference_steps": 4}
    return pipeline(**defaults | arguments, generator=torch.Generator().manual_seed(SMALL["seed"])).frames


def assert_same_frames(frames, expected):
    assert frames.dtype == np.uint8 and expected.std() > 0.02
    np.testing.assert_allclose(frames / 255, expected, rtol=0, atol=1 / 255, equal_nan=False)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    """`change` takes all of a network's tensors, and gives those to save in their place, as one file."""
    files = sorted(folder.glob("*.safetensors"))
    tensors = {name: each.clone() for file in files for name, each in load_file(file).items()}
    for file in [*files, *folder.glob("*.index.json")]:
        file.unlink()
    stem = "model" if "encoder" in folder.name else "diffusion_pytorch_model"
    save_file(change(tensors), folder / f"{stem}.safetensors", {"format": "pt"})


def as_fp8(tensors, scale_name, by_row=False):
    """The file's tensors, and the weights that they stand for."""
    stored = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    meant = {}
    for name, tensor in tensors.items():
        stored[name] = meant[name] = tensor.detach().clone()
        if name.endswith(".weight") and tensor.ndim == 2 and "block" in name:
            scale = (tensor.abs().amax(1, keepdim=True) if by_row else tensor.abs().max()) / 400
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + scale_name] = scale
            meant[name] = stored[name].float() * scale
    assert len(stored) > len(meant) + 1
    return stored, meant


def native_transformer(expert, folder):
    """`folder` has the pipeline. Our transformer's own names are Wan's."""
    ours = find_adapters([str(folder)], {})[0].outline().transformer
    theirs = expert.state_dict()
    return {name: theirs[ours.diffusers_name(name)].clone() for name, _ in ours.named_parameters()}


def write_release(pipeline, saved_in, folder, model_type):
    """As the authors lay it out, with nothing about the VAE's sizes."""
    ours = find_adapters([str(saved_in)], {})[0].outline()
    second = getattr(pipeline, "transformer_2", None)
    experts = (
        {"high_noise_model": pipeline.transformer, "low_noise_model": second} if second else {"": pipeline.transformer}
    )
    for name, expert in experts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        save_file(native_transformer(expert, saved_in), folder / name / "diffusion_pytorch_model.safetensors")
        settings = {"_class_name": "WanModel", "model_type": model_type, "num_heads": expert.config.num_attention_heads}
        (folder / name / "config.json").write_text(json.dumps(settings))

    config = ours.vae.config
    theirs = pipeline.vae.state_dict()
    vae = {config.native_name(name): theirs[config.diffusers_name(name)] for name, _ in ours.vae.named_parameters()}
    torch.save(vae, folder / ("Wan2.2_VAE.pth" if config.is_residual else "Wan2.1_VAE.pth"))
    if config.is_residual:  # No weight file holds these, and the tiny model's are not the release's.
        statistics = {"latents_mean": config.latents_mean, "latents_std": config.latents_std}
        (folder / "vae_config.json").write_text(json.dumps(statistics))

    theirs = pipeline.text_encoder.state_dict()
    names = [name for name, _ in ours.text_encoder.named_parameters()]
    text = {TextEncoder.native_name(name): theirs[name.removeprefix("umt5.")] for name in names}
    torch.save(text, folder / "models_t5_umt5-xxl-enc-bf16.pth")
    pipeline.tokenizer.save_pretrained(folder / "google/umt5-xxl")
    if ours.image_encoder is not None:
        torch.save(
            _native_clip(pipeline.image_encoder), folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
        )


def _native_clip(encoder):
    theirs = {name.removeprefix("vision_model."): each for name, each in encoder.state_dict().items()}
    native = {"log_scale": torch.zeros(()), "textual.token_embedding.weight": torch.zeros(2, 2)}
    for name, tensor in theirs.items():
        if "post_layernorm" in name or "visual_projection" in name:
            continue
        source = ImageEncoder.native_source(name, tuple(tensor.shape), "visual.")
        if "to_qkv" in source.name:
            before, _, after = name.rpartition("_proj")
            tensor = torch.cat([theirs[f"{before[:-1]}{part}_proj{after}"] for part in "qkv"])
        native[source.name] = tensor.reshape(source.shape)
    return native
