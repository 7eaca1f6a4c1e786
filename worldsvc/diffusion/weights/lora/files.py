"""A LoRA's file: its tensors, and the settings that scale them."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from worldsvc.protocol.errors import ServiceError, StartupError, bad_input, brief
from worldsvc.protocol.loras import PEFT_CONFIG, PEFT_WEIGHTS, LoraUse
from worldsvc.repository import read_document

_JSON_OBJECT = TypeAdapter(dict[str, Any])
_DORA = re.compile(r"dora_scale|lora_magnitude_vector")
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq")  # PEFT's ways to initialise a LoRA from a part of the weight.


class _Scaling(BaseModel):
    lora_alpha: float | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = None


@dataclass(frozen=True)
class LoraFile:
    use: LoraUse
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # PEFT's. In diffusers' files, each key has a network's name in front.

    def refusal(self, problem: str) -> ServiceError:
        return _refusal(self.use, problem)

    def pair_scale(self, network: str, layer: str, rank: int, own_alpha: float | None) -> float:
        """alpha / rank. The request's alpha comes first, then the layer's own, and then that of the settings."""
        scaling = self._scaling(network)
        patterns = scaling.alpha_pattern or {}
        endings = [layer, *(layer[dot.end() :] for dot in re.finditer(r"\.", layer))]
        special = (alpha for pattern, alpha in patterns.items() if any(map(pattern.fullmatch, endings)))
        alphas = (self.use.alpha, own_alpha, *special, scaling.lora_alpha, rank)
        alpha = next(each for each in alphas if each is not None)
        return float(alpha / (rank**0.5 if scaling.use_rslora else rank))

    def _scaling(self, network: str) -> _Scaling:
        given = {
            name: self.settings.get(f"{network}.{name}", self.settings.get(name)) for name in _Scaling.model_fields
        }
        try:
            return _Scaling.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.refusal(f"has a bad {problem['loc'][0]}: {problem['msg']}") from error


def read_lora(use: LoraUse) -> LoraFile:
    try:
        with safe_open(use.file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            settings = _JSON_OBJECT.validate_json((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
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
