"""One block of the Wan transformer.

Its arithmetic is in `COMPILED_METHODS`, whose shapes depend only on the number of tokens. Attention runs between those
methods. So one compilation serves every block, every length of cache and every prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.diffusion.transformer.attention import Context, CrossAttention, SelfAttention, attend
from worldsvc.diffusion.transformer.contexts import cross_attend
from worldsvc.diffusion.transformer.sparse_attention import SparseLinearAttention
from worldsvc.diffusion.transformer.workspace import Cache, Workspace


@dataclass(frozen=True)
class TimeEmbedding:
    """The embeddings of a pass's distinct timesteps, in float32."""

    embedding: Tensor  # [timesteps, dim]
    modulation: Tensor  # [timesteps, 6, dim]
    row_of_token: Tensor | None  # [tokens], or None where all tokens share one timestep


@dataclass(frozen=True)
class Conditions:
    """All that a pass reads besides its tokens."""

    time: TimeEmbedding
    rotation: Tensor  # The rotary positions, perhaps with a batch axis in front.
    contexts: Sequence[Context] = ()
    cache: Cache = ()  # Blocks from the transformer's `commit`.
    # By layer: a function that is applied to the tokens between cross-attention and the feed-forward layers.
    inserts: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    other_caches: Sequence[Cache] = ()  # When guidance branches run as one batch: the caches of all but the first.
    # A scale and a shift for each token, applied between self-attention and cross-attention as (1 + scale) * x + shift.
    scale_shift: Tensor | None = None  # [layers, 2, 1, tokens, dim]

    @property
    def caches(self) -> list[Cache]:
        return [self.cache, *self.other_caches]


class Attended(NamedTuple):
    """The result of a block's first half."""

    hidden: Tensor
    query: Tensor | None  # For cross-attention, if there are contexts.
    kv: Tensor  # Of self-attention: [B, 2, tokens, heads, head_dim].


# Self-attention across devices. It takes the queries, the stacked keys and values, and the caches. It returns the
# output, and the keys and values that this device keeps.
Exchange = Callable[["Block", Tensor, Tensor, Sequence[Cache], Workspace], tuple[Tensor, Tensor]]


def per_token(table: Tensor, row_of_token: Tensor | None) -> tuple[Tensor, ...]:
    """Split `table` [timesteps, n, dim] into n tensors that broadcast over the tokens."""
    return (table if row_of_token is None else table[row_of_token]).unbind(1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    normed = functional.layer_norm(x.to(shift.dtype), x.shape[-1:], eps=eps)
    return torch.addcmul(shift, normed, 1 + scale).to(x.dtype)


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(x, update, gate).to(x.dtype)


class Block(nn.Module):
    COMPILED_METHODS = ("_project", "_add_self_attention", "_add_cross_attention", "_feed_forward")

    def __init__(
        self,
        dim: int,
        ffn_dim: int,
        heads: int,
        eps: float,
        has_text_and_image: bool,
        sparse_share: float | None,
        layer: int,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.layer = layer
        self.modulation = nn.Parameter(torch.zeros(1, 6, dim))
        self.self_attn = SelfAttention(dim, heads, eps)
        self.sparse = None if sparse_share is None else SparseLinearAttention(dim // heads, sparse_share)
        self.exchange: Exchange | None = None
        self.norm3 = nn.LayerNorm(dim, eps)
        self.cross_attn = CrossAttention(dim, heads, eps, has_text_and_image)
        self.ffn = nn.Sequential(nn.Linear(dim, ffn_dim), nn.GELU("tanh"), nn.Linear(ffn_dim, dim))

    def attend(self, x: Tensor, conditions: Conditions, workspace: Workspace) -> Attended:
        """The first half: self-attention."""
        time = conditions.time
        query, kv = self._project(x, time.modulation, time.row_of_token, conditions.rotation)
        if self.exchange is None:
            attended = self.attend_to_cache(query, kv, conditions.caches, workspace)
        else:
            attended, kv = self.exchange(self, query, kv, conditions.caches, workspace)
        needs_query = bool(conditions.contexts)
        scale_shift = None if conditions.scale_shift is None else conditions.scale_shift[self.layer]
        hidden, cross_query = self._add_self_attention(
            x, attended, time.modulation, time.row_of_token, scale_shift, needs_query
        )
        return Attended(hidden, cross_query, kv)

    def refine(self, attended: Attended, conditions: Conditions) -> Tensor:
        """The second half: cross-attention, and the feed-forward layers."""
        x, query, _ = attended
        outputs = [] if query is None else [cross_attend(query, each, self.layer) for each in conditions.contexts]
        time = conditions.time
        if (insert := conditions.inserts.get(self.layer)) is None:
            return self._feed_forward(x, time.modulation, time.row_of_token, *outputs)
        x = insert(self._add_cross_attention(x, *outputs))
        return self._feed_forward(x, time.modulation, time.row_of_token)

    def attend_to_cache(self, query: Tensor, kv: Tensor, caches: Sequence[Cache], workspace: Workspace) -> Tensor:
        visible = workspace.join(caches, self.layer, kv)
        return (self.sparse or attend)(query, visible[:, 0], visible[:, 1])

    def keys_and_values(self, x: Tensor, conditions: Conditions) -> Tensor:
        return self._project(x, conditions.time.modulation, conditions.time.row_of_token, conditions.rotation)[1]

    def _project(self, x: Tensor, time: Tensor, rows: Tensor | None, rotation: Tensor) -> tuple[Tensor, Tensor]:
        shift, scale = self._modulations(time, rows, 0, 2)
        return self.self_attn.project(modulate(x, shift, scale, self.eps), rotation)

    def _add_self_attention(
        self,
        x: Tensor,
        attended: Tensor,
        time: Tensor,
        rows: Tensor | None,
        scale_shift: Tensor | None,
        needs_query: bool,
    ) -> tuple[Tensor, Tensor | None]:
        (gate,) = self._modulations(time, rows, 2, 3)
        x = add_gated(x, self.self_attn.o(attended), gate)
        if scale_shift is not None:
            scale, shift = scale_shift.unbind()
            x = torch.addcmul(x + shift, x, scale)  # In bfloat16, 1 + scale would lose most of a small scale.
        return x, self.cross_attn.query(self.norm3(x)) if needs_query else None

    def _add_cross_attention(self, x: Tensor, *outputs: Tensor) -> Tensor:
        return self.cross_attn.add_outputs(x, outputs)

    def _feed_forward(self, x: Tensor, time: Tensor, rows: Tensor | None, *cross_outputs: Tensor) -> Tensor:
        """Cross-attention's outputs are added here, so that the sum and the norm compile into one kernel."""
        x = self.cross_attn.add_outputs(x, cross_outputs)
        shift, scale, gate = self._modulations(time, rows, 3, 6)
        return add_gated(x, self.ffn(modulate(x, shift, scale, self.eps)), gate)

    def _modulations(self, time: Tensor, rows: Tensor | None, start: int, stop: int) -> tuple[Tensor, ...]:
        return per_token((self.modulation + time)[:, start:stop], rows)
