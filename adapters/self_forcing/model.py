"""A stream that text steers."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.rollout.model import MODE, RolloutModel
from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.state import RolloutState
from worldsvc.adapters.self_forcing.caches import CACHES, anchors_kept
from worldsvc.adapters.self_forcing.presets import Options
from worldsvc.adapters.self_forcing.prompts import Prompts
from worldsvc.adapters.self_forcing.state import StreamState
from worldsvc.sdk import Generation, Image, Slices, Step, Timing, Values, VideoRequest, Workspace, bad_input
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    FewStepSampler,
    PromptTokenizer,
    TextConfig,
    TextEncoder,
    TransformerConfig,
    fit_image,
)


class Networks(RolloutNetworks):
    def __init__(
        self, transformer: TransformerConfig, decoders: DecoderConfig, text: TextConfig, workspace: Workspace | None
    ) -> None:
        super().__init__(transformer, decoders, workspace)
        self.text_encoder = TextEncoder(text)

    def session_elements(self, options: Options, prompt_tokens: int, text_length: int) -> dict[str, int]:
        """The most numbers that each item of a session holds."""
        sizes = self.sizes(options.size)
        config = self.transformer.config
        items = self.decoder_elements(options) | {"latents": options.chunk * sizes.latent}
        if options.cache == "rebuild":
            items["latents"] = max(options.cached_frames - 1, options.chunk) * sizes.latent
            items["first_latent"] = sizes.latent
            if options.has_anchors:
                items["anchors"] = anchors_kept(options) * 3 * math.prod(options.size)
        else:
            items["kv_cache"] = options.cached_frames * sizes.frame_kv
        if options.cache == "recache":
            items["latents"] = options.window * sizes.latent
        if options.blend > 1:  # The previous prompt is part of a blend, and may have had any length.
            prompt_tokens = text_length
            items["blend_rows"] = 2 * text_length * (config.text_dim or 0)
        return items | {"text_context": self.text_elements(prompt_tokens, text_length)}


class SelfForcingModel(RolloutModel):
    networks: Networks

    def __init__(
        self, networks: Networks, tokenize: PromptTokenizer, options: Options, text_length: int, scaling: str
    ) -> None:
        super().__init__(networks, options)
        self.tokenize = tokenize
        self._options = options
        self._text_length = text_length
        self._prompts = Prompts(networks.text_encoder, networks.transformer, text_length, options.blend)
        self._cache = CACHES[options.cache](self.sampler, networks, options)
        self._scaling = scaling
        self._reads_own_frames = options.has_anchors
        self.defers_frames = not options.has_anchors
        self.first_sampler = self.sampler
        if options.first_timesteps:
            transformer = networks.transformer
            self.first_sampler = FewStepSampler(transformer, options.first_timesteps, options.warp, options.shift)
        self.constants = self.sampler.times, self.first_sampler.times
        self.scratch_bytes = self._dtype.itemsize * options.scratch_frames * networks.sizes(options.size).frame_kv

    def warm_up_inputs(self, mode: str) -> list[Values]:
        """The prompt changes in the last step. With `recache`, whose shapes depend on the position, in every step."""
        count = self._chunks_until_steady
        if self._options.cache == "recache":
            prompts = ["a" if index % 2 else "" for index in range(count)]
        else:
            prompts = [""] * (count - 1) + ["a"]
        return [{"prompt": prompt} for prompt in prompts]

    def sampler_for(self, state: RolloutState) -> FewStepSampler:
        assert isinstance(state, StreamState)
        return self.first_sampler if state.position == state.given else self.sampler

    def chunks_to_replay(self, state: RolloutState) -> int:
        return super().chunks_to_replay(state) + (anchors_kept(self._options) if self._options.has_anchors else 0)

    def session_bytes(self, mode: str, inputs: Values) -> int:
        tokens = len(self.tokenize(inputs.get("prompt", "")))
        items = self.networks.session_elements(self._options, tokens, self._text_length)
        given_frames = len(inputs.get("frames", ())) // FRAMES_PER_LATENT
        given_latents = given_frames * self.networks.sizes(self._options.size).latent
        return self._dtype.itemsize * (sum(items.values()) + given_latents)

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        state = StreamState(step.session_id, step.manager)
        self._start(state, seed or 0, self._options.size, inputs.get("decoder"))
        if "image" in inputs and "frames" in inputs:
            raise bad_input("frames", "give either frames or an image")
        frames = inputs["image"][None] if "image" in inputs else inputs.get("frames")
        if frames is not None:
            for _ in self._start_from(step, state, frames):
                yield

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = StreamState(step.session_id, step.manager)
        step.timing.enter("encode")
        last_context = state.text_context if state.prompt_ids else None
        self._prompts.advance(state, self.tokenize(inputs.get("prompt", "")))
        yield
        step.timing.enter("commit")
        last_context = last_context or state.text_context
        yield from self._cache.update(state, last_context)
        latents = yield from self._denoise(step, state, self._cache.conditions(state, last_context))
        return (yield from self.take(step, state, latents))

    def finalize(self, step: Step) -> Slices[None]:
        state = StreamState(step.session_id, step.manager)
        if state.prompt_ids:  # Frames given at the start cannot be committed before the first prompt.
            yield from self._cache.commit(state, state.text_context)

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        step = Step.for_job(MODE, timing)
        state = StreamState(step.session_id, step.manager)
        self._start(state, request.seed + output, (request.width, request.height), request.sampling.get("decoder"))
        if image is not None:
            yield from self._start_from(step, state, image[None])
        yield from self._roll_out(step, state, request.frames, itertools.repeat({"prompt": request.prompt}))

    def take(self, step: Step, state: StreamState, latents: Tensor) -> Slices[Values]:
        """Append a generated or a given chunk to the stream, and decode it."""
        self._cache.append(state, latents)
        outputs = yield from self._decode(step, state, latents)
        if "frames" in outputs:
            self._cache.note_video(state, outputs["frames"].tensor)
        return outputs

    def _start_from(self, step: Step, state: StreamState, frames: NDArray[np.uint8]) -> Generation:
        """Only whole chunks can be given, so a single picture is repeated to fill the first chunk."""
        first = self._options.video_frames(0)
        later = self._options.video_frames(1)
        if len(frames) == 1:
            frames = frames.repeat(first, axis=0)
        if len(frames) % later != first:
            expected = f"1 frame, or {first} and then groups of {later}"
            raise bad_input("frames", f"expected {expected}; got {len(frames)}")
        cache: tuple[Tensor, ...] = ()
        for chunk in np.split(frames, range(first, len(frames), later)):
            step.timing.enter("encode")
            video = self._as_video(np.stack([fit_image(frame, *state.size[::-1], self._scaling) for frame in chunk]))
            latents, next_cache = yield from self.networks.vae.encode(video, cache)
            cache = tuple(next_cache)
            outputs = yield from self.take(step, state, latents)
            yield outputs["frames"]
        state.given = state.position
