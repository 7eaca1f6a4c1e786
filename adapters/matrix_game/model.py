"""A stream that keyboard and mouse steer."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from worldsvc.adapters.matrix_game.actions import ActionConfig, ActionModules, Steering
from worldsvc.adapters.matrix_game.presets import Options
from worldsvc.adapters.rollout.model import MODE, RolloutModel, RolloutNetworks, RolloutState, evict
from worldsvc.sdk import (
    Field,
    Generation,
    Image,
    Item,
    Slices,
    Step,
    Timing,
    Values,
    Video,
    VideoRequest,
    Workspace,
    bad_input,
    read_controls,
    to_device,
)
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    ChunkConditions,
    ClipConfig,
    Context,
    ImageEncoder,
    TransformerConfig,
    VaeConfig,
    WanVae,
    fit_image,
)


class GameState(RolloutState):
    image_context: Item[Context] = Item()
    condition: Item[Tensor] = Item()  # The image and the grey frames after it, encoded as far as has been needed.
    condition_encoder_cache: Item[tuple[Tensor, ...]] = Item(tuple)
    action_track: Item[Tensor] = Item()  # The newest actions, with a row for each video frame.
    mouse_cache: Item[tuple[Tensor, ...]] = Item(tuple)


class Networks(RolloutNetworks):
    def __init__(
        self,
        transformer: TransformerConfig,
        vae: VaeConfig,
        clip: ClipConfig,
        actions: ActionConfig,
        workspace: Workspace | None,
    ) -> None:
        super().__init__(transformer, vae, workspace)
        self.actions = ActionModules(actions, transformer.dim)
        self.image_encoder = ImageEncoder(clip)
        # The condition ends with the first frame whose receptive field holds only grey. Later frames would equal it.
        self.condition_frames = vae.receptive_field // FRAMES_PER_LATENT + 2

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
            "condition": self.condition_frames * sizes.latent,
            "condition_encoder_cache": sizes.encoder_cache,
            "vae_decoder_cache": sizes.decoder_cache,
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
        (self._idle,) = read_controls("", controls)
        self._session_bytes = self._dtype.itemsize * sum(networks.session_elements(options).values())

    def session_bytes(self, mode: str, inputs: Values) -> int:
        return self._session_bytes

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        return self.begin(step, self._as_video(inputs["image"][None]), seed or 0)

    def begin(self, step: Step, image: Tensor, seed: int) -> Slices[None]:
        """The image [1, 3, 1, H, W] only conditions the stream. The first frame is generated like any other."""
        step.timing.enter("encode")
        state = GameState(step.session_id, step.manager)
        state.seed = seed
        state.size = (image.shape[4], image.shape[3])
        state.image_context = self.networks.transformer.image_context(self.networks.image_encoder(image[:, :, 0]))
        yield
        state.condition, cache = yield from self.networks.vae.encode(image)
        state.condition_encoder_cache = tuple(cache)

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
        video = yield from self._decode(step, state, latents)
        return {} if video is None else {"frames": Video(video)}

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
        state.condition, state.condition_encoder_cache = yield from self.networks.vae.extend_with_grey(
            state.condition,
            state.condition_encoder_cache,
            state.position + self._chunk,
            self.networks.condition_frames,
        )

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        assert image is not None, "the offer requires one"
        step = Step.for_job(MODE, timing)
        start = self._as_video(fit_image(image, request.height, request.width, "bilinear")[None])
        yield from self.begin(step, start, request.seed + output)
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
        frames = state.condition.split(1, dim=2)
        last = state.condition.shape[2] - 1
        encoded = torch.cat([frames[min(index, last)] for index in range(start, start + self._chunk)], dim=2)
        channels = [WanVae.with_image_mask(encoded, starts_with_image=start == 0)]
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
