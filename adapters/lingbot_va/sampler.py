"""Passes of the transformer against a session's cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldsvc.adapters.lingbot_va.cache import Cache
from worldsvc.adapters.lingbot_va.streams import Stream
from worldsvc.sdk import Slices, Timing
from worldsvc.sdk.wan import Conditions, Context, TimeEmbedding, WanTransformer


@dataclass
class Sampler:
    """For one request. Each pass first makes room for its own tokens in `cache`, even if it keeps nothing."""

    transformer: WanTransformer
    contexts: Sequence[Context]  # The prompt's, and with guidance the empty prompt's.
    cache: Cache
    capacity: int
    position: int

    def make_room(self, stream: Stream, frames: int) -> None:
        self.cache = self.cache.cut_to(self.capacity - frames * stream.frame_tokens)

    def denoise(
        self, stream: Stream, noise: Tensor, first: Tensor | None, steps: int, timing: Timing
    ) -> Slices[Tensor]:
        """The sample after so many steps. `first` is an episode's first frame. The caller has made room."""
        branches = 2 if stream.guidance > 1 else 1
        times = stream.times if first is None else stream.first_times
        rotation = self._rotation(stream, noise)
        sample = _beginning_with(first, noise, stream.frame_axis)
        for step in range(steps):
            conditions = self._conditions(times[step], rotation)[:branches]
            hidden = yield from self.transformer.run(stream.embed(sample), *conditions)
            positive, *negative = (stream.flow(each, times[step], sample) for each in hidden)
            velocity = negative[0].lerp(positive, stream.guidance) if negative else positive
            sample = sample + (stream.sigmas[step + 1] - stream.sigmas[step]) * velocity
            sample = _beginning_with(first, sample, stream.frame_axis)
            timing.end_denoising_step()
        return sample

    def keep(self, stream: Stream, sample: Tensor, time: TimeEmbedding, is_predicted: bool) -> Slices[None]:
        """Add a pass to the cache of each branch."""
        self.make_room(stream, sample.shape[stream.frame_axis])
        tokens = stream.embed(sample)
        blocks = []
        for conditions in self._conditions(time, self._rotation(stream, sample)):
            blocks += yield from self.transformer.cache_blocks(tokens, conditions, [tokens.shape[1]])
        self.cache = self.cache.with_entry(tuple(blocks), is_predicted)

    def _rotation(self, stream: Stream, sample: Tensor) -> Tensor:
        return stream.rotation(range(self.position, self.position + sample.shape[stream.frame_axis]))

    def _conditions(self, time: TimeEmbedding, rotation: Tensor) -> list[Conditions]:
        return [
            Conditions(time, rotation, (context,), self.cache.branch(number))
            for number, context in enumerate(self.contexts)
        ]


def _beginning_with(first: Tensor | None, sample: Tensor, axis: int) -> Tensor:
    if first is None:
        return sample
    return torch.cat([first, sample.narrow(axis, 1, sample.shape[axis] - 1)], dim=axis)
