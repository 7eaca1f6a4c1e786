"""DreamZero's transformer passes: committing observed frames, and denoising the next frames and actions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldsvc.adapters.dreamzero.config import BLOCK, DreamZeroConfig
from worldsvc.adapters.dreamzero.holding import HeldActions
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.adapters.dreamzero.step_cache import STEPS, StepCache
from worldsvc.sdk import Slices, Timing, to_device
from worldsvc.sdk.wan import TRAINING_STEPS, Conditions, Context, TimeEmbedding, UniPC, rope, shift_sigma

# These are in no file of the release: the authors' server has them built in.
SHIFT = 5.0
GUIDANCE = 5.0
SEED = 1140
SIGMAS = tuple(shift_sigma(0.999 * (1 - step / STEPS), SHIFT) for step in range(STEPS + 1))


@dataclass(frozen=True)
class Branch:
    """One side of classifier-free guidance."""

    contexts: tuple[Context, Context]  # Text and image.
    cache: tuple[Tensor, ...]


class Sampler:
    def __init__(self, networks: Networks, config: DreamZeroConfig, options: Options) -> None:
        self._networks = networks
        self._transformer = networks.transformer
        self._config = config
        self._options = options
        self._device = networks.transformer.device
        self._dtype = networks.transformer.dtype
        decoupled = options.decouple_inference_noise
        if decoupled is None:
            decoupled = config.head.decouple_inference_noise
        self._video_sigmas = SIGMAS
        if decoupled:
            final = config.head.video_inference_final_noise
            self._video_sigmas = tuple(sigma * (SIGMAS[0] - final) / SIGMAS[0] + final for sigma in SIGMAS)
        self._clean_time = self._transformer.embed_time([0])
        self._times = [self._embed_step(step) for step in range(STEPS)]

    @property
    def constants(self) -> object:
        return self._clean_time, self._times

    def commit(
        self, latents: Tensor, condition: Tensor, position: int, branches: Sequence[Branch]
    ) -> Slices[tuple[tuple[Tensor, ...], ...]]:
        """Each branch's cache, with the observed `latents` appended at `position`."""
        rotation = self._video_rotation(position, latents.shape[2])
        inputs = torch.cat([latents, condition], dim=1)
        conditions = [Conditions(self._clean_time, rotation, branch.contexts, branch.cache) for branch in branches]
        blocks = yield from self._transformer.commit_each(inputs, *conditions)
        return tuple((*branch.cache, *new) for branch, new in zip(branches, blocks, strict=True))

    def denoise(
        self,
        state: Tensor,
        condition: Tensor,
        position: int,
        branches: Sequence[Branch],
        seed: int,
        want_video: bool,
        timing: Timing,
        held: HeldActions | None = None,
    ) -> Slices[tuple[Tensor, Tensor | None]]:
        """Normalised actions [1, horizon, action_dim], and latents [1, C, 2, h, w] if they are wanted.

        `branches` are the positive prompt's and the negative's.
        """
        head = self._config.head
        networks = self._networks
        video = UniPC(self._video_sigmas, self.noise(seed, 1, self._config.vae.z_dim, BLOCK, *self._config.latent_size))
        actions = UniPC(SIGMAS, self.noise(seed, 1, head.action_horizon, head.action_dim))
        state_token = networks.state_encoder(to_device(state.to(self._dtype), self._device))
        rotation = self._block_rotation(position)
        schedule = StepCache(self._options)
        for step, (time, action_time) in enumerate(self._times):
            if schedule.evaluates(step):
                video_tokens = self._transformer.embed(torch.cat([video.sample.to(self._dtype), condition], dim=1))
                action_tokens = networks.action_encoder(actions.sample.to(self._dtype), action_time)
                tokens = torch.cat([video_tokens, action_tokens, state_token], dim=1)
                # Guidance affects only the video, and after the last pass no action depends on the video.
                needed = branches if want_video or not schedule.is_last(step) else branches[:1]
                conditions = [Conditions(time, rotation, branch.contexts, branch.cache) for branch in needed]
                hidden = yield from self._transformer.run(tokens, *conditions)
                action_velocity = networks.action_decoder(hidden[0][:, video_tokens.shape[1] : -1]).float()
                flows = [self._transformer.flow(each, time, video.sample).float() for each in hidden]
                video_velocity = flows[-1].lerp(flows[0], GUIDANCE)
                schedule.observe(step, video_velocity)
            video.step(video_velocity)
            actions.step(action_velocity if held is None else held.steer(actions.sample, action_velocity, SIGMAS[step]))
            timing.end_denoising_step()
        return actions.sample, video.sample.to(self._dtype) if want_video else None

    def noise(self, seed: int, *shape: int) -> Tensor:
        """Each draw has a new generator, as in the authors' code. The solver then works in float32.

        A GPU's generator gives other numbers than a CPU's. The reference for float32 was computed on a CPU.
        """
        source = torch.device("cpu") if self._dtype == torch.float32 else self._device
        generator = torch.Generator(source).manual_seed(seed)
        noise = torch.randn(shape, generator=generator, device=source, dtype=self._dtype)
        return to_device(noise, self._device).float()

    def _embed_step(self, step: int) -> tuple[TimeEmbedding, Tensor]:
        video_timestep = math.floor(TRAINING_STEPS * self._video_sigmas[step])
        action_timestep = math.floor(TRAINING_STEPS * SIGMAS[step])
        video_tokens = BLOCK * self._config.dit.frame_seqlen
        robot_tokens = self._config.head.action_horizon + 1
        time = self._transformer.embed_time((video_timestep, action_timestep), (video_tokens, robot_tokens))
        return time, self._networks.action_encoder.time_code(action_timestep)

    def _video_rotation(self, position: int, frames: int) -> Tensor:
        return self._transformer.video_rotation(range(position, position + frames), *self._config.latent_size)

    def _block_rotation(self, position: int) -> Tensor:
        """Action tokens are numbered across the whole window. The state token's position is its block's number."""
        block = (position - 1) // BLOCK
        horizon = self._config.head.action_horizon
        robot = rope.angles([*range(block * horizon, (block + 1) * horizon), block], self._transformer.config.head_dim)
        return torch.cat([self._video_rotation(position, BLOCK), rope.rotation(robot, self._device)])
