"""Turning each block into one rank's share of it: split, fused and quantised."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldsvc.diffusion import acceleration
from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.weights.sharding import Sharding
from worldsvc.settings import Settings
from worldsvc.worker.models import accelerating
from worldsvc.worker.parallel.splittable import leader_only_parameters


class RankShare(Sharding):
    """Of one model. `split` divides a block, or whole networks, among the ranks."""

    def __init__(
        self, device: torch.device, settings: Settings, split: Callable[[nn.Module], None], is_follower: bool
    ) -> None:
        self._device = device
        self._split = split
        self._is_follower = is_follower
        self._is_fsdp = "fsdp" in settings.parallel
        self._uses_fp8 = settings.fp8
        self._sharded: set[nn.Module] = set()

    @property
    def is_quantised(self) -> bool:
        return self._uses_fp8 and bool(self._sharded)

    def blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        return {name: module for name, module in network.named_modules() if isinstance(module, Block)}

    def shard(self, block: nn.Module) -> None:
        """fsdp shards weights that are already fused and quantised. The other modes must split the layers first."""
        if self._is_fsdp:
            self._fuse_and_quantise(block)
            self._split(block)
        else:
            self._split(block)
            self._fuse_and_quantise(block)
        self._sharded.add(block)

    def unused_parameters(self, network: nn.Module) -> set[Tensor]:
        return leader_only_parameters(network) if self._is_follower else set()

    def finish(self, networks: nn.Module) -> None:
        """Shard the blocks that an adapter has loaded by its own means, and hand the networks to the group."""
        for block in self.blocks(networks).values():
            if block not in self._sharded:
                self.shard(block)
        self._split(networks)

    def _fuse_and_quantise(self, block: nn.Module) -> None:
        if accelerating.fuses_on(self._device):
            acceleration.fuse_projections(block)
        if self._uses_fp8:  # If a rank lacks FP8, the first block finds that out for all.
            self._uses_fp8 = acceleration.quantise_to_fp8(block, self._device)
