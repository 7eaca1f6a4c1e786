"""A stream of chunks. Each family adds its own conditioning."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.adapters.decoding.latents import as_output, encode_still
from worldsvc.adapters.decoding.stream import Decoders, without_taehv_cache
from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.noise import Draw, Noise
from worldsvc.adapters.rollout.options import RolloutOptions
from worldsvc.adapters.rollout.state import RolloutState
from worldsvc.sdk import (
    Generation,
    Image,
    JobRequest,
    Model,
    Progress,
    Slices,
    Step,
    Values,
    Video,
    VideoRequest,
    to_device,
)
from worldsvc.sdk.wan import ChunkConditions, FewStepSampler

MODE = "play"


class RolloutModel(Model):
    networks: RolloutNetworks
    journal_length = 128  # Snapshots are rare, because each is gigabytes.
    defers_frames = True
    _reads_own_frames = False  # Then every chunk is decoded at once.
    warm_up_steps = 3  # The third chunk is the first that does all the work of later ones.

    def __init__(
        self, networks: RolloutNetworks, options: RolloutOptions, sampler: FewStepSampler | None = None
    ) -> None:
        self.networks = networks
        self._chunk = options.chunk
        self._size = options.size
        self._video_frames = options.video_frames
        self._decoders = Decoders(networks.decoders, networks.vae, networks.taehv)
        self._noise = Noise()
        self._chunks_until_steady = max(math.ceil(options.window / options.chunk) + 2, self.warm_up_steps)
        self.sampler = sampler or FewStepSampler(networks.transformer, options.timesteps, options.warp, options.shift)
        self.constants = self.sampler.times
        self._device = networks.transformer.device
        self._dtype = networks.transformer.dtype
        self._working_bytes = self._dtype.itemsize * networks.working_elements(options)
        self.workspace_bytes = self._dtype.itemsize * options.window * networks.sizes(options.size).frame_layer_kv

    def warm_up_inputs(self, mode: str) -> list[Values]:
        return [{}] * self._chunks_until_steady

    def warm_up_job(self) -> Generation:
        return self._decoders.warm_up(*self._size[::-1])

    def durable_form(self, items: dict[str, Any]) -> dict[str, Any]:
        return without_taehv_cache(items)

    def encode_image(self, image: Image) -> Slices[NDArray[np.float32]]:
        return encode_still(self.networks.vae, image)

    def decode_deferred(self, step: Step) -> Slices[Video]:
        state = RolloutState(step.session_id, step.manager)
        return Video((yield from self._decoders.decode_deferred(state, self._chunk)))

    def sampler_for(self, state: RolloutState) -> FewStepSampler:
        """That of the next chunk."""
        return self.sampler

    def chunks_to_replay(self, state: RolloutState) -> int:
        """How many of its last chunks a replay must decode. All but the last only bring the decoder's cache right."""
        return 1 + math.ceil(self._decoders.frames_to_settle(state) / self._chunk)

    def noise(self, state: RolloutState) -> Tensor:
        """The noise for each denoising step of the next chunk."""
        vae = self.networks.vae.config
        height, width = (side // vae.spatial_scale for side in state.size[::-1])
        shape = (1, vae.z_dim, self._chunk, height, width)
        steps = len(self.sampler_for(state).timesteps)
        noise = self._noise.take(state.session, Draw(state.seed, state.position, (steps, *shape)))
        if self._device.type == "cuda":  # On a CPU, no core is free to draw ahead.
            following = Draw(state.seed, state.position + self._chunk, (len(self.sampler.timesteps), *shape))
            self._noise.prepare(state.session, following)
        return noise

    def job_bytes(self, request: JobRequest) -> int:
        assert isinstance(request, VideoRequest)
        own_size = self.session_bytes(MODE, {"prompt": request.prompt}) + self._working_bytes
        return own_size * request.width * request.height // math.prod(self._size)

    def _start(self, state: RolloutState, seed: int, size: tuple[int, int], decoder: str | None) -> None:
        state.seed = seed
        state.size = size
        state.decoder = self._decoders.config.choose(decoder)

    def _denoise(self, step: Step, state: RolloutState, conditioning: Slices[ChunkConditions]) -> Slices[Tensor]:
        def sample() -> Slices[Tensor]:  # A replay never starts this generator, and so draws no noise.
            conditions = yield from conditioning
            step.timing.enter("denoise")
            noise = to_device(self.noise(state), self._device)
            return (yield from self.sampler_for(state).denoise(noise, conditions, step.timing.end_denoising_step))

        return step.sample("latents", sample())

    def _decode(self, step: Step, state: RolloutState, latents: Tensor) -> Slices[Values]:
        """The step's outputs, for a chunk that has been appended. A replay leaves out all but its last chunks."""
        if step.steps_to_follow >= self.chunks_to_replay(state):
            return {}
        if step.may_defer_frames and self.defers_frames:
            yield from self._decoders.defer(state, latents)
            return {"deferred_frame_count": self._video_frames(state.position - self._chunk)}
        outputs: dict[str, object] = {"latents": as_output(latents)} if step.wants("latents", unasked=False) else {}
        if step.wants("frames") or self._reads_own_frames:
            step.timing.enter("decode")
            outputs["frames"] = Video((yield from self._decoders.decode(state, latents, step.on_frames)))
        else:
            self._decoders.skip(state, latents)
        return outputs

    def _roll_out(self, step: Step, state: RolloutState, frames: int, inputs: Iterator[Values]) -> Generation:
        """Step a job's own session until it has given that many video frames."""
        while state.video_frames < frames:
            yield Progress(state.video_frames / frames)
            outputs = yield from self.step(step, next(inputs))
            yield outputs["frames"]

    def _as_video(self, frames: NDArray[Any]) -> Tensor:
        """Frames [T, H, W, 3] in [0, 255] as the VAE takes them: [1, 3, T, H, W] in [-1, 1]."""
        scaled = to_device(torch.tensor(frames), self._device) / 127.5 - 1
        return scaled.to(self._dtype).permute(3, 0, 1, 2)[None]
