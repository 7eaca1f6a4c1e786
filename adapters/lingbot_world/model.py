"""A stream that a camera steers."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from worldsvc.adapters.lingbot_world import poses
from worldsvc.adapters.lingbot_world.camera import CONTROLS, WALKING_UNIT, Camera
from worldsvc.adapters.lingbot_world.networks import Networks, ray_tokens
from worldsvc.adapters.lingbot_world.presets import Options
from worldsvc.adapters.lingbot_world.schedule import make_sampler
from worldsvc.adapters.rollout.image_condition import ConditionedState, ImageCondition
from worldsvc.adapters.rollout.model import MODE, RolloutModel
from worldsvc.adapters.rollout.state import evict, with_sink_moved
from worldsvc.adapters.text_contexts import TextContexts
from worldsvc.sdk import Generation, Image, Item, Slices, Step, Timing, Values, VideoRequest, read_controls
from worldsvc.sdk.wan import FRAMES_PER_LATENT, ChunkConditions, Context, PromptTokenizer, resize_bicubic

POSES_MODE = "poses"


class WorldState(ConditionedState):
    prompt_ids: Item[tuple[int, ...]] = Item(tuple)
    text_context: Item[Context] = Item()
    # The newest chunk's `Conditions.scale_shift`, from its first pass until its commit pass. Else it is empty.
    camera_scale_shift: Item[tuple[Tensor, ...]] = Item(tuple)


class LingBotWorldModel(RolloutModel):
    networks: Networks

    def __init__(self, networks: Networks, tokenize: PromptTokenizer, options: Options, text_length: int) -> None:
        super().__init__(networks, options, make_sampler(networks.transformer, options.timesteps, options.shift))
        self.tokenize = tokenize
        self._options = options
        self._text_length = text_length
        self._image = ImageCondition(networks)
        self._text_contexts = TextContexts(networks.text_encoder, networks.transformer, text_length)
        self.scratch_bytes = self._dtype.itemsize * options.scratch_frames * networks.sizes(options.size).frame_kv

    def session_bytes(self, mode: str, inputs: Values) -> int:
        tokens = len(self.tokenize(inputs.get("prompt", "")))
        items = self.networks.session_elements(self._options, tokens, self._text_length)
        return self._dtype.itemsize * sum(items.values())

    def durable_form(self, items: dict[str, Any]) -> dict[str, Any]:
        return super().durable_form(items) | {"camera_scale_shift": ()}

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        Camera(step.session_id, step.manager).start(inputs, default_unit=1 if step.mode == POSES_MODE else WALKING_UNIT)
        yield from self._begin(step, inputs["image"], seed or 0, inputs.get("decoder"))

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = WorldState(step.session_id, step.manager)
        camera = Camera(step.session_id, step.manager)
        start = state.position
        yield from self.finalize(step)  # With the last chunk's camera and prompt.
        if "latent_poses" in inputs:  # Only a job gives these.
            camera.follow(inputs["latent_poses"])
        elif step.mode == POSES_MODE:
            camera.move_to(inputs.get("poses"), self._options.video_frames(start))
        else:
            camera.walk(inputs, self._options.video_frames(start))
        if (ids := self.tokenize(inputs.get("prompt", ""))) != state.prompt_ids:
            state.prompt_ids = ids
            state.text_context = self._text_contexts.of(ids)
            yield
        latents = yield from self._denoise(step, state, self._conditions(state, camera, start))
        state.append(latents, keep=0)
        return (yield from self._decode(step, state, latents))

    def finalize(self, step: Step) -> Slices[None]:
        state = WorldState(step.session_id, step.manager)
        if (start := state.committed) < state.position:
            step.timing.enter("commit")
            conditions = yield from self._conditions(state, Camera(step.session_id, step.manager), start)
            blocks = yield from self.sampler.commit(state.frames(start, state.position), conditions)
            state.kv_cache = evict((*state.kv_cache, *blocks), self._options.cached_frames, self._options.sink)
            state.camera_scale_shift = ()
            state.committed = state.position
        step.timing.enter("encode")
        yield from self._image.extend(state, state.position + self._chunk)

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        assert image is not None, "the offer requires one"
        step = Step.for_job(MODE, timing)
        scaled = resize_bicubic(image, request.height, request.width)
        unit, moves = self._moves_of(request)
        intrinsics = {} if request.intrinsics is None else {"intrinsics": request.intrinsics}
        Camera(step.session_id, step.manager).start(intrinsics, unit)
        yield from self._begin(step, scaled, request.seed + output, request.sampling.get("decoder"))
        inputs = ({**each, "prompt": request.prompt} for each in moves)
        yield from self._roll_out(step, WorldState(step.session_id, step.manager), request.frames, inputs)

    def _moves_of(self, request: VideoRequest) -> tuple[float, Iterator[Values]]:
        """The unit, and each chunk's inputs. A path is spread over the whole clip, and its longest step is the unit."""
        if request.poses is None:
            script = read_controls(request.sampling["controls"], CONTROLS)
            return WALKING_UNIT, itertools.chain(script, itertools.repeat(script[-1]))
        latent_frames = 1 + request.frames // FRAMES_PER_LATENT
        path = poses.resample(np.array(request.poses), latent_frames)
        chunks = np.split(path, latent_frames // self._chunk)
        return poses.longest_step(path), ({"latent_poses": each} for each in chunks)

    def _begin(self, step: Step, image: NDArray[np.float32], seed: int, decoder: str | None) -> Slices[None]:
        step.timing.enter("encode")
        state = WorldState(step.session_id, step.manager)
        self._start(state, seed, (image.shape[1], image.shape[0]), decoder)
        yield from self._image.begin(state, self._as_video(image[None]))

    def _conditions(self, state: WorldState, camera: Camera, start: int) -> Slices[ChunkConditions]:
        if not state.camera_scale_shift:
            rays = ray_tokens(camera.steps, camera.intrinsics, state.size, self._device)
            state.camera_scale_shift = ((yield from self.networks.camera.scale_shift(rays)),)
        cache = state.kv_cache
        gap = start - len(cache) if self._options.positions == "relative" else 0
        visible = with_sink_moved(self.networks.transformer, cache, self._options.sink, gap)
        channels = [self._image.channels(state, start, start + self._chunk)]
        return ChunkConditions(start, state.text_context, visible, channels, scale_shift=state.camera_scale_shift[0])
