"""Filling modules that were built on the meta device, one tensor at a time, straight to their device and dtype."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from worldsvc.diffusion.weights import offload, sharding
from worldsvc.diffusion.weights.precision import parameter_dtypes
from worldsvc.progress import tracked
from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.repository import Repository

_HOST = torch.device("cpu")
_LORA_DOWN = re.compile(r"(.*)\.lora_A((?:\.default)?\.weight)")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, not read yet."""

    file: str
    shape: tuple[int, ...]
    read: Callable[[torch.device], Tensor]
    is_scaled: bool = False  # The file has codes and a scale, and `read` gives their product.


@dataclass(frozen=True)
class Source:
    """The stored tensor that a parameter comes from, when `convert` must first reshape or cut it."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


StoredTensors: TypeAlias = Mapping[str, Stored]
Locate: TypeAlias = Callable[[str, tuple[int, ...]], str | Source]  # Finds a parameter, given its name and shape.


def list_safetensors(repository: Repository, name: str) -> dict[str, Stored]:
    """The tensors of `name`, or of the shards that `name`.index.json lists. Only headers are read."""
    index = f"{name}.index.json"
    shards = shard_names(repository, index, repository.document(index)) if repository.find(index) else [name]
    return {key: stored for shard in shards for key, stored in list_shard(repository.file(shard)).items()}


def shard_names(repository: Repository, name: str, index: object) -> list[str]:
    """From the content of the index file `name`."""
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise StartupError(f"{name} in {repository.location} has no weight_map")
    return sorted({str(PurePosixPath(name).parent / str(shard)) for shard in index["weight_map"].values()})


def list_shard(path: Path) -> dict[str, Stored]:
    try:
        with _open_safetensors(path) as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} is damaged or incomplete: {one_line(error)}") from error
    return {key: Stored(str(path), shape, partial(_read_safetensor, path, key)) for key, shape in shapes.items()}


def list_torch(path: Path, containers: Sequence[str] = ()) -> dict[str, Stored]:
    """The tensors of a `.pt` or `.pth` file: those under the first key of `containers` that it has, or at its top.

    The file is memory-mapped, and is refused if it holds anything but data.
    """
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StartupError(f"{path} is damaged, or holds more than tensors: {one_line(error, 120)}") from error
    if isinstance(content, dict):
        content = next((content[key] for key in containers if key in content), content)
    entries = content.items() if isinstance(content, dict) else ()
    weights = {
        str(name): Stored(str(path), tuple(each.shape), each.to) for name, each in entries if isinstance(each, Tensor)
    }
    if not weights:
        places = [*(f"under {key}" for key in containers), "at its top"]
        raise StartupError(f"{path} has no tensors {' or '.join(places)}")
    return weights


def shape_of(weights: StoredTensors, name: str) -> tuple[int, ...]:
    if name not in weights:
        raise StartupError(f"the checkpoint lacks the tensor {name}")
    return weights[name].shape


def merge_lora(weights: StoredTensors, alpha: float | None, rank: int | None = None) -> dict[str, Stored]:
    """Merge each pair of PEFT's tensors into its layer's weight. `alpha` and `rank` default to the pair's own rank."""
    merged = dict(weights)
    for match in filter(None, map(_LORA_DOWN.fullmatch, weights)):
        layer = f"{match[1]}.weight"
        down = match[0]
        up = f"{match[1]}.lora_B{match[2]}"
        shape, down_shape, up_shape = (shape_of(weights, name) for name in (layer, down, up))
        if (*up_shape[:1], *down_shape[1:]) != shape or up_shape[1:] != down_shape[:1]:
            raise StartupError(f"the LoRA of {match[1]} does not fit its weight of shape {list(shape)}")
        scale = 1 if alpha is None else alpha / (rank or down_shape[0])
        merged[layer] = _with_lora(weights[layer], merged.pop(down), merged.pop(up), scale)
    return merged


def load(
    module: nn.Module, weights: StoredTensors, locate: Locate, device: torch.device, dtype: torch.dtype
) -> set[str]:
    """Give every parameter its value, after checking all names and shapes. Returns the stored names that were used."""
    sources = _find_sources(module, weights, locate)
    dtypes = _by_name(module, parameter_dtypes(module, dtype))
    offloader = offload.active()
    offloaded = offloader.register(module) if offloader else set()
    unused = _unused_parameters(module)

    def fill(name: str) -> None:
        parameter = module.get_parameter(name)
        if parameter in unused:
            value = _placeholder(parameter.shape, device, dtypes[name])
        else:
            source = sources[name]
            stored = source.convert(weights[source.name].read(_HOST if parameter in offloaded else device))
            if not stored.is_floating_point():
                file = weights[source.name].file
                raise StartupError(f"the tensor {source.name} in {file} holds integers, and has no scale")
            # A view would keep the mapped file alive, or the whole of a tensor that was split.
            value = stored.to(dtypes[name], copy=True)
        torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=False))  # Tied weights stay tied.
        if offloader and parameter in offloaded:
            offloader.store(parameter, value)

    by_file = sorted(sources, key=lambda name: weights[sources[name].name].file)
    files = dict.fromkeys(weights[sources[name].name].file for name in by_file)
    others = f" and {len(files) - 1} more" if len(files) > 1 else ""
    for task in tracked(f"loading {next(iter(files), '')}{others}", _loading_tasks(module, by_file, fill)):
        task()
    module.to(device).eval()
    return {source.name for source in sources.values()}


def place(network: nn.Module, device: torch.device) -> None:
    """Move a network that a library has loaded on the host to the device, or offload it if `--offload` asks."""
    if offloader := offload.active():
        for parameter in offloader.register(network):
            offloader.store(parameter, parameter.data)
    unused = _unused_parameters(network)
    for parameter in network.parameters():
        if parameter in unused:
            parameter.data = _placeholder(parameter.shape, device, parameter.dtype)
        elif device.type == "cpu":  # It is a view of a mapped file, whose alignment would change the rounding.
            parameter.data = parameter.data.clone()
    network.to(device)


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Apply substitutions of regular expressions, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def parameter_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """How many bytes a module on the meta device will take after `load`."""
    parameters = sum(each.numel() * kind.itemsize for each, kind in parameter_dtypes(module, dtype).items())
    return parameters + sum(buffer.nbytes for buffer in module.buffers())


def weight_bytes(networks: nn.Module, dtype: torch.dtype) -> dict[str, int]:
    """The bytes of each child of `networks` once it is loaded in `dtype`. The networks may be on the meta device."""
    return {name: parameter_bytes(network, dtype) for name, network in networks.named_children()}


def tensors_of(module: nn.Module) -> Iterable[Tensor]:
    """Its parameters and buffers. A quantised or sharded weight has no storage itself, so its parts are given."""
    for tensor in (*module.parameters(), *module.buffers()):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        parts = [tensor] if flatten is None else [getattr(tensor, name) for name in flatten()[0]]
        yield from (part for part in parts if isinstance(part, Tensor))


def _find_sources(module: nn.Module, weights: StoredTensors, locate: Locate) -> dict[str, Source]:
    """By the parameter's name. A reference to the parameter itself would keep it whole after its block is sharded."""
    sources = {}
    for name, parameter in module.named_parameters():
        found = locate(name, tuple(parameter.shape))
        source = Source(found, tuple(parameter.shape)) if isinstance(found, str) else found
        if (shape := shape_of(weights, source.name)) != source.shape:
            shapes = f"has shape {list(shape)}, but the configuration implies {list(source.shape)}"
            raise StartupError(f"the tensor {source.name} in {weights[source.name].file} {shapes}")
        sources[name] = source
    return sources


def _by_name(module: nn.Module, dtypes: Mapping[Tensor, torch.dtype]) -> dict[str, torch.dtype]:
    return {name: dtypes[parameter] for name, parameter in module.named_parameters()}


def _loading_tasks(module: nn.Module, names: list[str], fill: Callable[[str], None]) -> list[Callable[[], None]]:
    """A rank of a group fills and shards one block at a time. Blocks come first, while its device is still empty."""
    tasks: list[Callable[[], None]] = []
    remaining = dict.fromkeys(names)
    if sharder := sharding.active():
        for prefix, block in sharder.blocks(module).items():
            for name, _ in block.named_parameters(prefix):
                tasks.append(partial(fill, name))
                del remaining[name]
            tasks.append(partial(sharder.shard, block))
    return tasks + [partial(fill, name) for name in remaining]


def _unused_parameters(network: nn.Module) -> set[Tensor]:
    sharder = sharding.active()
    return sharder.unused_parameters(network) if sharder else set()


def _placeholder(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory. Unlike a meta tensor, they let a model compute its constants as it is constructed."""
    return torch.zeros((), device=device, dtype=dtype).expand(shape)


def _with_lora(base: Stored, down: Stored, up: Stored, scale: float) -> Stored:
    """`base` + `scale` * `up` @ `down`, summed in float32."""

    def read(device: torch.device) -> Tensor:
        return torch.addmm(base.read(device).float(), up.read(device).float(), down.read(device).float(), alpha=scale)

    return replace(base, read=read)


def _open_safetensors(path: Path) -> safe_open:
    """By default the file would be mapped, which Linux refuses if it is larger than the host's memory."""
    return safe_open(path, "pt", backend="pread")


def _read_safetensor(path: Path, name: str, device: torch.device) -> Tensor:
    with _open_safetensors(path) as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor.to(device)
