"""A rank's share of a block's weights.

The layers stay `nn.Linear`s of plain tensors, so they are fused, quantised and compiled as on one device. torch's
DTensor and `fully_shard` would not allow that: they wrap the weights, and `fully_shard`'s hooks cannot be compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.worker.parallel.group import Team, bytes_of
from worldsvc.worker.parallel.splittable import sharded_layers

# The layers that each half of a block runs, by how their names begin.
_HALVES = {"attend": ("self_attn.", "cross_attn.q"), "refine": ("cross_attn.o", "ffn.")}


def keep_some_heads(block: Block, team: Team) -> None:
    """Tensor parallelism, as in Megatron-LM: some of the heads, and as much of the feed-forward layers' width."""
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "cross_attn.q", "ffn.0"):
        block.set_submodule(name, _ColumnParallelLinear(block.get_submodule(name), team))
    for name in ("self_attn.o", "cross_attn.o", "ffn.2"):
        block.set_submodule(name, _RowParallelLinear(block.get_submodule(name), team))
    for name in ("self_attn.norm_q", "self_attn.norm_k", "cross_attn.norm_q"):
        block.set_submodule(name, _ParallelNorm(block.get_parameter(f"{name}.weight"), block.eps, team))


class _ColumnParallelLinear(nn.Linear):
    """It gives this rank's share of the outputs."""

    def __init__(self, whole: nn.Module, team: Team) -> None:
        weight = _share(whole.get_parameter("weight"), 0, team)
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight = weight
        self.bias = _share(whole.get_parameter("bias"), 0, team)


class _RowParallelLinear(nn.Linear):
    """It reads this rank's share of the inputs, and the ranks add their outputs up."""

    def __init__(self, whole: nn.Module, team: Team) -> None:
        weight = _share(whole.get_parameter("weight"), 1, team)
        bias = whole.get_parameter("bias")
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight = weight
        self.bias = nn.Parameter(torch.zeros_like(bias) if team.rank else bias, requires_grad=False)
        self._ranks = team.devices

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        distributed.all_reduce(output, group=self._ranks)
        return output


class _ParallelNorm(nn.Module):
    """Wan's RMS norm is over all heads, so the ranks add their squares up."""

    def __init__(self, weight: Tensor, eps: float, team: Team) -> None:
        super().__init__()
        self.weight = _share(weight, 0, team)
        self._eps = eps
        self._width = len(weight)
        self._ranks = team.devices

    def forward(self, x: Tensor) -> Tensor:
        squares = x.float().square().sum(-1, keepdim=True)
        distributed.all_reduce(squares, group=self._ranks)
        return (x * torch.rsqrt(squares / self._width + self._eps)).to(x.dtype) * self.weight


def _share(whole: Tensor, axis: int, team: Team) -> nn.Parameter:
    part = whole.chunk(team.size, axis)[team.rank]
    return nn.Parameter(part.clone(memory_format=torch.contiguous_format), requires_grad=False)


class ShardedWeights:
    """Fully sharded blocks. Their matrices all lie in one block's room, where each half gathers its own as it starts.

    A half runs within one slice, so passes may interleave.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._room: dict[object, Tensor] = {}  # By the layer's name, shape and dtype, since models differ.
        # Its name from torch 2.13 on, and before.
        self._gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)

    def shard(self, block: Block) -> None:
        layers = sharded_layers(block)
        for half, beginnings in _HALVES.items():
            shards = [self._shard(name, layer) for name, layer in layers.items() if name.startswith(beginnings)]
            setattr(block, half, self._after_gathering(shards, getattr(block, half)))

    def _shard(self, name: str, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        """The bytes of the layer's matrix, and this rank's shard of them. FP8's scales stay whole, like the bias."""
        matrix = next(each for each in tensors_of(layer) if each.shape == layer.weight.shape)
        shard = bytes_of(matrix.contiguous()).chunk(self._team.size)[self._team.rank].clone()
        layer.register_buffer("shard", shard, persistent=False)  # So that it counts among the weights.
        key = name, matrix.shape, matrix.dtype
        if key not in self._room:
            self._room[key] = matrix.new_empty(matrix.shape)
        matrix.data = self._room[key]
        return bytes_of(matrix), shard

    def _after_gathering(self, shards: list[tuple[Tensor, Tensor]], half: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            for matrix, shard in shards:
                self._gather(matrix, shard, self._team.devices)
            return half(*arguments)

        return run
