"""How a device's memory is divided, from configurations alone. `worldsvc plan` prints it, and a worker follows it."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import nn

from worldsvc.diffusion.acceleration import is_worth_quantising
from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.weights import movable
from worldsvc.diffusion.weights.loading import parameter_bytes
from worldsvc.diffusion.weights.precision import parameter_dtypes
from worldsvc.sdk.adapter import Adapter, MemoryPlan
from worldsvc.settings import Settings
from worldsvc.worker.parallel.splittable import sharded_layers

log = logging.getLogger(__name__)

GPU_MARGIN = 384 << 20  # For the allocator's rounding, and the workspaces of cuBLAS and cuDNN.
SHARE_OF_HOST = 0.5  # Other programs use the host's memory too.


def session_budget(free: int, is_gpu: bool) -> int:
    """What session state may take, of the bytes that weights and steps leave free."""
    budget = free - GPU_MARGIN if is_gpu else int(SHARE_OF_HOST * free)
    return max(budget, 0)


@dataclass(frozen=True)
class PlannedModel:
    """One model, before it is loaded."""

    adapter: Adapter
    dtype: torch.dtype
    plan: MemoryPlan
    has_plan: bool = True

    @classmethod
    def from_adapter(cls, adapter: Adapter, dtype: torch.dtype) -> Self:
        """If planning fails, the plan is empty: the model may still load, and if not, loading gives a better error."""
        try:
            planner = copy.deepcopy(adapter)  # Files that planning reads must not enter the adapter's fingerprint.
            return cls(planner, dtype, planner.plan(dtype))
        except Exception as error:
            log.debug("no memory plan: %r", error)
            empty = MemoryPlan(weights={}, items={}, session=0, on_request={}, workspace=0)
            return cls(adapter, dtype, empty, has_plan=False)

    @cached_property
    def outline(self) -> nn.Module | None:
        """The networks on the meta device."""
        return self.adapter.outline() if self.has_plan else None

    @cached_property
    def blocks(self) -> list[Block]:
        modules = () if self.outline is None else self.outline.modules()
        return [module for module in modules if isinstance(module, Block)]

    def movable_bytes(self, offload: str) -> list[list[int]]:
        """For each component that this mode offloads, the size of each group of layers."""
        if offload == "none" or self.outline is None:
            return []
        dtypes = parameter_dtypes(self.outline, self.dtype)
        sizes = {parameter: parameter.numel() * dtype.itemsize for parameter, dtype in dtypes.items()}
        return [
            component.group_bytes(sizes)
            for network in self.outline.children()
            for component in movable.components(network, offload)
        ]

    def saved_by_fp8(self) -> int:
        """Each weight shrinks from two bytes to one, and each row gains a float32 scale."""
        if self.dtype != torch.bfloat16:
            return 0
        return sum(
            layer.in_features * layer.out_features - torch.float32.itemsize * layer.out_features
            for block in self.blocks
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear) and is_worth_quantising(layer, name)
        )

    def sharded_bytes(self, block: Block, fp8: bool) -> int:
        """Of the block's matrices that `tensor` and `fsdp` divide among the ranks."""
        nbytes = 0
        for name, layer in sharded_layers(block).items():
            is_quantised = fp8 and self.dtype == torch.bfloat16 and is_worth_quantising(layer, name)
            nbytes += layer.weight.numel() * (1 if is_quantised else self.dtype.itemsize)
        return nbytes


@dataclass(frozen=True)
class Sizing:
    """All of a worker's models on one device: in a parallel group, the leader's, which is the fullest.

    Quantities are in bytes.
    """

    models: Sequence[PlannedModel]
    memory: int  # What the worker can use of its device.
    is_gpu: bool
    has_fp8: bool
    settings: Settings

    def with_settings(self, **settings: object) -> Self:
        return replace(self, settings=self.settings.model_copy(update=settings))

    def resolve_offload(self, budget: int | None = None) -> Self:
        """Decide `--offload auto`: offload the text encoder if one session, or `budget`, would not fit otherwise."""
        if self.settings.offload != "auto":
            return self
        resident = self.with_settings(offload="none")
        needed = max(self.session, budget or 0)
        if not self.is_gpu or resident.has_room_for(needed):
            return resident
        offloaded = self.with_settings(offload="text-encoder")
        return offloaded if offloaded.spare > resident.spare else resident

    def has_room_for(self, session_bytes: int) -> bool:
        return self.weights_while_loading <= self.memory and self.spare >= session_bytes

    @property
    def knows_device_weights(self) -> bool:
        """Only an outline shows which weights are offloaded or sharded."""
        keeps_all_weights = self.settings.offload == "none" and self._weight_shards == 1
        return keeps_all_weights or all(model.outline is not None for model in self.models)

    @property
    def is_complete(self) -> bool:
        """Whether the plans account for everything that will be on the device."""
        return self.knows_device_weights and not self.settings.parallel

    @property
    def offloaded_weights(self) -> int:
        return sum(map(sum, self._movable))

    @property
    def weights_while_loading(self) -> int:
        """The most weights that are on the device at once.

        On one device, FP8 shrinks them only after loading. A rank of a group shrinks each block as it is read.
        """
        whole = self._unquantised_weights + self._fetched_weights
        if not self.settings.parallel:
            return whole
        block_sizes = [parameter_bytes(block, model.dtype) for model in self.models for block in model.blocks]
        transient = max([self._fetched_weights, *block_sizes])
        return min(whole, self.weights_while_serving + transient)

    @property
    def weights_while_serving(self) -> int:
        """The weights that stay on the device."""
        saved_by_fp8 = sum(model.saved_by_fp8() for model in self.models if self._quantises(model))
        saved_by_sharding = sum(map(self._saved_by_sharding, self.models))
        return self._unquantised_weights - saved_by_fp8 - saved_by_sharding

    @property
    def working(self) -> int:
        """What steps need. Steps of different models interleave, so their needs add up."""
        workspace = sum(model.plan.workspace for model in self.models)
        steps = sum(model.plan.working for model in self.models)
        # A model's text encoder has left the device again before its step reaches its peak.
        if self.settings.offload == "text-encoder" and len(self.models) == 1:
            return workspace + max(steps, self._fetched_weights)
        return workspace + steps + self._fetched_weights

    @property
    def session(self) -> int:
        return max(model.plan.session for model in self.models)

    @property
    def spare(self) -> int:
        """Negative if even the weights and a step do not fit."""
        margin = GPU_MARGIN if self.is_gpu else 0
        return self.memory - self.weights_while_serving - self.working - margin

    @property
    def budget(self) -> int:
        if self.weights_while_loading > self.memory:
            return 0
        free = self.memory - self.weights_while_serving - self.working
        return session_budget(free, self.is_gpu)

    def _quantises(self, model: PlannedModel) -> bool:
        wants_fp8 = self.settings.fp8 or model.adapter.prefers_fp8
        return wants_fp8 and self.has_fp8 and not self.settings.moves_transformer

    def _saved_by_sharding(self, model: PlannedModel) -> int:
        if self._weight_shards == 1:
            return 0
        sizes = [model.sharded_bytes(block, self._quantises(model)) for block in model.blocks]
        own_share = sum(sizes) // self._weight_shards
        gathered_block = max(sizes, default=0) if "fsdp" in self.settings.parallel else 0
        return sum(sizes) - own_share - gathered_block

    @property
    def _weight_shards(self) -> int:
        """How many ranks divide the blocks' matrices among them."""
        return self.settings.parallel.get("tensor") or self.settings.parallel.get("fsdp") or 1

    @property
    def _unquantised_weights(self) -> int:
        weights = sum(sum(model.plan.weights.values()) for model in self.models)
        offload_frees_memory = self.is_gpu or self.settings.offload_to == "disk"
        return weights - self.offloaded_weights if offload_frees_memory else weights

    @property
    def _fetched_weights(self) -> int:
        """The most offloaded weights that are on the device at once."""
        return movable.peak_fetched_bytes(self._movable, self.settings.offload, self.settings.prefetch)

    @cached_property
    def _movable(self) -> list[list[int]]:
        return [sizes for model in self.models for sizes in model.movable_bytes(self.settings.offload)]
