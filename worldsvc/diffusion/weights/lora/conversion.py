"""Renaming a LoRA with diffusers' converters, which know each family's native layers.

They leave out what they do not know, without an error. So autograd traces which tensors reach their result.
"""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from worldsvc.diffusion.weights.lora.files import LoraFile
from worldsvc.diffusion.weights.lora.names import ParameterIndex
from worldsvc.protocol.errors import one_line

_CLIP_ATTENTION = re.compile(r"\.to_(q|k|v|out)_lora\.")  # What diffusers makes of kohya's names.


def in_diffusers_names(file: LoraFile, loader: str, index: ParameterIndex) -> LoraFile:
    """`loader` names diffusers' LoRA mixin for the family."""
    tensors, of_empty_pairs = _with_scales_folded(file, index)
    of_encoders = {name: tensors.pop(name) for name in list(tensors) if index.is_for_an_encoder(name)}
    alphas = {name: tensors.pop(name) for name in list(tensors) if name.endswith(".alpha")}
    with torch.inference_mode(False), torch.enable_grad():
        traced = {name: _traced(each) for name, each in tensors.items()}
        converted = _convert(file, traced | {name: each.clone() for name, each in alphas.items()}, loader)
    used = _ancestors(converted.values())
    for name, tensor in traced.items():
        if _source(tensor) not in used and name not in of_empty_pairs and tensor.any():
            raise file.refusal(f"fits only in part: there is no place for {name[:200]!r}")
    renamed = {_CLIP_ATTENTION.sub(r".\1_proj.lora.", name): each.detach() for name, each in converted.items()}
    return LoraFile(file.use.model_copy(update={"alpha": None}), renamed | of_encoders, {})


def _with_scales_folded(file: LoraFile, index: ParameterIndex) -> tuple[dict[str, Tensor], set[str]]:
    """Each `up` times its pair's scale, so no converter can lose an alpha. Also the names in pairs that add nothing."""
    tensors = dict(file.tensors)
    of_empty_pairs: set[str] = set()
    for (network, layer), names in index.pairs(tensors).items():
        alpha = tensors[names["alpha"]] if "alpha" in names else None
        if "down" not in names or "up" not in names or (alpha is not None and alpha.numel() != 1):
            raise file.refusal(f"fits only in part: {min(names.values())[:200]!r} has no whole pair")
        rank = len(torch.atleast_1d(tensors[names["down"]])) or 1
        scale = file.pair_scale(network, layer, rank, None if alpha is None else float(alpha))
        for name in filter(None, map(names.get, ("up", "up bias"))):
            tensors[name] = tensors[name] if scale == 1 else tensors[name].float() * scale
        if alpha is not None:
            tensors[names["alpha"]] = torch.tensor(float(rank))
        if not tensors[names["up"]].float().any():
            of_empty_pairs.add(names["down"])
    return tensors, of_empty_pairs


def _convert(file: LoraFile, tensors: dict[str, Tensor], loader: str) -> dict[str, Tensor]:
    from diffusers import loaders  # Slow to import, and most servers never need it.

    try:
        converted: dict[str, Tensor] = getattr(loaders, loader).lora_state_dict(tensors)
    except (ValueError, KeyError, RuntimeError, IndexError, AssertionError) as error:
        raise file.refusal(f"fits no layer of this model, or only in part: {one_line(error, 200)}") from error
    return {name: each for name, each in converted.items() if not name.endswith(".alpha")}


def _traced(tensor: Tensor) -> Tensor:
    """A copy that is no leaf, because converters change tensors in place."""
    can_compute = tensor.is_floating_point() and tensor.itemsize > 1
    return tensor.to(tensor.dtype if can_compute else torch.float32, copy=True).requires_grad_().clone()


def _source(traced: Tensor) -> object:
    """The node of the leaf that `_traced` copied."""
    node = traced.grad_fn
    while node is not None and node.next_functions:
        node = node.next_functions[0][0]
    return node


def _ancestors(tensors: Iterable[Tensor]) -> set[object]:
    """The nodes of autograd's graph that lead to these tensors."""
    found: set[object] = set()
    waiting = [each.grad_fn for each in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found
