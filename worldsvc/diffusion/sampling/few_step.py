"""Generating a chunk of latent frames against a KV cache, with a transformer that was distilled to a few steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from worldsvc.diffusion.sampling.renoising import Renoising
from worldsvc.diffusion.sampling.schedule import TRAINING_STEPS, training_sigmas
from worldsvc.diffusion.transformer.attention import Context
from worldsvc.diffusion.transformer.block import Conditions, TimeEmbedding
from worldsvc.diffusion.transformer.model import WanTransformer
from worldsvc.slices import Slices


@dataclass(frozen=True)
class ChunkConditions:
    """What every pass over one chunk reads."""

    start: int  # The position of the chunk's first latent frame.
    context: Context
    cache: Sequence[Tensor] = ()
    channels: Sequence[Tensor] = ()  # Further input channels, concatenated to the latents.
    inserts: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # As in `Conditions`.
    scale_shift: Tensor | None = None  # As in `Conditions`.


class FewStepSampler:
    """Denoises a chunk in a few steps, and computes its blocks of the KV cache.

    `steps` are timesteps on the 0..1000 scale. `shift` applies to the noise levels, and with `warp` to `steps` too.
    A model with a noise table of its own also gives `sigmas` and `noise_sigmas`, as `Renoising` takes them.
    """

    def __init__(
        self,
        transformer: WanTransformer,
        steps: Sequence[int],
        warp: bool,
        shift: float,
        sigmas: Sequence[float] = (),
        noise_sigmas: Sequence[float] = (),
    ) -> None:
        self._transformer = transformer
        self.timesteps: list[float] = list(steps)
        if warp:
            self.timesteps = (TRAINING_STEPS * training_sigmas(shift))[list(steps)].tolist()
        self._sigmas = sigmas or Renoising.sigmas_for(self.timesteps, shift)
        self._noise_sigmas = noise_sigmas
        self.times = {timestep: transformer.embed_time([timestep]) for timestep in (*self.timesteps, 0)}

    def denoise(self, noise: Tensor, chunk: ChunkConditions, on_step: Callable[[], None]) -> Slices[Tensor]:
        """Clean latents [B, C, F, h, w], from float32 noise [steps, B, C, F, h, w]."""
        transformer = self._transformer
        dtype = transformer.dtype
        draws = iter(noise)
        rotation = self._rotation(noise[0], chunk)
        solver = Renoising(self._sigmas, next(draws), draws.__next__, self._noise_sigmas)
        for timestep in self.timesteps:
            time = self.times[timestep]
            sample = solver.sample.to(dtype)
            tokens = transformer.embed(torch.cat([sample, *chunk.channels], dim=1))
            (hidden,) = yield from transformer.run(tokens, _conditions(time, rotation, chunk))
            solver.step(transformer.flow(hidden, time, sample).float())
            on_step()
        return solver.sample.to(dtype)

    def commit(self, latents: Tensor, chunk: ChunkConditions) -> Slices[list[Tensor]]:
        """The KV cache's blocks for clean latents: one for each frame."""
        conditions = _conditions(self.times[0], self._rotation(latents, chunk), chunk)
        return self._transformer.commit(torch.cat([latents, *chunk.channels], dim=1), conditions)

    def _rotation(self, latents: Tensor, chunk: ChunkConditions) -> Tensor:
        frames, height, width = latents.shape[2:]
        return self._transformer.video_rotation(range(chunk.start, chunk.start + frames), height, width)


def _conditions(time: TimeEmbedding, rotation: Tensor, chunk: ChunkConditions) -> Conditions:
    return Conditions(time, rotation, [chunk.context], chunk.cache, chunk.inserts, scale_shift=chunk.scale_shift)
