"""Filling modules that were built on the meta device, one tensor at a time, straight to their device and dtype."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from worldsvc.diffusion.repository import Repository
from worldsvc.protocol.errors import StartupError, one_line


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, not read yet."""

    file: str
    shape: tuple[int, ...]
    read: Callable[[torch.device], Tensor]


@dataclass(frozen=True)
class Source:
    """Where a parameter comes from, if the checkpoint holds it in another shape."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


Weights: TypeAlias = Mapping[str, Stored]
Locate: TypeAlias = Callable[[str, tuple[int, ...]], str | Source]  # From a parameter's name and shape.


def list_safetensors(repository: Repository, name: str) -> dict[str, Stored]:
    """The tensors of `name`, or of the shards that `name`.index.json lists. Only headers are read."""
    shards = [name]
    if repository.find(f"{name}.index.json"):
        index = repository.document(f"{name}.index.json")
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise StartupError(f"{name}.index.json in {repository.location} has no weight_map")
        shards = sorted({str(PurePosixPath(name).parent / str(shard)) for shard in index["weight_map"].values()})
    weights = {}
    for path in map(repository.file, shards):
        try:
            with safe_open(path, "pt") as file:
                for key in list(file.keys()):
                    shape = tuple(file.get_slice(key).get_shape())
                    weights[key] = Stored(str(path), shape, partial(_read_safetensor, path, key))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"{path} is damaged or incomplete: {one_line(error)}") from error
    return weights


def list_torch(path: Path) -> dict[str, Stored]:
    """The tensors of a flat `.pth` file. It is mapped rather than read, and may hold nothing but data."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StartupError(f"{path} is damaged, or holds more than tensors: {one_line(error, 120)}") from error
    return {name: Stored(str(path), tuple(tensor.shape), tensor.to) for name, tensor in tensors.items()}


def with_lora(base: Stored, down: Stored, up: Stored, scale: float) -> Stored:
    """`base` + `scale` * `up` @ `down`, summed in float32."""

    def read(device: torch.device) -> Tensor:
        return torch.addmm(base.read(device).float(), up.read(device).float(), down.read(device).float(), alpha=scale)

    return replace(base, read=read)


def load(module: nn.Module, weights: Weights, locate: Locate, device: torch.device, dtype: torch.dtype) -> set[str]:
    """Give every parameter its value, after checking all names and shapes. Returns the stored names that were used."""
    sources = {}
    for name, parameter in module.named_parameters():
        found = locate(name, tuple(parameter.shape))
        source = Source(found, tuple(parameter.shape)) if isinstance(found, str) else found
        if (stored := weights.get(source.name)) is None:
            raise StartupError(f"the checkpoint lacks the tensor {source.name}")
        if stored.shape != source.shape:
            shapes = f"has shape {list(stored.shape)}, but the configuration implies {list(source.shape)}"
            raise StartupError(f"the tensor {source.name} in {stored.file} {shapes}")
        sources[parameter] = source
    for parameter, source in sorted(sources.items(), key=lambda pair: weights[pair[1].name].file):
        # The copy cuts the tie to the mapped file, and to the rest of a tensor that is split.
        value = source.convert(weights[source.name].read(device)).to(dtype, copy=True)
        torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=False))  # Tied weights stay tied.
    module.to(device).eval()
    return {source.name for source in sources.values()}


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Apply substitutions of regular expressions, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def parameter_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """What `load` will make of a module on the meta device."""
    return sum(p.numel() for p in module.parameters()) * dtype.itemsize + sum(b.nbytes for b in module.buffers())


def tensors_of(module: nn.Module) -> Iterable[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _read_safetensor(path: Path, name: str, device: torch.device) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor.to(device)
