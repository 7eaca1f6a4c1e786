"""A stream of chunks. Each family adds its own conditioning."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from worldsvc.adapters.rollout.noise import Draw, Noise
from worldsvc.adapters.rollout.options import RolloutOptions
from worldsvc.sdk import (
    Generation,
    Item,
    JobRequest,
    Model,
    Progress,
    SessionState,
    SessionView,
    Slices,
    Step,
    Values,
    Video,
    VideoRequest,
    Workspace,
    to_device,
)
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    PATCH,
    ChunkConditions,
    FewStepSampler,
    TransformerConfig,
    VaeConfig,
    WanTransformer,
    WanVae,
)

MODE = "play"


def evict(blocks: Sequence[Tensor], limit: int, sink: int = 0) -> tuple[Tensor, ...]:
    """At most `limit` blocks of a KV cache: the first `sink`, and the newest."""
    excess = max(len(blocks) - limit, 0)
    return (*blocks[:sink], *blocks[sink + excess :])


class RolloutState(SessionView):
    """A chunk enters the KV cache after its reply. So the cache ends at `committed`, which may lag `position`."""

    seed: Item[int] = Item()
    size: Item[tuple[int, int]] = Item()  # Of the video, width first.
    position: Item[int] = Item(int)  # How many latent frames there have been.
    committed: Item[int] = Item(int)
    latents: Item[tuple[Tensor, ...]] = Item(tuple)  # The newest frames, each [1, C, 1, h, w].
    kv_cache: Item[tuple[Tensor, ...]] = Item(tuple)
    vae_decoder_cache: Item[tuple[Tensor, ...]] = Item(tuple)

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


@dataclass(frozen=True)
class Sizes:
    """Counts of tensor elements, for video of one size. A frame is a latent frame."""

    latent: int
    frame_tokens: int
    frame_kv: int  # Of all layers.
    frame_layer_kv: int
    encoder_cache: int
    decoder_cache: int


class RolloutNetworks(nn.Module):
    def __init__(self, transformer: TransformerConfig, vae: VaeConfig, workspace: Workspace | None) -> None:
        super().__init__()
        self.transformer = WanTransformer(transformer, workspace)
        self.vae = WanVae(vae)

    def sizes(self, video_size: tuple[int, int]) -> Sizes:
        width, height = video_size
        vae = self.vae.config
        transformer = self.transformer.config
        latent_pixels = width * height // vae.spatial_scale**2
        tokens = latent_pixels // PATCH**2
        encoder_cache, decoder_cache = WanVae.cache_elements(vae, height, width)
        return Sizes(
            latent=vae.z_dim * latent_pixels,
            frame_tokens=tokens,
            frame_kv=transformer.kv_elements(tokens),
            frame_layer_kv=2 * transformer.dim * tokens,
            encoder_cache=encoder_cache,
            decoder_cache=decoder_cache,
        )

    def chunk_flops(self, options: RolloutOptions, context_tokens: int, committed_frames: int) -> int:
        """The operations of a chunk with a full window: denoising it, decoding it, and committing so many frames."""
        frame_tokens = self.sizes(options.size).frame_tokens
        frames = len(options.timesteps) * options.chunk + committed_frames
        visible = options.window * frame_tokens + context_tokens
        _, decoding = WanVae.frame_flops(self.vae.config, *options.size[::-1])
        return self.transformer.config.pass_flops(frames * frame_tokens, visible) + options.chunk * decoding

    def working_elements(self, options: RolloutOptions) -> int:
        """The most numbers in a step's activations, and in the decoder's old cache, which stays until the step ends."""
        sizes = self.sizes(options.size)
        decoding = self.vae.config.activation_elements(*options.size[::-1])
        denoising = self.transformer.config.activation_elements(options.window * sizes.frame_tokens)
        return sizes.decoder_cache + max(decoding, denoising)


class RolloutModel(Model):
    networks: RolloutNetworks
    journal_length = 128  # Snapshots are rare, because each is gigabytes.
    warm_up_steps = 3  # The third chunk is the first that does all the work of later ones.

    def __init__(self, networks: RolloutNetworks, options: RolloutOptions) -> None:
        self.networks = networks
        self._chunk = options.chunk
        self._noise = Noise()
        self._chunks_until_steady = max(math.ceil(options.window / options.chunk) + 2, self.warm_up_steps)
        self.sampler = FewStepSampler(networks.transformer, options.timesteps, options.warp, options.shift)
        self.constants = self.sampler.times
        self._device = networks.transformer.device
        self._dtype = networks.transformer.dtype
        self._pixels = math.prod(options.size)
        self._working_bytes = self._dtype.itemsize * networks.working_elements(options)
        # One more than the decoder remembers, because with an empty cache it treats a frame as a stream's first.
        self._decoder_chunks = math.ceil((networks.vae.decoder_memory + 1) / options.chunk)
        self.workspace_bytes = self._dtype.itemsize * options.window * networks.sizes(options.size).frame_layer_kv

    def warm_up_inputs(self, mode: str) -> list[Values]:
        return [{}] * self._chunks_until_steady

    def noise(self, state: RolloutState) -> Tensor:
        """The noise for each denoising step of the next chunk."""
        vae = self.networks.vae.config
        height, width = (side // vae.spatial_scale for side in state.size[::-1])
        shape = (len(self.sampler.timesteps), 1, vae.z_dim, self._chunk, height, width)
        draw = Draw(state.seed, state.position, shape)
        noise = self._noise.take(state.session, draw)
        if self._device.type == "cuda":  # On a CPU, no core is free to draw ahead.
            self._noise.prepare(state.session, draw._replace(position=draw.position + self._chunk))
        return noise

    def job_bytes(self, request: JobRequest) -> int:
        assert isinstance(request, VideoRequest)
        own_size = self.session_bytes(MODE, {"prompt": request.prompt}) + self._working_bytes
        return own_size * request.width * request.height // self._pixels

    def _denoise(self, step: Step, state: RolloutState, conditioning: Slices[ChunkConditions]) -> Slices[Tensor]:
        def sample() -> Slices[Tensor]:  # A replay never starts this generator, and so draws no noise.
            conditions = yield from conditioning
            step.timing.enter("denoise")
            noise = to_device(self.noise(state), self._device)
            return (yield from self.sampler.denoise(noise, conditions, step.timing.end_denoising_step))

        return step.sample("latents", sample())

    def _decode(self, step: Step, state: RolloutState, latents: Tensor) -> Slices[Tensor | None]:
        """None in a replay, if so many chunks follow that they alone decide the decoder's cache."""
        if step.steps_to_follow >= self._decoder_chunks:
            return None
        step.timing.enter("decode")
        video, cache = yield from self.networks.vae.decode(latents, state.vae_decoder_cache, on_frames=step.on_frames)
        state.vae_decoder_cache = tuple(cache)
        return video

    def _roll_out(self, step: Step, state: RolloutState, frames: int, inputs: Iterator[Values]) -> Generation:
        """Step a job's own session until it has given that many video frames."""
        while state.video_frames < frames:
            yield Progress(state.video_frames / frames)
            outputs = yield from self.step(step, next(inputs))
            video: Video = outputs["frames"]
            yield video

    def _as_video(self, frames: NDArray[np.uint8]) -> Tensor:
        """Frames [T, H, W, 3] as the VAE takes them: [1, 3, T, H, W] in [-1, 1]."""
        scaled = to_device(torch.tensor(frames), self._device) / 127.5 - 1
        return scaled.to(self._dtype).permute(3, 0, 1, 2)[None]
