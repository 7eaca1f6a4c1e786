"""The Wan transformer, with a causal cache that belongs to the caller. Parameters have Wan's released names.

It works on tokens, so an adapter can append its own (actions, a robot's state) between `embed` and `run`. It can
also put modules of its own inside the blocks, through `Conditions.inserts`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.diffusion.transfers import to_device
from worldsvc.diffusion.transformer import names, rope, window
from worldsvc.diffusion.transformer.attention import Context, CrossAttention
from worldsvc.diffusion.transformer.block import Block, Conditions, TimeEmbedding, modulate, per_token
from worldsvc.diffusion.transformer.contexts import join_contexts
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.slices import Slices

PATCH = 2  # A token covers PATCH x PATCH latent pixels of one frame.
# Up to this many tokens, guidance branches run faster as one batch: the weights are read once, and larger matrix
# products use a GPU better.
_JOINT_TOKENS_ON_CPU = 512
_JOINT_TOKENS_ON_GPU = 2048


@dataclass(frozen=True)
class TransformerConfig:
    """The sizes of a Wan transformer, under the names of Wan's own code."""

    dim: int
    ffn_dim: int
    num_heads: int
    num_layers: int
    in_dim: int
    out_dim: int
    freq_dim: int = 256
    text_dim: int | None = 4096  # None: there is no text, and the image takes its place in cross-attention.
    image_dim: int | None = None  # The width of CLIP's tokens, for models that read them.
    eps: float = 1e-6
    sparse_share: float | None = None  # For sparse-linear self-attention: the share of keys that it reads exactly.

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def has_text_and_image(self) -> bool:
        return self.text_dim is not None and self.image_dim is not None

    def kv_elements(self, tokens: int) -> int:
        """How many numbers the keys and values of all layers take, in a cache or a context."""
        return self.num_layers * 2 * tokens * self.dim

    def activation_elements(self, tokens: int) -> int:
        """The most numbers that a pass holds: the feed-forward layers' activations, and copies of the tokens."""
        return tokens * (2 * self.ffn_dim + 8 * self.dim)

    def pass_flops(self, tokens: int, visible: int) -> int:
        """The operations of a pass in which so many tokens attend to `visible` keys, a context's included."""
        weights = 6 * self.dim**2 + 2 * self.dim * self.ffn_dim
        return self.num_layers * tokens * (2 * weights + 4 * self.dim * visible)

    def text_elements(self, tokens: int, padded_to: int) -> int:
        """How many numbers a `text_context` takes. All padding is one row, and each row has a bias."""
        rows = tokens + (tokens < padded_to)
        return self.kv_elements(rows) + rows


class Head(nn.Module):
    COMPILED_METHODS = ("_project",)

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.zeros(1, 2, config.dim))
        self.head = nn.Linear(config.dim, config.out_dim * PATCH**2)

    def forward(self, x: Tensor, time: TimeEmbedding) -> Tensor:
        rows = None if time.row_of_token is None else time.row_of_token[: x.shape[1]]
        return self._project(x, time.embedding, rows)

    def _project(self, x: Tensor, time: Tensor, rows: Tensor | None) -> Tensor:
        shift, scale = per_token(self.modulation + time[:, None], rows)
        patches: Tensor = self.head(modulate(x, shift, scale, self.eps))
        return patches


class ImageEmbedding(nn.Module):
    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.proj = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, dim), nn.LayerNorm(dim)
        )


class WanTransformer(nn.Module):
    """A denoising pass is `embed`, `run` and `flow`. `commit` turns clean latents into blocks of the KV cache."""

    CACHE_BATCH_AXIS = 2  # Of a block of the KV cache.

    def __init__(self, config: TransformerConfig, workspace: Workspace | None = None) -> None:
        super().__init__()
        self.config = config
        self.workspace = workspace or Workspace()
        dim = config.dim
        self.patch_embedding = nn.Conv3d(config.in_dim, dim, (1, PATCH, PATCH), stride=(1, PATCH, PATCH))
        if config.text_dim is not None:
            self.text_embedding = nn.Sequential(nn.Linear(config.text_dim, dim), nn.GELU("tanh"), nn.Linear(dim, dim))
        self.time_embedding = nn.Sequential(nn.Linear(config.freq_dim, dim), nn.SiLU(), nn.Linear(dim, dim))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(dim, 6 * dim))
        if config.image_dim is not None:
            self.img_emb = ImageEmbedding(config.image_dim, dim)
        sizes = dim, config.ffn_dim, config.num_heads, config.eps, config.has_text_and_image, config.sparse_share
        self.blocks = nn.ModuleList(Block(*sizes, layer) for layer in range(config.num_layers))
        self.head = Head(config)

    @property
    def device(self) -> torch.device:
        return self.patch_embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of its tokens and latents."""
        return self.patch_embedding.weight.dtype

    @staticmethod
    def diffusers_name(name: str) -> str:
        """A parameter's name in diffusers' files."""
        return names.diffusers_name(name)

    def float32_parameters(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Wan computes all that comes from the timestep in float32."""
        yield from self.time_embedding.parameters()
        yield from self.time_projection.parameters()
        yield from (block.modulation for block in self._blocks)
        yield self.head.modulation

    def embed(self, latents: Tensor) -> Tensor:
        """Latents [B, in_dim, F, H, W] as tokens [B, tokens, dim], ordered by frame, row and column."""
        batch, channels, frames, height, width = latents.shape
        patches = latents.reshape(batch, channels, frames, height // PATCH, PATCH, width // PATCH, PATCH)
        patches = patches.permute(0, 2, 3, 5, 1, 4, 6).reshape(batch, -1, channels * PATCH**2)
        return functional.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

    def video_rotation(self, positions: Sequence[int], height: int, width: int) -> Tensor:
        """The rotary positions of the tokens that `embed` makes from latent frames of this size."""
        return rope.video_rotation(positions, height // PATCH, width // PATCH, self.config.head_dim, self.device)

    def embed_time(self, timesteps: Sequence[float], tokens: Sequence[int] = ()) -> TimeEmbedding:
        """Embed timesteps on the 0..1000 scale. With several, `tokens` says how many successive tokens take each."""
        weight = self.head.modulation
        distinct = list(dict.fromkeys(timesteps))
        angles = rope.angles(distinct, self.config.freq_dim)
        features = to_device(torch.cat([angles.cos(), angles.sin()], dim=1).float(), weight.device)
        embedding = self.time_embedding(features.to(weight.dtype))
        row_of_token = None
        if len(distinct) > 1:
            rows = [distinct.index(step) for step, count in zip(timesteps, tokens, strict=True) for _ in range(count)]
            row_of_token = to_device(torch.tensor(rows), weight.device)
        modulation = self.time_projection(embedding).unflatten(1, (6, -1))
        return TimeEmbedding(embedding, modulation, row_of_token)

    def text_context(self, rows: Tensor, padded_to: int = 0) -> Context:
        """Project a text encoder's rows [B, n, text_dim], as if rows of zeros followed up to `padded_to`.

        Wan attends to that padding. The rows of padding are equal, so one is kept, with log(count) added to its logit.
        """
        padding = padded_to - rows.shape[1]
        if padding > 0:
            rows = functional.pad(rows, (0, 0, 0, 1))
        bias = rows.new_zeros(1, 1, 1, rows.shape[1])
        bias[..., -1].fill_(math.log(max(padding, 1)))
        embedded = self.text_embedding(rows)
        return Context(torch.stack([block.cross_attn.project(embedded) for block in self._blocks]), bias)

    def image_context(self, features: Tensor) -> Context:
        """Project CLIP's tokens [B, n, image_dim]."""
        embedded = self.img_emb.proj(features)
        project = CrossAttention.project_image if self.config.has_text_and_image else CrossAttention.project
        return Context(torch.stack([project(block.cross_attn, embedded) for block in self._blocks]))

    def run(self, tokens: Tensor, *branches: Conditions) -> Slices[list[Tensor]]:
        """Pass tokens [B, tokens, dim] through every block, once for each branch of guidance.

        Each token attends to the whole cache and to all other tokens. Branches may differ only in their contexts and
        caches, and the caches must be of one length.
        """
        if _run_faster_together(tokens, branches):
            (hidden,) = yield from self._run(tokens.repeat(len(branches), 1, 1), [_batched(branches)])
            return list(hidden.chunk(len(branches)))
        return (yield from self._run(tokens, [_batched([each]) for each in branches]))

    def commit(self, latents: Tensor, conditions: Conditions) -> Slices[list[Tensor]]:
        """The cache blocks of clean latents: [layers, 2, B, tokens, heads, head_dim] for each frame.

        Each block owns its storage, so dropping a frame from a cache frees it.
        """
        return (yield from self.commit_each(latents, conditions))[0]

    def commit_each(self, latents: Tensor, *branches: Conditions) -> Slices[list[list[Tensor]]]:
        """`commit` for each branch of guidance."""
        tokens = self.embed(latents)
        frames = latents.shape[2]
        sizes = [tokens.shape[1] // frames] * frames
        if _run_faster_together(tokens, branches):
            batch = tokens.repeat(len(branches), 1, 1)
            return (yield from self._cache_blocks_by_branch(batch, _batched(branches), sizes))
        results = []
        for conditions in branches:
            results.append((yield from self.cache_blocks(tokens, conditions, sizes)))
        return results

    def moved(self, block: Tensor, frames: int) -> Tensor:
        """A block of the KV cache, as if its frame had been committed `frames` positions later."""
        return window.moved(block, frames)

    def cache_blocks(self, tokens: Tensor, conditions: Conditions, sizes: list[int]) -> Slices[list[Tensor]]:
        """The keys and values of a pass, cut into blocks with `sizes` tokens."""
        return (yield from self._cache_blocks_by_branch(tokens, _batched([conditions]), sizes))[0]

    def flow(self, hidden: Tensor, time: TimeEmbedding, like: Tensor) -> Tensor:
        """The velocity [B, out_dim, F, H, W], from the video tokens at the start of `hidden`. `like` gives F, H, W."""
        batch, _, frames, height, width = like.shape
        rows = height // PATCH
        columns = width // PATCH
        patches: Tensor = self.head(hidden[:, : frames * rows * columns], time)
        patches = patches.view(batch, frames, rows, columns, PATCH, PATCH, -1)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)

    @property
    def _blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def _run(self, tokens: Tensor, branches: Sequence[Conditions]) -> Slices[list[Tensor]]:
        """The first self-attention comes before any context is read, so the branches share its result."""
        first, *others = self._blocks
        shared = first.attend(tokens, branches[0], self.workspace)
        results = []
        for conditions in branches:
            yield
            hidden = first.refine(shared, conditions)
            for block in others:
                yield
                attended = block.attend(hidden, conditions, self.workspace)
                yield
                hidden = block.refine(attended, conditions)
            results.append(hidden)
        return results

    def _cache_blocks_by_branch(
        self, tokens: Tensor, conditions: Conditions, sizes: list[int]
    ) -> Slices[list[list[Tensor]]]:
        """The cache blocks of each branch in the batch."""
        layers = self.config.num_layers
        branches = len(conditions.caches)
        stored: list[Tensor] = []
        for block in self._blocks:
            # Of the last layer only the keys and values are needed, unless an insert or another device awaits the rest.
            runs_whole = block.layer < layers - 1 or block.layer in conditions.inserts or block.exchange is not None
            attended = block.attend(tokens, conditions, self.workspace) if runs_whole else None
            kv = block.keys_and_values(tokens, conditions) if attended is None else attended.kv
            by_branch = kv.transpose(0, 1).chunk(branches, dim=1)
            parts = [part for branch in by_branch for part in branch.split(sizes, dim=2)]
            stored = stored or [part.new_empty(layers, *part.shape) for part in parts]
            for frame, part in zip(stored, parts, strict=True):
                frame[block.layer] = part
            if attended is not None:
                tokens = block.refine(attended, conditions)
                yield
        return [stored[start : start + len(sizes)] for start in range(0, len(stored), len(sizes))]


def _run_faster_together(tokens: Tensor, branches: Sequence[Conditions]) -> bool:
    limit = _JOINT_TOKENS_ON_GPU if tokens.is_cuda else _JOINT_TOKENS_ON_CPU
    return len(branches) > 1 and len(tokens) == 1 and tokens.shape[1] <= limit and not branches[0].inserts


def _batched(branches: Sequence[Conditions]) -> Conditions:
    """The conditions of a batch of these branches, with their prompts padded."""
    first, *others = branches
    by_kind = zip(*(branch.contexts for branch in branches), strict=True)
    contexts = [join_contexts(_once_if_shared(each)) for each in by_kind]
    return replace(first, contexts=contexts, other_caches=[branch.cache for branch in others])


def _once_if_shared(contexts: Sequence[Context]) -> Sequence[Context]:
    return contexts[:1] if all(each is contexts[0] for each in contexts) else contexts
