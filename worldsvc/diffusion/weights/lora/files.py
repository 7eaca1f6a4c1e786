"""A LoRA's file: its tensors, and the settings that scale them."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from worldsvc.protocol.errors import ServiceError, StartupError, bad_input, brief, one_line
from worldsvc.protocol.loras import PEFT_CONFIG, PEFT_WEIGHTS, LoraUse
from worldsvc.repository import read_document

_DORA = re.compile(r"dora_scale|lora_magnitude_vector")
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq")  # PEFT's ways to initialise a LoRA from a part of the weight.
_CLIP_ATTENTION = re.compile(r"\.to_(q|k|v|out)_lora\.")  # What diffusers makes of kohya's names.


@dataclass(frozen=True)
class LoraFile:
    use: LoraUse
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # PEFT's. In diffusers' files, each key has a network's name in front.
    folded_alpha: float | None = None  # The file's own alpha, if a converter has multiplied it into the tensors.

    def refusal(self, problem: str) -> ServiceError:
        return _refusal(self.use, problem)

    def pair_scale(self, network: str, layer: str, rank: int, own_alpha: float | None) -> float:
        """alpha / rank. The request's alpha comes first, then the layer's own, and then that of the settings."""
        patterns = self._setting(network, "alpha_pattern") or {}
        special = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alphas = (self.use.alpha, own_alpha, *special, self._setting(network, "lora_alpha"), rank)
        alpha = next(each for each in alphas if each is not None)
        divisor = rank**0.5 if self._setting(network, "use_rslora") else rank
        return float(alpha / (self.folded_alpha or divisor))

    def _setting(self, network: str, name: str) -> Any:
        return self.settings.get(f"{network}.{name}", self.settings.get(name))


def read_lora(use: LoraUse) -> LoraFile:
    try:
        with safe_open(use.file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            settings = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
    except (OSError, SafetensorError, ValueError) as error:
        raise _refusal(use, "cannot be read as a safetensors file") from error
    if name := next(filter(_DORA.search, sorted(tensors)), None):
        raise _refusal(use, f"is a DoRA, which is not supported: it has {name[:200]!r}")
    return LoraFile(use, tensors, settings | _peft_settings(use))


def file_version(use: LoraUse) -> object:
    """Changes when the file or its settings are rewritten, so that they are then read again."""
    versions = []
    for path in (Path(use.file), Path(use.file).with_name(PEFT_CONFIG)):
        with contextlib.suppress(OSError):
            versions.append((path.stat().st_mtime_ns, path.stat().st_size))
    return versions


def in_diffusers_names(file: LoraFile, loader: str) -> LoraFile:
    """By the converters of diffusers' LoRA mixin `loader`, which know each family's native layers.

    They leave out what they do not know, without an error. So autograd traces which tensors reach their result.
    """
    with torch.inference_mode(False), torch.enable_grad():
        traced = {name: each.to(torch.float32, copy=True).requires_grad_() for name, each in file.tensors.items()}
        converted = _convert(file, dict(traced), loader)
        total = sum((each.sum() for each in converted.values()), torch.zeros((), requires_grad=True))
        gradients = torch.autograd.grad(total, list(traced.values()), allow_unused=True)
    for (name, tensor), gradient in zip(file.tensors.items(), gradients, strict=True):
        if gradient is None and not name.endswith(".alpha") and tensor.float().any():
            raise file.refusal(f"fits only in part: there is no place for {name[:200]!r}")
    tensors = {_CLIP_ATTENTION.sub(r".\1_proj.lora.", name): each.detach() for name, each in converted.items()}
    return replace(file, tensors=tensors, folded_alpha=_folded_alpha(file, tensors))


def _convert(file: LoraFile, tensors: dict[str, Tensor], loader: str) -> dict[str, Tensor]:
    from diffusers import loaders  # Slow to import, and most servers never need it.

    read = getattr(loaders, loader).lora_state_dict
    try:
        converted, alphas = (
            read(tensors, return_alphas=True) if loader == "FluxLoraLoaderMixin" else (read(tensors), {})
        )
    except (ValueError, KeyError, RuntimeError, IndexError, AssertionError) as error:
        raise file.refusal(f"fits no layer of this model, or only in part: {one_line(error, 200)}") from error
    return dict(converted | (alphas or {}))


def _folded_alpha(file: LoraFile, converted: dict[str, Tensor]) -> float | None:
    """It matters only if the request replaces it."""
    if file.use.alpha is None or any(name.endswith(".alpha") for name in converted):
        return None
    alphas = {float(each) for name, each in file.tensors.items() if name.endswith(".alpha")}
    if len(alphas) > 1:
        raise file.refusal("has several alphas, which cannot be replaced: give a strength")
    return next(iter(alphas), None)


def _peft_settings(use: LoraUse) -> dict[str, Any]:
    path = Path(use.file).with_name(PEFT_CONFIG)
    if Path(use.file).name != PEFT_WEIGHTS or not path.is_file():
        return {}
    try:
        settings = read_document(path)
    except StartupError as error:
        raise _refusal(use, f"has an {PEFT_CONFIG} that is not valid JSON") from error
    if not isinstance(settings, dict):
        raise _refusal(use, f"has an {PEFT_CONFIG} that is not a JSON object")
    if _CHANGES_BASE.match(method := str(settings.get("init_lora_weights"))):
        raise _refusal(use, f"was trained on changed weights (init_lora_weights={brief(method)}); convert it with PEFT")
    return settings


def _refusal(use: LoraUse, problem: str) -> ServiceError:
    return bad_input("lora", f"{brief(use.name)} {problem}")
