"""One call of a DreamZero session."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.adapters.decoding.latents import as_output, encode_still
from worldsvc.adapters.decoding.stream import Decoders
from worldsvc.adapters.dreamzero import observation, prompts
from worldsvc.adapters.dreamzero.config import BLOCK, DreamZeroConfig
from worldsvc.adapters.dreamzero.history import ReferenceHistory, StreamingHistory
from worldsvc.adapters.dreamzero.holding import held_actions
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.adapters.dreamzero.planning import plan_session
from worldsvc.adapters.dreamzero.sampler import SEED, Branch, Sampler
from worldsvc.adapters.dreamzero.state import WINDOW_ITEMS, EpisodeState
from worldsvc.adapters.text_contexts import TextContexts
from worldsvc.sdk import Generation, Image, Model, Progress, Slices, Step, Timing, Values, Video, VideoRequest
from worldsvc.sdk.wan import PromptTokenizer, WanVae


class DreamZeroModel(Model):
    """A robot's calls come in windows.

    A window's first call commits one frame, the anchor, to empty KV caches. Each later call commits the two frames
    that were observed since the last call. A full window or a new prompt starts the next window.
    """

    networks: Networks
    warm_up_steps = 2  # A window's later calls commit two frames.

    def __init__(
        self,
        networks: Networks,
        decoders: Decoders,
        tokenize: PromptTokenizer,
        config: DreamZeroConfig,
        options: Options,
    ) -> None:
        self.networks = networks
        self._decoders = decoders
        self._tokenize = tokenize
        self._config = config
        self._streaming = options.history == "streaming"
        if not self._streaming:  # The streaming encoder's cache is too large for such frequent snapshots.
            self.journal_length = 1
            self.replays_cheaply = True
        self._history = (StreamingHistory if self._streaming else ReferenceHistory)(networks.vae, config)
        self.sampler = Sampler(networks, config, options)
        self._text_contexts = TextContexts(networks.text_encoder, networks.transformer, config.text_length)
        self._negative = self._text_contexts.of(tokenize(prompts.NEGATIVE))
        self.constants = self._negative, self.sampler.constants
        dtype = networks.transformer.dtype
        self.workspace_bytes = plan_session(config, decoders.config, self._streaming, dtype, prompt_tokens=0).workspace

    def warm_up_inputs(self, mode: str) -> list[Values]:
        """A whole window without video, to run passes with two branches and with one. Then two calls that decode."""
        window: list[Values] = [{}] * (self._config.window // BLOCK)
        return [*window, *[{"return_frames": True}] * 2]

    def warm_up_job(self) -> Generation:
        return self._decoders.warm_up(*self._config.video_size)

    def session_bytes(self, mode: str, inputs: Values) -> int:
        tokens = len(self._prompt_ids(inputs.get("prompt", "")))
        dtype = self.networks.transformer.dtype
        plan_for = partial(plan_session, self._config, self._decoders.config, self._streaming, dtype, tokens)
        plans = [plan_for(finalized) for finalized in (False, True)]
        on_request = sum(plans[0].on_request.values()) if inputs.get("return_frames") else 0
        return max(plan.session for plan in plans) + on_request

    def durable_form(self, items: dict[str, Any]) -> dict[str, Any] | None:
        """Snapshots wait for a full window, whose caches are never read again. Until then, a replay rebuilds them."""
        if items.get("position", 0) < self._config.window:
            return None
        return {name: item for name, item in items.items() if name not in WINDOW_ITEMS}

    def drop_unused_state(self, step: Step) -> bool:
        session = step.manager.get_or_create_session(step.session_id)
        is_full: bool = session.get("position", 0) >= self._config.window
        if is_full:
            session.put("kv_cache", ())
        return is_full

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        yield from ()
        state = EpisodeState(step.session_id, step.manager, BLOCK)
        state.seed = SEED if seed is None else seed
        state.decoder = self._decoders.config.choose(inputs.get("decoder"))

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = EpisodeState(step.session_id, step.manager, BLOCK)
        prompt_ids = self._prompt_ids(inputs.get("prompt", ""))
        canvases = self._history.receive(state, inputs)
        is_new_prompt = prompt_ids != state.prompt_ids
        starts_window = is_new_prompt or state.position >= self._config.window

        step.timing.enter("encode")
        if not is_new_prompt:
            yield from self._history.push(state, canvases, inputs)
        if starts_window:
            state.prompt_ids = prompt_ids
            state.text_context = self._text_contexts.of(prompt_ids)
            yield
            observed = yield from self._start_window(state, self._history.as_video(canvases[-1:]))
        else:
            observed = yield from self._history.observed(state, canvases)
        if is_new_prompt:
            self._history.restart(state, observed, state.condition_encoder_cache)
        seed = inputs.get("seed", state.seed)
        outputs, _ = yield from self._predict(step, state, observed, {**inputs, "seed": seed})
        return outputs

    def finalize(self, step: Step) -> Slices[None]:
        """While the robot moves, encode the grey frames that its next call reads."""
        state = EpisodeState(step.session_id, step.manager, BLOCK)
        if 0 < state.position < self._config.window:
            yield from self._extend_condition(state, state.position + BLOCK)

    def encode_image(self, image: Image) -> Slices[NDArray[np.float32]]:
        return encode_still(self.networks.vae, image)

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        """A rollout that treats its predicted frames as observations, and its last actions as the robot's state."""
        step = Step.for_job("policy", timing)
        seed = (request.seed + output) % (1 << 63)
        state = EpisodeState(step.session_id, step.manager, BLOCK)
        state.decoder = self._decoders.config.choose(request.sampling.get("decoder"))
        inputs: dict[str, object] = {"seed": seed, "return_frames": True}
        made = 0
        timing.enter("encode")
        state.text_context = self._text_contexts.of(self._prompt_ids(request.prompt))
        anchor = self._history.as_video(observation.start_canvas(image, seed, self._config))
        while True:
            timing.enter("encode")
            latents = yield from self._start_window(state, anchor)
            while state.position < self._config.window:
                repeated = int(made > 0 and state.position == 0)  # A later window's anchor has been shown already.
                outputs, predicted = yield from self._predict(step, state, latents, inputs)
                assert predicted is not None
                latents = predicted
                video = outputs["frames"].tensor[:, :, repeated:]
                yield Video(video)
                made += video.shape[2]
                if made >= request.frames:
                    return
                yield Progress(made / request.frames)
                inputs |= observation.state_after(outputs["actions"], self._config)
            anchor = video[:, :, -1:].to(latents.dtype)

    def _predict(
        self, step: Step, state: EpisodeState, observed: Tensor, inputs: Values
    ) -> Slices[tuple[Values, Tensor | None]]:
        """Commit what was observed, and denoise what follows. Returns the outputs, and the predicted latents."""
        starts_window = state.position == 0
        start = 0 if starts_window else state.position - BLOCK  # Of the first observed frame.
        position = 1 if starts_window else state.position  # Of the first predicted frame.
        step.timing.enter("encode")
        yield from self._extend_condition(state, position + BLOCK)

        step.timing.enter("commit")
        condition = self._condition(state, start, position - start)
        state.kv_cache = yield from self.sampler.commit(observed, condition, start, self._branches(state))

        step.timing.enter("denoise")
        denoising = self.sampler.denoise(
            observation.normalise_state(inputs, self._config),
            self._condition(state, position, BLOCK),
            position,
            self._branches(state),
            seed=inputs["seed"],
            want_video=inputs.get("return_frames", False),
            timing=step.timing,
            held=held_actions(inputs, self._config, condition.device),
        )
        actions, latents = yield from step.sample("prediction", denoising)
        state.position = position + BLOCK
        outputs: dict[str, object] = {"actions": observation.restore_actions(actions, inputs, self._config)}
        calls_left = math.ceil((self._config.window - state.position) / BLOCK)
        if latents is None or step.steps_to_follow > calls_left:  # The next window starts the decoder afresh.
            state.end_video()
        else:
            outputs |= yield from self._video_outputs(step, state, latents, starts_window)
        return outputs, latents

    def _prompt_ids(self, task: str) -> tuple[int, ...]:
        return self._tokenize(self._config.robot.wording.positive(task))

    def _branches(self, state: EpisodeState) -> list[Branch]:
        texts = state.text_context, self._negative
        return [Branch((text, state.image_context), cache) for text, cache in zip(texts, state.kv_cache, strict=True)]

    def _start_window(self, state: EpisodeState, anchor: Tensor) -> Slices[Tensor]:
        state.image_context = self.networks.transformer.image_context(self.networks.image_encoder(anchor[:, :, 0]))
        yield
        latent, cache = yield from self.networks.vae.encode(anchor)
        state.condition = latent
        state.condition_encoder_cache = tuple(cache)
        state.position = 0
        state.kv_cache = ((), ())
        state.end_video()
        return latent

    def _extend_condition(self, state: EpisodeState, frames: int) -> Slices[None]:
        state.condition, state.condition_encoder_cache = yield from self.networks.vae.extend_with_grey(
            state.condition, state.condition_encoder_cache, frames, self._config.condition_frames
        )

    def _condition(self, state: EpisodeState, start: int, frames: int) -> Tensor:
        """The extra input channels of `frames` latent frames: a mask that marks the anchor, and its encoding."""
        encoded = state.condition
        if not self._config.dit.concat_first_frame_latent:
            return encoded.new_empty(1, 0, frames, *encoded.shape[3:])
        start = min(start, encoded.shape[2] - frames)
        return WanVae.with_image_mask(encoded[:, :, start : start + frames], starts_with_image=start == 0)

    def _video_outputs(self, step: Step, state: EpisodeState, latents: Tensor, starts_window: bool) -> Slices[Values]:
        """The video continues the previous call's, if that call predicted any. Otherwise it continues the anchor."""
        outputs: dict[str, object] = {"latents": as_output(latents)} if step.wants("latents", unasked=False) else {}
        shown_before = 0
        if not state.is_decoding:
            latents = torch.cat([state.condition[:, :, :1], latents], dim=2)
            shown_before = 0 if starts_window else 1
        if step.wants("frames"):
            step.timing.enter("decode")
            video = yield from self._decoders.decode(state, latents)
            outputs["frames"] = Video(video[:, :, shown_before:])
        else:
            self._decoders.skip(state, latents)
        return outputs
