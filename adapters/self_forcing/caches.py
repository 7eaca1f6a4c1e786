"""The family's three policies for the KV cache."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.state import evict, with_sink_moved
from worldsvc.adapters.self_forcing.presets import Options
from worldsvc.adapters.self_forcing.state import StreamState
from worldsvc.sdk import Slices
from worldsvc.sdk.wan import FRAMES_PER_LATENT, ChunkConditions, Context, FewStepSampler


class RollingCache:
    """Each chunk is committed once. When the cache is full, the oldest frames after the sink are evicted."""

    def __init__(self, sampler: FewStepSampler, networks: RolloutNetworks, options: Options) -> None:
        self._sampler = sampler
        self._transformer = networks.transformer
        self._vae = networks.vae
        self._options = options

    def append(self, state: StreamState, latents: Tensor) -> None:
        """Store what later chunks need of a finished one."""
        state.append(latents, keep=0)

    def note_video(self, state: StreamState, video: Tensor) -> None:
        """The same for its frames, unless a replay has left them out."""

    def update(self, state: StreamState, last_context: Context) -> Slices[None]:
        """Before a chunk. `last_context` is the prompt's context that the last chunk had."""
        yield from self.commit(state, last_context)

    def conditions(self, state: StreamState, last_context: Context) -> Slices[ChunkConditions]:
        """Those of the next chunk. It stores nothing, so a replay leaves it out."""
        yield from ()
        return self._conditions(state, state.position, state.text_context, state.kv_cache)

    def commit(self, state: StreamState, context: Context) -> Slices[None]:
        for start in range(state.committed, state.position, self._options.chunk):
            yield from self._extend(state, start, start + self._options.chunk, context, state.kv_cache)

    def _extend(
        self, state: StreamState, start: int, stop: int, context: Context, cache: Sequence[Tensor]
    ) -> Slices[None]:
        conditions = self._conditions(state, start, context, cache)
        blocks = yield from self._sampler.commit(state.frames(start, stop), conditions)
        state.kv_cache = evict((*cache, *blocks), self._options.cached_frames, self._options.sink)
        state.committed = stop

    def _conditions(self, state: StreamState, start: int, context: Context, cache: Sequence[Tensor]) -> ChunkConditions:
        if self._options.positions == "relative":
            gap = start - len(cache) - state.sink_start
            cache = with_sink_moved(self._transformer, cache, self._options.sink, gap)
        return ChunkConditions(start, context, cache)


class RecachingCache(RollingCache):
    """LongLive's policy. When the prompt changes, the window's frames are committed again under the new prompt."""

    def append(self, state: StreamState, latents: Tensor) -> None:
        state.append(latents, keep=self._options.window)

    def update(self, state: StreamState, last_context: Context) -> Slices[None]:
        if state.text_context is not last_context:
            start = max(state.position - self._options.window, 0)
            sink = 0
            if start and self._options.global_sink:
                sink = self._options.sink
            else:
                state.sink_start = start
            yield from self._extend(state, start + sink, state.position, state.text_context, state.kv_cache[:sink])
        yield from super().update(state, last_context)


class RebuildingCache(RollingCache):
    """Krea's policy. The cache is rebuilt for each chunk from the newest frames, with an anchor for the oldest."""

    def append(self, state: StreamState, latents: Tensor) -> None:
        if state.position == 0:
            state.first_latent = latents[:, :, :1].clone()
        state.committed = state.position
        state.append(latents, keep=self._options.cached_frames - 1)

    def note_video(self, state: StreamState, video: Tensor) -> None:
        options = self._options
        if options.has_anchors and state.position > options.chunk:
            # One latent frame of this chunk will be a rebuilt cache's oldest. Its last video frame is the anchor.
            replaced = -options.cached_frames % options.chunk
            picture = video[:, :, FRAMES_PER_LATENT * (replaced + 1 - options.chunk) - 1]
            anchor = picture[:, :, None].to(self._transformer.dtype, copy=True)
            state.anchors = (*state.anchors, anchor)[-anchors_kept(options) :]

    def conditions(self, state: StreamState, last_context: Context) -> Slices[ChunkConditions]:
        options = self._options
        blocks: list[Tensor] = []
        if count := min(state.position, options.cached_frames):
            anchor = state.first_latent
            if options.has_anchors and state.position - state.given >= options.window:
                anchor, _ = yield from self._vae.encode(state.anchors[0])
            after_anchor = state.latents[len(state.latents) - (count - 1) :]
            frames = torch.cat([anchor, *after_anchor], dim=2)
            for chunk in frames.split(options.chunk, dim=2):
                conditions = ChunkConditions(len(blocks), last_context, tuple(blocks))
                blocks += yield from self._sampler.commit(chunk, conditions)
        return ChunkConditions(len(blocks), state.text_context, blocks)

    def commit(self, state: StreamState, context: Context) -> Slices[None]:
        yield from ()


def anchors_kept(options: Options) -> int:
    """How many anchor frames a session keeps: one for each chunk that a rebuilt cache overlaps."""
    return max(math.ceil(options.cached_frames / options.chunk), 1)


CACHES: dict[str, type[RollingCache]] = {"rolling": RollingCache, "recache": RecachingCache, "rebuild": RebuildingCache}
