"""A LingBot-VA session. Its rounds have two halves: a prediction, and the commit of what really happened."""

import math
from collections.abc import Sized

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.adapters.lingbot_va import cameras
from worldsvc.adapters.lingbot_va.cache import Cache
from worldsvc.adapters.lingbot_va.config import TEXT_LENGTH, LingBotConfig
from worldsvc.adapters.lingbot_va.networks import Networks
from worldsvc.adapters.lingbot_va.planning import plan_session
from worldsvc.adapters.lingbot_va.sampler import Sampler
from worldsvc.adapters.lingbot_va.streams import ActionStream, VideoStream
from worldsvc.sdk import Item, Model, SessionView, Slices, Step, Values, bad_input, to_device
from worldsvc.sdk.wan import FRAMES_PER_LATENT, Context, PromptTokenizer

POLICY = "policy"  # A step commits, and then predicts.
HALF_ROUNDS = "half_rounds"  # A step does one or the other, as the authors' clients ask.
ONE_STEP = "one_step"  # An input that no client can give, for filling a cache quickly: each sampler takes one step.


class State(SessionView):
    seed: Item[int] = Item()
    position: Item[int] = Item(int)  # How many latent frames have been committed.
    predictions: Item[int] = Item(int)  # With the seed, it decides the noise.
    prompt_ids: Item[tuple[int, ...]] = Item(tuple)
    text_context: Item[Context] = Item()
    kv_cache: Item[tuple[tuple[Tensor, ...], ...]] = Item(tuple)
    predicted_entries: Item[int] = Item(int)
    vae_encoder_caches: Item[cameras.EncoderCaches] = Item(tuple)
    first_latent: Item[Tensor] = Item()
    last_actions: Item[Tensor | None] = Item(lambda: None)  # The newest prediction's, until they are committed.

    @property
    def given_frames(self) -> int:
        """The first round begins with a latent frame that is one given picture, and that no action leads to."""
        return 1 if self.position == 0 else 0


class LingBotModel(Model):
    networks: Networks
    journal_length = 64  # Snapshots are rare, because each is gigabytes.
    warm_up_steps = 2

    def __init__(self, networks: Networks, tokenize: PromptTokenizer, config: LingBotConfig) -> None:
        self.networks = networks
        self._tokenize = tokenize
        self._config = config
        self._robot = config.robot
        self._device = networks.transformer.device
        self._video = VideoStream(networks, config)
        self._actions = ActionStream(networks, config)
        self._negative = [self._text_context(tokenize(""))] if config.robot.branches > 1 else []
        times = [(stream.times, stream.first_times) for stream in (self._video, self._actions)]
        self.constants = self._negative, times, self._actions.mask
        self.workspace_bytes = plan_session(config, networks.transformer.dtype, prompt_tokens=0).workspace

    def warm_up_inputs(self, mode: str) -> list[Values]:
        """Whole rounds until the cache has been full. The last is sampled in full, because it is timed."""
        if mode != POLICY:
            return [{ONE_STEP: True}]
        filling: list[Values] = [{ONE_STEP: True, "executed": None}] * self._config.cached_rounds
        return [*filling, {"executed": None}]

    def session_bytes(self, mode: str, inputs: Values) -> int:
        tokens = len(self._tokenize(inputs.get("prompt", "")))
        return plan_session(self._config, self.networks.transformer.dtype, tokens).session

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        yield from ()
        State(step.session_id, step.manager).seed = seed or 0

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = State(step.session_id, step.manager)
        step.timing.enter("encode")
        if (ids := self._tokenize(inputs.get("prompt", ""))) != state.prompt_ids:
            state.prompt_ids = ids
            state.text_context = self._text_context(ids)
            yield
        if step.mode == POLICY:
            return (yield from self._whole_round(step, state, inputs))
        return (yield from self._half_round(step, state, inputs))

    def noise(self, state: State) -> tuple[Tensor, Tensor]:
        """For the video and for the actions."""
        robot = self._robot
        random = np.random.default_rng([state.seed, state.predictions])
        video = (1, self._config.vae.z_dim, robot.frame_chunk_size, *self._config.latent_size)
        actions = (robot.frame_chunk_size, robot.action_per_frame, robot.action_dim)
        video_noise, action_noise = (random.standard_normal(shape, np.float32) for shape in (video, actions))
        return self._tensor(video_noise), self._tensor(action_noise)

    # The two modes.

    def _whole_round(self, step: Step, state: State, inputs: Values) -> Slices[Values]:
        if state.last_actions is not None:
            actions = self._executed_frames(state, state.last_actions, inputs.get("executed"))
            count = FRAMES_PER_LATENT * (len(actions) - state.given_frames)
            clips = {camera: inputs[camera] for camera in self._robot.obs_cam_keys}
            clips = {camera: clip[_spread(len(clip), count)] for camera, clip in clips.items()}
            yield from self._commit(step, state, clips, actions)
        rows = yield from self._predict(step, state, inputs)
        return {"actions": rows[state.given_frames * self._robot.action_per_frame :]}

    def _executed_frames(self, state: State, predicted: Tensor, executed: NDArray[np.float64] | None) -> Tensor:
        """What the robot did, stretched to whole latent frames. If it does not say, it did all that was predicted."""
        if executed is None:
            return predicted
        steps = self._robot.action_per_frame
        given = predicted[: state.given_frames]
        rows = executed.reshape(-1, executed.shape[-1])
        frames = min(max(round(len(rows) / steps), 1), len(predicted) - len(given))
        return torch.cat([given, self._normalised(rows[_spread(len(rows), frames * steps)])])

    def _half_round(self, step: Step, state: State, inputs: Values) -> Slices[Values]:
        robot = self._robot
        if not inputs.get("commit"):
            rows = yield from self._predict(step, state, inputs)
            return {"action": rows.T.reshape(-1, robot.frame_chunk_size, robot.action_per_frame)}
        if not state.predictions:
            raise bad_input("commit", "an episode begins with a prediction, which takes its first frame")
        clips = {camera: inputs[camera] for camera in robot.obs_cam_keys if camera in inputs}
        executed = np.atleast_2d(inputs.get("executed", np.zeros((0, 0))))
        self._check_commit(state, clips, executed)
        yield from self._commit(step, state, clips, self._normalised(executed))
        return {}

    def _check_commit(self, state: State, clips: cameras.Clips, rows: Sized) -> None:
        count = max(map(len, clips.values()), default=0)
        for camera in self._robot.obs_cam_keys:
            given = len(clips.get(camera, ()))
            if given != count:
                raise bad_input(camera, f"has {given} frames in this commit, and another camera has {count}")
        frames = count // FRAMES_PER_LATENT + state.given_frames
        if count % FRAMES_PER_LATENT or not frames:
            raise bad_input(self._robot.obs_cam_keys[0], f"a commit takes groups of 4 frames; got {count}")
        steps = self._robot.action_per_frame
        if len(rows) != frames * steps:
            raise bad_input("executed", f"expected {frames} x {steps} control steps for these frames; got {len(rows)}")
        if frames * max(self._config.frame_tokens, steps) > self._config.cached_tokens:
            raise bad_input("executed", f"{frames} latent frames are more than the cache holds")

    # The two halves.

    def _commit(self, step: Step, state: State, clips: cameras.Clips, actions: Tensor) -> Slices[None]:
        latents = [state.first_latent] if state.position == 0 else []
        if clips:
            step.timing.enter("encode")
            latents.append((yield from self._encode(state, clips)))
        step.timing.enter("commit")
        sampler = self._sampler(state)
        sampler.cache = sampler.cache.without_predictions()
        yield from sampler.keep(self._video, torch.cat(latents, dim=2), self._video.clean_time, is_predicted=False)
        yield from sampler.keep(self._actions, actions, self._actions.clean_time, is_predicted=False)
        _store(state, sampler.cache)
        state.position += len(actions)
        state.last_actions = None

    def _predict(self, step: Step, state: State, inputs: Values) -> Slices[NDArray[np.float32]]:
        """A row for each control step of the round."""
        robot = self._robot
        if not state.predictions:
            state.first_latent = yield from self._encode(state, self._first_frames(inputs))
        step.timing.enter("denoise")
        sampler = self._sampler(state)
        if state.last_actions is not None:  # Only a second prediction in a row reads them, so their pass has waited.
            yield from sampler.keep(self._actions, state.last_actions, self._actions.clean_time, is_predicted=True)
        is_first = state.position == 0
        most_steps = 1 if inputs.get(ONE_STEP) else math.inf
        video_noise, action_noise = self.noise(state)

        # With `video_exec_step`, the video is kept while it is still noisy.
        steps = robot.num_inference_steps if robot.video_exec_step < 0 else robot.video_exec_step - 1
        first = state.first_latent if is_first else None
        sampler.make_room(self._video, robot.frame_chunk_size)
        denoising = sampler.denoise(self._video, video_noise, first, int(min(steps, most_steps)), step.timing)
        video = yield from step.sample("video", denoising)
        time = (self._video.first_times if is_first else self._video.times)[steps]
        yield from sampler.keep(self._video, video, time, is_predicted=True)

        steps = int(min(robot.action_num_inference_steps, most_steps))
        first = torch.zeros_like(action_noise[:1]) if is_first else None
        sampler.make_room(self._actions, robot.frame_chunk_size)
        actions = yield from step.sample(
            "actions", sampler.denoise(self._actions, action_noise, first, steps, step.timing)
        )

        _store(state, sampler.cache)
        state.predictions += 1
        state.last_actions = actions
        return robot.restore(actions.flatten(0, 1).cpu().numpy())

    def _first_frames(self, inputs: Values) -> cameras.Clips:
        for camera in self._robot.obs_cam_keys:
            if camera not in inputs:
                raise bad_input(camera, "missing; an episode begins with one frame of each camera")
        return {camera: inputs[camera][-1:] for camera in self._robot.obs_cam_keys}

    def _encode(self, state: State, clips: cameras.Clips) -> Slices[Tensor]:
        encoding = cameras.encode(self.networks.vae, self._robot, clips, state.vae_encoder_caches)
        latents, state.vae_encoder_caches = yield from encoding
        return latents

    def _sampler(self, state: State) -> Sampler:
        contexts = [state.text_context, *self._negative]
        cache = Cache(state.kv_cache, state.predicted_entries)
        return Sampler(self.networks.transformer, contexts, cache, self._config.cached_tokens, state.position)

    def _text_context(self, ids: tuple[int, ...]) -> Context:
        return self.networks.transformer.text_context(self.networks.text_encoder(ids), padded_to=TEXT_LENGTH)

    def _normalised(self, rows: NDArray[np.float64]) -> Tensor:
        robot = self._robot
        return self._tensor(robot.normalise(rows)).reshape(-1, robot.action_per_frame, robot.action_dim)

    def _tensor(self, array: NDArray[np.float32]) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)


def _store(state: State, cache: Cache) -> None:
    state.kv_cache = cache.entries
    state.predicted_entries = cache.predicted


def _spread(length: int, count: int) -> list[int]:
    """`count` indices below `length` at even distances, which end with the last."""
    return [(number * length - 1) // count for number in range(1, count + 1)]
