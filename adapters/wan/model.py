"""One Wan video, in slices."""

import itertools
import math
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.decoding.stream import Decoders
from worldsvc.adapters.overflow import check_finite
from worldsvc.adapters.wan.config import WanConfig
from worldsvc.adapters.wan.networks import Networks
from worldsvc.adapters.wan.schedules import start_run
from worldsvc.adapters.wan.teacache import TeaCache, polynomial
from worldsvc.sdk import (
    Generation,
    Image,
    JobRequest,
    Loras,
    Model,
    Progress,
    ProgressLog,
    Slices,
    Timing,
    Video,
    VideoRequest,
)
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    PATCH,
    TRAINING_STEPS,
    Conditions,
    Context,
    PromptTokenizer,
    TimeEmbedding,
    WanTransformer,
    WanVae,
)

TEXT_LENGTH = 512
# LoRAs of the image-to-video models are often used on the others, which lack these layers.
_IMAGE_ATTENTION = r"[._][kv]_img[._]|img_emb[._]|add_[kv]_proj|norm_added_k|image_embedder"


def working_bytes(
    config: WanConfig, decoders: DecoderConfig, dtype: torch.dtype, width: int, height: int, frames: int
) -> int:
    """The most that a request of this size holds at once."""
    vae = config.vae
    latent_frames = 1 + frames // FRAMES_PER_LATENT
    tokens = latent_frames * width * height // (PATCH * vae.spatial_scale) ** 2
    # They grow with the area. Working them out for a new size would hold up live steps.
    encoder_cache = WanVae.cache_elements(vae, 32, 32)[0] * width * height // 32**2
    decoder_cache = decoders.cache_elements(32, 32) * width * height // 32**2
    vae_activations = vae.activation_elements(height, width)
    denoising = dtype.itemsize * config.experts["transformer"].activation_elements(tokens)
    decoding = dtype.itemsize * (decoder_cache + decoders.activation_elements(height, width))
    encoding = 0
    if config.image == "channels":  # The image's cache is held while the grey frames are encoded.
        encoding = torch.float32.itemsize * (2 * encoder_cache + vae_activations)
    elif config.image == "first_frame":
        encoding = torch.float32.itemsize * (encoder_cache + vae_activations // FRAMES_PER_LATENT)
    return max(denoising, decoding, encoding)


class WanModel(Model):
    networks: Networks

    def __init__(
        self,
        networks: Networks,
        decoders: Decoders,
        config: WanConfig,
        tokenize: PromptTokenizer,
        image_processor: Any,
        warm_up: VideoRequest | None = None,
    ) -> None:
        self.networks = networks
        self._decoders = decoders
        self.config = config
        self.tokenize = tokenize
        self.image_processor = image_processor
        experts = dict(zip(config.experts, networks.experts, strict=True))
        self.loras = Loras(
            experts, None, WanTransformer.diffusers_name, skipped=None if config.clip else _IMAGE_ATTENTION
        )
        self.warm_up_request = warm_up

    def job_bytes(self, request: JobRequest) -> int:
        assert isinstance(request, VideoRequest)
        dtype = self.networks.experts[0].dtype
        return working_bytes(self.config, self._decoders.config, dtype, request.width, request.height, request.frames)

    def warm_up_job(self) -> Generation:
        """One clip from text and one from an image, or only one of them if the model cannot make the other."""
        if (request := self.warm_up_request) is None:
            return
        starts: list[Image | None] = [] if self.config.image == "channels" else [None]
        if self.config.image:
            starts.append(np.zeros((request.height, request.width, 3), np.uint8))
        activity = f"warming up {request.model} for {request.frames} frames of {request.width}x{request.height}"
        progress = ProgressLog(activity)
        for done, image in enumerate(starts):
            progress.show(done / len(starts))
            reports = self.generate(request, image, 0, Timing())
            chunks = (each for each in reports if isinstance(each, Video))
            yield from itertools.islice(chunks, 2)  # Later chunks have the shapes of the second.
        yield from self._decoders.warm_up(request.height, request.width)

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        decoder = self._decoders.network(request.sampling.get("decoder"))
        job = _VideoJob(self, request, output, timing)
        timing.enter("encode")
        yield from job.read_prompts()
        if image is not None:
            yield from job.read_image(image)
        timing.enter("denoise")
        latents = yield from job.denoise()
        timing.enter("decode")
        decode = decoder.start_decoding()
        for latent in latents.split(1, dim=2):
            video = yield from decode(latent)
            yield Video(video)
            yield job.progress()


class _VideoJob:
    """The state of one video while it is generated."""

    def __init__(self, model: WanModel, request: VideoRequest, output: int, timing: Timing) -> None:
        self._model = model
        self._networks = model.networks
        self._config = model.config
        self._request = request
        self._sampling = request.sampling
        self._output = output
        self._timing = timing
        weight = model.networks.vae.post_quant_conv.weight
        scale = model.config.vae.spatial_scale
        self._device = weight.device
        self._dtype = weight.dtype
        latent_frames = 1 + request.frames // FRAMES_PER_LATENT
        self._grid = latent_frames, request.height // scale, request.width // scale
        # Noise is drawn on the host, so that a seed gives on every device what diffusers draws on a CPU.
        self._generator = torch.Generator().manual_seed(request.seed)
        self._guided = self._sampling["guidance_scale"] > 1
        self._texts: list[Tensor] = []
        self._clip: Tensor | None = None
        self._channels: list[Tensor] = []
        self._first_frame: Tensor | None = None
        self._cache: TeaCache | None = None
        self._steps: int = self._sampling["num_inference_steps"]  # Some schedulers take two passes for one.
        self._done = 0

    def progress(self) -> Progress:
        """Count one more denoising step or decoded chunk as done. Both weigh the same."""
        self._done += 1
        total = self._steps + self._grid[0]
        return Progress(self._done / total)

    def read_prompts(self) -> Slices[None]:
        prompts = [self._request.prompt]
        if self._guided:
            prompts.append(self._sampling["negative_prompt"])
        for text in prompts:
            self._texts.append(self._networks.text_encoder(self._model.tokenize(text)))
            yield

    def read_image(self, image: Image) -> Slices[None]:
        picture = PIL.Image.fromarray(image)
        vae = self._networks.vae
        if (tower := self._networks.image_encoder) is not None:
            pixels = self._model.image_processor(images=picture, return_tensors="pt").pixel_values
            self._clip = tower(pixels.to(self._device, self._dtype)).last_hidden_state
            yield
        resized = np.asarray(picture.resize((self._request.width, self._request.height), PIL.Image.Resampling.LANCZOS))
        frame = (2 * (torch.tensor(resized) / 255) - 1).permute(2, 0, 1)[None, :, None].to(self._device)
        latent, cache = yield from vae.encode(frame)
        if self._config.image == "first_frame":
            self._first_frame = latent.to(self._dtype)
            return
        encoded, _ = yield from vae.extend_with_grey(latent, cache, self._grid[0], self._grid[0])
        self._channels = [vae.with_image_mask(encoded.to(self._dtype), starts_with_image=True)]

    def denoise(self) -> Slices[Tensor]:
        """Returns the clean latents, and yields a `Progress` after each step."""
        sampling = self._sampling
        frames, height, width = self._grid
        channels = self._config.vae.z_dim
        timesteps, solver = start_run(
            self._config.sampler,
            sampling["num_inference_steps"],
            sampling.get("flow_shift"),
            self._noise(channels, frames, height, width),
            lambda: self._noise(frames, channels, height, width).transpose(1, 2),  # FastVideo draws frames first.
            self._generator,
        )
        self._steps = len(timesteps)
        active = None
        for step, timestep in enumerate(timesteps):
            is_second = timestep < sampling.get("boundary_ratio", 0) * TRAINING_STEPS
            if (expert := self._networks.experts[is_second]) is not active:
                active = expert
                contexts = self._contexts(expert)
                self._cache = self._new_cache(expert)
                rotation = expert.video_rotation(range(frames), height, width)
            time = self._time(expert, timestep)
            skips = self._cache is not None and self._cache.skips(step, time.modulation[-1])
            branches = [Conditions(time, rotation, each) for each in contexts]
            flows = yield from self._flows(expert, self._with_first_frame(solver.sample), branches, skips)
            second_scale = sampling.get("guidance_scale_2") if is_second else None
            scale = sampling["guidance_scale"] if second_scale is None else second_scale
            solver.step(flows[1].lerp(flows[0], scale) if self._guided else flows[0])
            self._timing.end_denoising_step(skips)
            if self._request is not self._model.warm_up_request:  # The other steps could take many minutes more.
                check_finite(solver.sample, f"after step {step + 1}")
            yield self.progress()
        return self._with_first_frame(solver.sample)

    def _flows(
        self, expert: WanTransformer, sample: Tensor, branches: list[Conditions], skips: bool
    ) -> Slices[list[Tensor]]:
        tokens = expert.embed(torch.cat([sample, *self._channels], dim=1))
        if self._cache is not None and skips:
            hidden = [tokens + residual for residual in self._cache.residuals]
        else:
            hidden = yield from expert.run(tokens, *branches)
            if self._cache is not None:
                self._cache.residuals = [each - tokens for each in hidden]
        return [expert.flow(each, branches[0].time, sample).float() for each in hidden]

    def _time(self, expert: WanTransformer, timestep: float) -> TimeEmbedding:
        if self._first_frame is None:
            return expert.embed_time([timestep])
        frame_tokens = math.prod(self._grid[1:]) // PATCH**2
        other_tokens = frame_tokens * (self._grid[0] - 1)
        return expert.embed_time((0, timestep), (frame_tokens, other_tokens))  # The given frame has no noise.

    def _new_cache(self, expert: WanTransformer) -> TeaCache | None:
        if not (threshold := self._sampling.get("cache_threshold")):
            return None
        is_wan_21 = len(self._networks.experts) == 1 and not self._config.vae.is_residual
        fit = polynomial(expert.config, is_wan_21, self._request.width * self._request.height)
        return TeaCache(threshold, fit, self._steps)

    def _contexts(self, expert: WanTransformer) -> list[list[Context]]:
        """The contexts of each branch of guidance."""
        image = [] if self._clip is None else [expert.image_context(self._clip)]
        return [[expert.text_context(rows, padded_to=TEXT_LENGTH), *image] for rows in self._texts]

    def _with_first_frame(self, sample: Tensor) -> Tensor:
        sample = sample.to(self._dtype)
        return sample if self._first_frame is None else torch.cat([self._first_frame, sample[:, :, 1:]], dim=2)

    def _noise(self, *shape: int) -> Tensor:
        """diffusers draws the noise of all outputs at once, so this does too, and takes its own."""
        batch = torch.randn(self._request.outputs, *shape, generator=self._generator)
        return batch[self._output : self._output + 1].to(self._device, copy=True)
