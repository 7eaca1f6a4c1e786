"""What every stream holds, and the window of its KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldsvc.adapters.decoding.stream import DecoderState
from worldsvc.sdk import Item, SessionState
from worldsvc.sdk.wan import FRAMES_PER_LATENT, WanTransformer


class RolloutState(DecoderState):
    """A chunk enters the KV cache after its reply. So the cache ends at `committed`, which may lag `position`."""

    seed: Item[int] = Item()
    size: Item[tuple[int, int]] = Item()  # Of the video, width first.
    position: Item[int] = Item(int)  # How many latent frames there have been.
    committed: Item[int] = Item(int)
    latents: Item[tuple[Tensor, ...]] = Item(tuple)  # The newest frames, each [1, C, 1, h, w].
    kv_cache: Item[tuple[Tensor, ...]] = Item(tuple)

    @property
    def session(self) -> SessionState:
        return self._session

    @property
    def video_frames(self) -> int:
        """How many video frames there have been. The first latent frame gives only one."""
        return 1 + FRAMES_PER_LATENT * (self.position - 1) if self.position else 0

    def frames(self, start: int, stop: int) -> Tensor:
        """The latent frames at these positions."""
        oldest = self.position - len(self.latents)
        return torch.cat(self.latents[start - oldest : stop - oldest], dim=2)

    def append(self, latents: Tensor, keep: int) -> None:
        """Add frames, and keep the newest `keep`. Frames that are not committed yet are always kept."""
        self.position += latents.shape[2]
        frames = (*self.latents, *(frame.clone() for frame in latents.split(1, dim=2)))
        uncommitted = self.position - self.committed
        self.latents = frames[-max(keep, uncommitted) :]


def evict(blocks: Sequence[Tensor], limit: int, sink: int = 0) -> tuple[Tensor, ...]:
    """At most `limit` blocks of a KV cache: the first `sink`, and the newest."""
    excess = max(len(blocks) - limit, 0)
    return (*blocks[:sink], *blocks[sink + excess :])


def with_sink_moved(transformer: WanTransformer, cache: Sequence[Tensor], sink: int, gap: int) -> Sequence[Tensor]:
    """The cache for relative positions, which number the visible frames 0, 1, 2...

    Attention depends only on differences of position. So it is enough to move the sink forward, over the gap that
    evicted frames have left.
    """
    if not gap:
        return cache
    return (*(transformer.moved(block, gap) for block in cache[:sink]), *cache[sink:])
