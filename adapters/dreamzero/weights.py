"""From the released files to `Networks`: names, LoRA, and the base model of a checkpoint that holds only a LoRA."""

import logging
from functools import partial
from pathlib import Path, PurePosixPath

import torch

from worldsvc.adapters.dreamzero.config import DreamZeroConfig, read_head, read_training
from worldsvc.adapters.dreamzero.embodiment import CONF
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.sdk import Repository, Source, StartupError, Weights, Workspace
from worldsvc.sdk.wan import ImageEncoder, ImageEncoderFile, TextEncoder, TextEncoderFile, VaeFile

log = logging.getLogger(__name__)

_DIT = "action_head.model."
_TEXT = "action_head.text_encoder."
_CLIP = "action_head.image_encoder.model."
_VAE = "action_head.vae.model."
_WAN_21 = "Wan-AI/Wan2.1-I2V-14B-480P"
_WAN_22 = "Wan-AI/Wan2.2-TI2V-5B"
_RELEASED_BASES = ("DreamZero-AgiBot", "DreamZero-DROID")


def is_dreamzero(repository: Repository) -> bool:
    return "action_head_cfg" in repository.settings("config.json")


def find_base(repository: Repository, config: DreamZeroConfig, base_model: str | None) -> Repository | None:
    """The DreamZero checkpoint that a LoRA was trained on. None if it was trained on Wan, or holds every tensor."""
    trained_on = config.training.pretrained_model_path
    if not config.training.save_lora_only or not trained_on:
        return None
    needed = f"this LoRA was trained on the DreamZero checkpoint {trained_on}"
    remedy = "name a whole copy of it with --option base_model=FOLDER"
    location = base_model or _guess_location(repository, trained_on)
    if location is None:
        raise StartupError(f"{needed}, which is not here; {remedy}")
    try:
        base = Repository(location)
        is_whole = is_dreamzero(base) and not (base.has(CONF) and read_training(base).save_lora_only)
    except StartupError as error:
        raise StartupError(f"{needed}, and {error}; {remedy}") from error
    if not is_whole:
        raise StartupError(f"{needed}, and {location} is not a whole DreamZero checkpoint; {remedy}")
    log.info("%s is a LoRA, and goes on %s", repository.name, location)
    return base


def list_weights(
    repository: Repository, config: DreamZeroConfig, base: Repository | None, wan_location: str | None
) -> Weights:
    own = _list_own(repository)
    inherited = Weights()
    if base is not None:
        head = read_head(base)
        inherited = _list_own(base).with_lora_merged(head.lora_alpha, head.lora_rank)
    elif config.training.save_lora_only:
        inherited = _list_wan(config, wan_location)
    return Weights(inherited | own).with_lora_merged(config.head.lora_alpha, config.head.lora_rank)


def load_networks(
    config: DreamZeroConfig, weights: Weights, device: torch.device, dtype: torch.dtype, workspace: Workspace
) -> Networks:
    with torch.device("meta"):
        networks = Networks(config, workspace)
    used = weights.load_into(networks, device, dtype, partial(_locate, config))
    unread = ImageEncoder.unread_native_names(config.head.image_encoder_cfg.vision_layers)
    weights.refuse_unused(used, [_CLIP + pattern for pattern in unread])
    if device.type == "cuda":
        networks.vae.use_channels_last()
    return networks


def _locate(config: DreamZeroConfig, name: str, shape: tuple[int, ...]) -> str | Source:
    network, _, inner = name.partition(".")
    if network == "text_encoder":
        return _TEXT + TextEncoder.native_name(inner)
    if network == "image_encoder":
        return ImageEncoder.native_source(inner, shape, f"{_CLIP}visual.")
    if network == "vae":
        return _VAE + config.vae.native_name(inner)
    return _DIT + (inner if network == "transformer" else name)


def _guess_location(repository: Repository, trained_on: str) -> str | None:
    """The path is one of the training machine. Its folder may lie beside the LoRA's here, or be a release."""
    name = PurePosixPath(trained_on).name
    folders = Path(trained_on), Path(repository.source).absolute().parent / name
    if name and (folder := next((each for each in folders if (each / "config.json").is_file()), None)):
        return str(folder)
    return f"GEAR-Dreams/{name}" if name in _RELEASED_BASES else None


def _list_own(repository: Repository) -> Weights:
    """Without the wrappers that training with a LoRA puts into the names."""
    stored = Weights.open(repository, "model.safetensors")
    wrapped = f"{_DIT}base_model.model."
    return Weights({name.replace(wrapped, _DIT).replace(".base_layer.", "."): each for name, each in stored.items()})


def _list_wan(config: DreamZeroConfig, location: str | None) -> Weights:
    is_22 = config.vae.is_residual
    base = Repository(location or (_WAN_22 if is_22 else _WAN_21))
    if location is not None and is_dreamzero(base):
        raise StartupError(
            f"--option base_model={location} is a DreamZero checkpoint, but this LoRA was trained on Wan: "
            "its conf.yaml has no pretrained_model_path"
        )
    needs_other_clip = is_22 and base.find(ImageEncoderFile.NAME) is None  # Wan 2.2's release has no CLIP.
    parts = {
        _DIT: Weights.open(base, "diffusion_pytorch_model.safetensors"),
        _TEXT: Weights.open(base, TextEncoderFile.NAME),
        _CLIP: Weights.open(Repository(_WAN_21) if needs_other_clip else base, ImageEncoderFile.NAME),
        _VAE: Weights.open(base, "Wan2.2_VAE.pth" if is_22 else VaeFile.NAME),
    }
    return Weights({prefix + name: stored for prefix, part in parts.items() for name, stored in part.items()})
