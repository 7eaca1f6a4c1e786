"""A stream that keyboard and mouse steer."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.matrix_game.actions import ActionConfig, ActionModules, Steering
from worldsvc.adapters.matrix_game.presets import Options
from worldsvc.adapters.rollout.image_condition import ConditionedState, ImageCondition
from worldsvc.adapters.rollout.model import MODE, RolloutModel
from worldsvc.adapters.rollout.networks import RolloutNetworks
from worldsvc.adapters.rollout.state import evict
from worldsvc.sdk import (
    Field,
    Generation,
    Image,
    Item,
    Slices,
    Step,
    Timing,
    Values,
    VideoRequest,
    Workspace,
    bad_input,
    read_controls,
    to_device,
)
from worldsvc.sdk.wan import ChunkConditions, ClipConfig, Context, ImageEncoder, TransformerConfig, fit_image


class GameState(ConditionedState):
    image_context: Item[Context] = Item()
    action_track: Item[Tensor] = Item()  # The newest actions, with a row for each video frame.
    mouse_cache: Item[tuple[Tensor, ...]] = Item(tuple)


class Networks(RolloutNetworks):
    def __init__(
        self,
        transformer: TransformerConfig,
        decoders: DecoderConfig,
        clip: ClipConfig,
        actions: ActionConfig,
        workspace: Workspace | None,
    ) -> None:
        super().__init__(transformer, decoders, workspace)
        self.actions = ActionModules(actions, transformer.dim)
        self.image_encoder = ImageEncoder(clip)

    def mouse_elements(self, options: Options) -> int:
        """How many numbers one frame of the mouse cache holds."""
        config = self.actions.config
        if not config.axes:
            return 0
        return len(config.layers) * 2 * self.sizes(options.size).frame_tokens * config.width

    def session_elements(self, options: Options) -> dict[str, int]:
        """The most numbers that each item of a session holds."""
        sizes = self.sizes(options.size)
        config = self.actions.config
        items = {
            "kv_cache": options.cached_frames * sizes.frame_kv,
            "mouse_cache": options.cached_frames * self.mouse_elements(options),
            "image_context": self.transformer.config.kv_elements(ImageEncoder.TOKENS),
            **ImageCondition(self).session_elements(options.size),
            **self.decoder_elements(options),
            "latents": options.chunk * sizes.latent,
            "action_track": config.rows_for(options.window) * (config.keys + config.axes),
        }
        return {name: count for name, count in items.items() if count}


class MatrixGameModel(RolloutModel):
    networks: Networks

    def __init__(self, networks: Networks, options: Options, controls: Mapping[str, Field]) -> None:
        super().__init__(networks, options)
        self._options = options
        self._controls = controls
        self._image = ImageCondition(networks)
        (self._idle,) = read_controls("", controls)
        self._session_bytes = self._dtype.itemsize * sum(networks.session_elements(options).values())

    def session_bytes(self, mode: str, inputs: Values) -> int:
        return self._session_bytes

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        return self.begin(step, self._as_video(inputs["image"][None]), seed or 0, inputs.get("decoder"))

    def begin(self, step: Step, image: Tensor, seed: int, decoder: str | None = None) -> Slices[None]:
        """`image` is [1, 3, 1, H, W]."""
        step.timing.enter("encode")
        state = GameState(step.session_id, step.manager)
        self._start(state, seed, (image.shape[4], image.shape[3]), decoder)
        state.image_context = self.networks.transformer.image_context(self.networks.image_encoder(image[:, :, 0]))
        yield
        yield from self._image.begin(state, image)

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = GameState(step.session_id, step.manager)
        config = self.networks.actions.config
        start = state.position
        rows = self._rows(inputs, start)
        yield from self.finalize(step)
        # At the start of a stream, the first row is repeated to fill the past.
        past = state.action_track if start else rows[:1].expand(config.rows, -1)
        state.action_track = torch.cat([past, rows])[-config.rows_for(self._options.window) :].clone()
        latents = yield from self._denoise(step, state, self._conditions_to_denoise(state, start))
        state.append(latents, keep=0)
        return (yield from self._decode(step, state, latents))

    def finalize(self, step: Step) -> Slices[None]:
        state = GameState(step.session_id, step.manager)
        options = self._options
        if (start := state.committed) < state.position:
            step.timing.enter("commit")
            steering = self.steering(state, start)
            conditions = self._conditions(state, start, steering, commits=True)
            blocks = yield from self.sampler.commit(state.frames(start, state.position), conditions)
            state.kv_cache = evict((*state.kv_cache, *blocks), options.cached_frames, options.sink)
            state.mouse_cache = evict((*state.mouse_cache, *steering.mouse_blocks()), options.cached_frames)
            state.committed = state.position
        step.timing.enter("encode")
        yield from self._image.extend(state, state.position + self._chunk)

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        assert image is not None, "the offer requires one"
        step = Step.for_job(MODE, timing)
        start = self._as_video(fit_image(image, request.height, request.width, "bilinear")[None])
        yield from self.begin(step, start, request.seed + output, request.sampling.get("decoder"))
        script = read_controls(request.sampling["controls"], self._controls)
        inputs = itertools.chain(script, itertools.repeat(script[-1]))
        yield from self._roll_out(step, GameState(step.session_id, step.manager), request.frames, inputs)

    def steering(self, state: GameState, start: int) -> Steering:
        stop = start + self._chunk
        visible = range(max(stop - self._options.window, 0), stop)
        return Steering(self.networks.actions, state.action_track, visible, self._chunk, state.mouse_cache)

    def _conditions_to_denoise(self, state: GameState, start: int) -> Slices[ChunkConditions]:
        yield from ()
        return self._conditions(state, start, self.steering(state, start), commits=False)

    def _conditions(self, state: GameState, start: int, steering: Steering, commits: bool) -> ChunkConditions:
        channels = [self._image.channels(state, start, start + self._chunk)]
        return ChunkConditions(start, state.image_context, state.kv_cache, channels, steering.inserts(commits))

    def _rows(self, inputs: Values, start: int) -> Tensor:
        """A row for each video frame of the chunk: the keys, and then the mouse's axes."""
        frames = self._options.video_frames(start)
        columns = []
        for name in self._controls:
            rows = np.atleast_2d(inputs.get(name, self._idle[name]))
            if len(rows) not in (1, frames):
                which = "this chunk" if start else "the first chunk"
                raise bad_input(
                    name, f"expected one row, or one for each of {which}'s {frames} frames; got {len(rows)}"
                )
            columns.append(np.broadcast_to(rows, (frames, rows.shape[1])))
        return to_device(torch.from_numpy(np.concatenate(columns, axis=1)).to(self._dtype), self._device)
