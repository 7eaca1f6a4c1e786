"""Refusing flags that would have no effect. Only defaults fall back.

A server has one set of flags for all its models. Like `--option`, a flag applies to the models that support it, and the
log names the others. A flag that no model supports stops the start. With `is_strict` False it does not, because
it may be meant for a model that another worker has, or that has been unloaded.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from worldsvc.diffusion import fallbacks
from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.weights import movable
from worldsvc.diffusion.weights.offload import offloaded
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.models.sizing import PlannedModel
from worldsvc.worker.parallel.splittable import can_split

log = logging.getLogger(__name__)

Obstacles = dict[str, str]  # For one model: each flag that it cannot honour, and why.

_FP8_NEEDS = "FP8 needs a GPU of compute capability 8.9 or more, --dtype bfloat16, and pip install 'worldsvc[fp8]'"
_NO_CORE = "it does not use worldsvc's transformer"


def check_device(settings: Settings, names: Sequence[str], device: torch.device, has_fp8: bool) -> None:
    if settings.fp8 and not has_fp8:
        raise refusal("--fp8", ", ".join(names), _FP8_NEEDS)
    if settings.cuda_graphs and device.type != "cuda":
        raise refusal("--cuda-graphs", ", ".join(names), f"the device is {device}")
    if settings.decode_on and device.type != "cuda":
        raise refusal("--decode-on", ", ".join(names), f"the device is {device}, which cannot do two things at once")


def check_outlines(settings: Settings, names: Sequence[str], models: Sequence[PlannedModel]) -> None:
    """Refuse what the networks' structure rules out, before any weights are downloaded."""
    needs_structure = settings.fp8 or settings.compile or settings.cuda_graphs or settings.parallel
    if not (needs_structure or settings.asks_for_offload):
        return
    obstacles = {}
    for name, planned in zip(names, models, strict=True):
        obstacles[name] = {} if planned.outline is None else _structural_obstacles(planned.outline, settings)
    _refuse_unsupported(obstacles)


def check_loaded(
    settings: Settings, networks: Mapping[str, nn.Module], device: torch.device, is_strict: bool = True
) -> None:
    """Check again after loading: an adapter may have no outline, or may not load as it was told to.

    `networks` are by model name.
    """
    obstacles = {
        name: _loading_obstacles(network, settings, device) | _structural_obstacles(network, settings)
        for name, network in networks.items()
    }
    if is_strict:
        _refuse_unsupported(obstacles)
    _warn_of(obstacles)
    if settings.asks_for_offload and settings.offload_to == "host" and device.type == "cpu":
        log.warning("--offload saves no memory on a CPU without --offload-to disk")


def check_deferring(settings: Settings, models: Mapping[str, LoadedModel], is_strict: bool = True) -> list[LoadedModel]:
    """Returns the models that `--decode-on` applies to."""
    if settings.decode_on is None:
        return []
    defers = {name: each.model.defers_frames for name, each in models.items()}
    obstacles = {name: {} if defers[name] else {"--decode-on": "it does not defer its frames"} for name in models}
    if is_strict:
        _refuse_unsupported(obstacles)
    _warn_of(obstacles)
    return [each for name, each in models.items() if defers[name]]


@contextmanager
def forbid_fallbacks(settings: Settings, model: str) -> Iterator[None]:
    """Stop the start if an acceleration that a flag asked for is turned off inside the block."""
    with fallbacks.collect() as messages:
        yield
    for setting, message in messages.items():
        if getattr(settings, setting):
            raise refusal(f"--{setting.replace('_', '-')}", model, message)


def refusal(flag: str, model: str, cause: str) -> StartupError:
    return StartupError(f"{flag} cannot be used with {model}: {cause}")


def _refuse_unsupported(obstacles: Mapping[str, Obstacles]) -> None:
    for flag in next(iter(obstacles.values()), {}):
        if all(flag in causes for causes in obstacles.values()):
            reasons = "; nor with ".join(f"{name}: {causes[flag]}" for name, causes in obstacles.items())
            raise StartupError(f"{flag} cannot be used with {reasons}")


def _warn_of(obstacles: Mapping[str, Obstacles]) -> None:
    for name, causes in obstacles.items():
        for flag, cause in causes.items():
            log.warning("%s does not apply to %s: %s", flag, name, cause)


def _structural_obstacles(networks: nn.Module, settings: Settings) -> Obstacles:
    obstacles = {}
    has_blocks = any(isinstance(module, Block) for module in networks.modules())
    if settings.fp8 and not has_blocks:
        obstacles["--fp8"] = _NO_CORE
    if settings.cuda_graphs and not has_blocks:
        obstacles["--cuda-graphs"] = _NO_CORE
    if settings.compile and not any(hasattr(module, "COMPILED_METHODS") for module in networks.modules()):
        obstacles["--compile"] = "it uses neither worldsvc's transformer nor its VAE"
    if settings.parallel and not can_split(networks):
        obstacles["--parallel"] = "its transformer is neither worldsvc's nor one of diffusers'"
    if settings.asks_for_offload and not movable.components(networks, settings.offload):
        missing = "text encoder" if settings.offload == "text-encoder" else "blocks of linear layers in a ModuleList"
        obstacles[f"--offload {settings.offload}"] = f"it has no {missing}"
    return obstacles


def _loading_obstacles(networks: nn.Module, settings: Settings, device: torch.device) -> Obstacles:
    obstacles = {}
    weights = [parameter for parameter in networks.parameters() if parameter.is_floating_point()]
    if settings.asks_for_offload and not any(map(offloaded, weights)):
        obstacles[f"--offload {settings.offload}"] = "its adapter loads the weights without worldsvc's loaders"
    if not weights:
        return obstacles
    if settings.dtype != "auto" and getattr(torch, settings.dtype) not in {weight.dtype for weight in weights}:
        obstacles[f"--dtype {settings.dtype}"] = "its adapter loaded no weight in that type"
    if settings.device != "auto" and device.type not in {weight.device.type for weight in weights}:
        obstacles[f"--device {settings.device}"] = "its adapter loaded no weight onto that device"
    return obstacles
