"""Loading a pipeline's networks.

The libraries only warn of a tensor that is left over or missing, and they ignore FP8's scales.
"""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from worldsvc.sdk import Repository, StartupError, Weights

_HOST = torch.device("cpu")
# A pipeline reads an encoder's hidden states, and runs none of the heads and other towers that its file may hold.
_HARMLESS_IN_AN_ENCODER = (
    "lm_head.*",
    "decoder.*",
    "text_projection.*",
    "vision_model.*",
    "visual_projection.*",
    "logit_scale",
    "*position_ids",
    "*.inv_freq",
    "scaled_fp8",
    "spiece_model",
)


def weights_file(is_from_transformers: bool) -> str:
    return "model.safetensors" if is_from_transformers else "diffusion_pytorch_model.safetensors"


def load_network(kind: Any, folder: Path, dtype: torch.dtype, is_from_transformers: bool) -> nn.Module:
    files = Repository(folder)
    weights = Weights.open(files, weights_file(is_from_transformers))
    has_own_quantiser = files.settings("config.json").get("quantization_config") is not None
    scaled = [] if has_own_quantiser else [name for name, stored in weights.items() if stored.is_scaled]
    options = {"dtype": dtype, "output_loading_info": True}
    if scaled and is_from_transformers:  # Only transformers knows the new names of older files' tensors.
        tensors = {name: stored.read(_HOST).to(dtype) for name, stored in weights.items()}
        config = kind.config_class.from_pretrained(folder)
        network, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    else:
        network, report = kind.from_pretrained(folder, use_safetensors=True, **options)
        for name in set(scaled) & network.state_dict().keys():
            parameter = network.get_parameter(name)
            parameter.data = weights[name].read(_HOST).to(parameter.dtype)

    if is_from_transformers:
        unused = [name for name in report["unexpected_keys"] if not _is_harmless(name)]
    else:  # `weights` leaves out the scales that it has applied.
        unused = [name for name in report["unexpected_keys"] if name in weights or has_own_quantiser]
    if unused:
        raise StartupError(f"the tensor {min(unused)} in {folder} has no place in this model")
    if report["missing_keys"]:
        raise StartupError(f"{folder} lacks the tensor {min(report['missing_keys'])}")
    assert isinstance(network, nn.Module)
    return network


def _is_harmless(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _HARMLESS_IN_AN_ENCODER)
