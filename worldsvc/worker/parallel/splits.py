"""The parallel modes of our transformer: what each rank computes, and what the ranks exchange in attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.transformer.workspace import Cache, Workspace
from worldsvc.worker.parallel.group import Team

# Axes of a cache block, and of a context's keys and values. `Conditions.scale_shift` has its tokens there too.
TOKENS = 3
HEADS = 4


class Split:
    """The base class splits nothing. Guidance parallelism uses it, because there each team has one rank."""

    splits_tokens = False
    cache_axis: int | None = None
    context_axis: int | None = None

    def __init__(self, team: Team) -> None:
        self._team = team
        self.token_counts: list[int] = []  # Of the pass whose slice is running.

    def install(self, block: Block) -> None:
        pass


class TensorParallel(Split):
    """Each rank has some heads and some of the feed-forward layers' width."""

    cache_axis: int | None = HEADS
    context_axis: int | None = HEADS

    def install(self, block: Block) -> None:
        block.exchange = self._attend

    def _attend(
        self, block: Block, query: Tensor, own: Tensor, caches: Sequence[Cache], workspace: Workspace
    ) -> tuple[Tensor, Tensor]:
        return block.attend_to_cache(query, own, caches, workspace), own


class Ulysses(TensorParallel):
    """Each rank has some tokens, and trades them for all tokens of some heads around self-attention."""

    splits_tokens = True
    context_axis = None

    def install(self, block: Block) -> None:
        block.exchange = self._ulysses_attention

    def _ulysses_attention(
        self, block: Block, query: Tensor, own: Tensor, caches: Sequence[Cache], workspace: Workspace
    ) -> tuple[Tensor, Tensor]:
        size = self._team.size
        count = query.shape[1]
        projected = torch.cat([query[:, None], own], dim=1)
        by_rank = projected.unflatten(3, (size, -1)).permute(3, 2, 0, 1, 4, 5).flatten(0, 1)
        all_tokens = self._all_to_all(by_rank, [count] * size, self.token_counts).permute(1, 2, 0, 3, 4)
        attended, own = self._attend(block, all_tokens[:, 0], all_tokens[:, 1:], caches, workspace)
        back = self._all_to_all(attended.transpose(0, 1), self.token_counts, [count] * size)
        return back.unflatten(0, (size, count)).permute(2, 1, 0, 3).flatten(2), own

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(result, rows.contiguous(), received, sent, self._team.devices)
        return result


class Ring(Split):
    """Each rank has some tokens and their part of the cache. Keys and values go round, and the results are merged."""

    splits_tokens = True
    cache_axis = TOKENS

    def install(self, block: Block) -> None:
        block.exchange = self._ring_attention

    def _ring_attention(
        self, block: Block, query: Tensor, own: Tensor, caches: Sequence[Cache], workspace: Workspace
    ) -> tuple[Tensor, Tensor]:
        rank = self._team.rank
        size = self._team.size
        ranks = self._team.devices
        kv = workspace.join(caches, block.layer, own).transpose(0, 1).contiguous()
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(size)]
        distributed.all_gather(lengths, torch.tensor([kv.shape[2]]), self._team.hosts)
        parts = []
        for turn in range(1, size):
            arriving = kv.new_empty(*kv.shape[:2], int(lengths[rank - turn]), *kv.shape[3:])
            sending = distributed.P2POp(distributed.isend, kv, group=ranks, group_peer=(rank + 1) % size)
            receiving = distributed.P2POp(distributed.irecv, arriving, group=ranks, group_peer=(rank - 1) % size)
            moves = distributed.batch_isend_irecv([sending, receiving])
            parts.append(_attend_partly(query, kv))
            for move in moves:
                move.wait()
            kv = arriving
        outputs, log_sums = map(torch.stack, zip(*parts, _attend_partly(query, kv), strict=True))
        merged = (outputs * log_sums.softmax(0)[..., None]).sum(0)
        return merged.to(query.dtype).transpose(1, 2).flatten(2), own


def _attend_partly(query: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """The result [B, heads, tokens, head_dim], and the log of its softmax's sum, which only these operators give."""
    heads = [each.transpose(1, 2) for each in (query, *kv)]
    if query.is_cpu:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads)
    else:
        output, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*heads, None, True)
    return output, log_sums[..., : query.shape[1]]


# fsdp computes as Ulysses does, with weights that each half of a block gathers.
SPLITS = {"guidance": Split, "tensor": TensorParallel, "ulysses": Ulysses, "fsdp": Ulysses, "ring": Ring}
