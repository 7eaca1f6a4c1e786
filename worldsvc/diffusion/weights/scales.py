"""Checkpoints whose weights are FP8 codes, with a scale for each layer or for each of its rows."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from worldsvc.diffusion.weights.loading import Stored, StoredTensors
from worldsvc.protocol.errors import StartupError

_SCALE = re.compile(r"(.*)\.(?:scale_weight|weight_scale)")
# Markers of the format, and scales for a layer's input, which is not quantised here.
_HARMLESS = re.compile(r"(.*\.)?(scaled_fp8|comfy_quant|scale_input|input_scale)")


def with_scales_applied(weights: StoredTensors) -> dict[str, Stored]:
    """Each weight is then its code times its scale. A scale that has no weight stays, to be refused by name."""
    applied = {name: stored for name, stored in weights.items() if not _HARMLESS.fullmatch(name)}
    for match in filter(None, map(_SCALE.fullmatch, weights)):
        name = f"{match[1]}.weight"
        if name in applied and not applied[name].is_scaled:
            applied[name] = _scaled(applied[name], applied.pop(match[0]), match[0])
    return applied


def _scaled(code: Stored, scale: Stored, scale_name: str) -> Stored:
    count = math.prod(scale.shape)
    if count != 1 and not (count,) == scale.shape[:1] == code.shape[:1]:
        shapes = f"has shape {list(scale.shape)}, and its weight {list(code.shape)}"
        raise StartupError(f"the tensor {scale_name} in {scale.file} {shapes}; expected one scale, or one for each row")

    def read(device: torch.device) -> Tensor:
        codes = code.read(device)
        if not codes.is_floating_point():  # Such formats pack or rotate the weight, and only their own kernels undo it.
            raise StartupError(f"the tensor {scale_name} in {scale.file} scales integers; only FP8 codes are supported")
        by_row = scale.read(device).float().reshape(-1, *[1] * (len(code.shape) - 1))
        return codes.float() * by_row

    return replace(code, read=read, is_scaled=True)
