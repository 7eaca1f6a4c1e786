"""Loading each model, and making it ready to serve."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.offload import Offload
from worldsvc.protocol.description import Description
from worldsvc.sdk.adapter import Adapter, Model, Values
from worldsvc.settings import Settings
from worldsvc.worker.models.accelerating import accelerate, compile_and_record
from worldsvc.worker.models.dummy_inputs import dummy_inputs
from worldsvc.worker.models.sharding import RankShare


@dataclass(frozen=True)
class LoadedModel:
    description: Description
    model: Model
    fingerprint: str  # A stored session can continue on any model with the same fingerprint.

    def blank_inputs(self, mode: str, prompt: str) -> Values:
        return {**dummy_inputs(self.description.modes[mode].inputs), "prompt": prompt}


def load_models(
    adapters: list[Adapter],
    device: torch.device,
    dtype: torch.dtype,
    workspace: Workspace,
    settings: Settings,
    offload: Offload | None = None,
    split: Callable[[nn.Module], None] | None = None,
    is_follower: bool = False,
) -> Iterator[LoadedModel]:
    """A follower's models have only the weights that it needs for the transformers' passes."""
    for adapter in adapters:
        model_settings = settings.model_copy(update={"fp8": settings.fp8 or adapter.prefers_fp8})
        share = None if split is None else RankShare(device, model_settings, split, is_follower)
        with offload.loading() if offload else nullcontext(), share.loading() if share else nullcontext():
            model = adapter.load(device, dtype, workspace)
        workspace.reserve(model.workspace_bytes // _head_shards(settings), device)
        description = adapter.describe()
        if share is not None:
            description = _without_single_device_features(description)
            model.loras = None
            share.finish(model.networks)
            compile_and_record(model.networks, device, workspace, model_settings)
            is_quantised = share.is_quantised
        elif settings.moves_transformer:
            is_quantised = False
        else:
            is_quantised = accelerate(model.networks, device, workspace, model_settings, fuse=model.loras is None)
        fingerprint = f"{adapter.fingerprint()}/{dtype}"
        if is_quantised:
            model.loras = None
            fingerprint += "/fp8"
        yield LoadedModel(description, model, fingerprint)


def _head_shards(settings: Settings) -> int:
    """How many ranks share the attention heads. Ring attention shares tokens, perhaps unevenly, and does not count."""
    return math.prod(degree for mode, degree in settings.parallel.items() if mode not in ("guidance", "ring"))


def _without_single_device_features(description: Description) -> Description:
    """A parallel group offers no LoRAs and no block cache, because only its leader would know of them."""
    image = description.image
    if image is not None:
        sampling = {name: default for name, default in image.sampling.items() if name != "cache_threshold"}
        image = image.model_copy(update={"sampling": sampling})
    return description.model_copy(update={"lora_targets": (), "image": image})
