"""The built-in model's sessions."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.decoding.latents import as_output, encode_still
from worldsvc.adapters.decoding.stream import Decoders, DecoderState
from worldsvc.adapters.encoder_stream import EncoderStreamView, encoder_cache
from worldsvc.adapters.tabletop import world
from worldsvc.adapters.tabletop.config import TabletopConfig
from worldsvc.adapters.tabletop.env import TabletopEnv
from worldsvc.adapters.tabletop.network import (
    CACHED_FRAMES,
    GRID,
    LATENT_CHANNELS,
    TabletopNetwork,
    held_still,
    pusher_position,
)
from worldsvc.sdk import (
    Generation,
    Image,
    Item,
    Model,
    Progress,
    Slices,
    Step,
    Timing,
    Values,
    Video,
    VideoRequest,
    Workspace,
    to_device,
)
from worldsvc.sdk.wan import (
    FRAMES_PER_LATENT,
    PATCH,
    Context,
    PromptTokenizer,
    TextEncoder,
    WanTransformer,
    WanVae,
    batched,
    fit_image,
)

_NOISE = 0.005
_VAE_AXES = 0, WanVae.CACHE_BATCH_AXIS  # The batch axes of what the VAE takes and returns.
_KV_AXIS = WanTransformer.CACHE_BATCH_AXIS
# How one, two or three frames are stretched to a group of four. The encoder was trained on these.
_STRETCHED = {0: [], 1: [0, 0, 0, 0], 2: [0, 0, 1, 1], 3: [0, 1, 2, 2]}


class Networks(nn.Module):
    def __init__(self, config: TabletopConfig, workspace: Workspace | None = None) -> None:
        super().__init__()
        self.vae = WanVae(config.vae)
        self.network = TabletopNetwork(config.transformer, workspace)
        self.text = TextEncoder(config.text)


class Moment(NamedTuple):
    """What the transformer reads of the session's present, or of a future that it imagines."""

    latent: Tensor  # The newest latent frame.
    position: int
    kv_cache: tuple[Tensor, ...]


class TabletopState(EncoderStreamView, DecoderState):
    """The ring buffer holds the newest latent frames: observed ones in a policy session, and predicted ones in play."""

    seed: Item[int] = Item()
    position: Item[int] = Item(int)
    uncommitted: Item[int] = Item(int)  # How many of the ring's frames have yet to enter the cache.
    kv_cache: Item[tuple[Tensor, ...]] = Item(tuple)
    prompt_ids: Item[tuple[int, ...]] = Item(tuple)
    text_context: Item[Context] = Item()

    def newest(self, frames: int) -> Tensor:
        ring = self.vae_encoder_out
        assert ring is not None, "a session is given a frame before it is asked for one"
        return ring[:, :, -frames:]

    def present(self) -> Moment:
        return Moment(self.newest(1), self.position, self.kv_cache)


def session_items(config: TabletopConfig, mode: str, itemsize: int, prompt_tokens: int) -> dict[str, int]:
    """The most bytes that each item of a session holds."""
    encoder, decoder = WanVae.cache_elements(config.vae, world.SIZE, world.SIZE)
    elements = {
        "kv_cache": config.transformer.kv_elements(CACHED_FRAMES * (GRID // PATCH) ** 2),
        "vae_encoder_ring": CACHED_FRAMES * LATENT_CHANNELS * GRID**2,
    }
    if mode == "play":
        elements["vae_decoder_cache"] = decoder
        elements["decoder_latents"] = _decoder_config(config).most_kept_frames * LATENT_CHANNELS * GRID**2
    else:
        elements["vae_encoder_cache"] = encoder
        elements["text_context"] = config.transformer.text_elements(prompt_tokens, 0)
    return {name: itemsize * count for name, count in elements.items()}


def _decoder_config(config: TabletopConfig) -> DecoderConfig:
    return DecoderConfig(("wan",), config.vae)


def workspace_elements(config: TabletopConfig) -> int:
    """For one session. A batch allocates memory for its keys and values each time."""
    return 2 * (CACHED_FRAMES + 1) * (GRID // PATCH) ** 2 * config.transformer.dim


class TabletopModel(Model):
    networks: Networks
    cpu_threads = 1  # Its operations are too small to gain from threads.

    def __init__(self, networks: Networks, tokenize: PromptTokenizer, config: TabletopConfig) -> None:
        self.networks = networks
        self._tokenize = tokenize
        self._config = config
        self._decoders = Decoders(_decoder_config(config), networks.vae, batches=True)
        networks.network.precompute_times()
        self.constants = networks.network.times
        self.workspace_bytes = networks.network.action_tokens.itemsize * workspace_elements(config)
        self.session_bytes("play", {})  # The first call works out the sizes of the VAE's caches.

    def warm_up_inputs(self, mode: str) -> list[Values]:
        return [{"return_frames": True}] * (CACHED_FRAMES + 1)

    def session_bytes(self, mode: str, inputs: Values) -> int:
        itemsize = self.networks.network.action_tokens.itemsize
        prompt_tokens = len(self._tokenize(inputs.get("prompt", "")))
        return sum(session_items(self._config, mode, itemsize, prompt_tokens).values())

    def open(self, step: Step, inputs: Values, seed: int | None) -> Slices[None]:
        state = TabletopState(step.session_id, step.manager, CACHED_FRAMES)
        state.seed = seed or 0
        if "image" in inputs:
            yield from self._observe(step, state, inputs["image"][None])
        if step.mode == "play":
            state.vae_enc_feat_map = []  # From here on the model sees only its own predictions.
            _, cache = yield from self.networks.vae.decode(state.newest(1))
            state.vae_decoder_cache = tuple(cache)

    def step(self, step: Step, inputs: Values) -> Slices[Values]:
        state = TabletopState(step.session_id, step.manager, CACHED_FRAMES)
        yield from self.finalize(step)
        if step.mode == "play":
            return (yield from self._play(step, state, self._tensor(inputs["actions"].clip(-1, 1))[None]))
        return (yield from self._step_policy(step, state, inputs))

    def finalize(self, step: Step) -> Slices[None]:
        state = TabletopState(step.session_id, step.manager, CACHED_FRAMES)
        step.timing.enter("commit")
        if state.uncommitted:
            yield from self._commit(step, state, state.uncommitted)
            state.uncommitted = 0

    def generate(self, request: VideoRequest, image: Image | None, output: int, timing: Timing) -> Generation:
        """The model's policy plays in the model's own world. The simulator draws the start scene, if none is given."""
        step = Step.for_job("play", timing)
        seed = request.seed + output
        state = TabletopState(step.session_id, step.manager, CACHED_FRAMES)
        if image is None:
            observation, _ = TabletopEnv().reset(seed=seed)
            start = observation["image"]
        else:
            start = fit_image(image, world.SIZE, world.SIZE)
        yield from self.open(step, {"image": start}, seed)
        yield Video(torch.tensor(start)[None, None], "BTHWC", "uint8_frames", (0, 255))
        for made in range(1, request.frames, FRAMES_PER_LATENT):
            yield Progress(made / request.frames)
            actions = yield from self._choose_actions(step, state, pusher_position(state.newest(1)), request.prompt)
            outputs = yield from self._play(step, state, actions)
            yield outputs["frames"]
            yield from self.finalize(step)

    def encode_image(self, image: Image) -> Slices[NDArray[np.float32]]:
        return encode_still(self.networks.vae, image)

    def _play(self, step: Step, state: TabletopState, actions: Tensor) -> Slices[Values]:
        latent = yield from self._predict(step, state, actions)
        outputs: dict[str, object] = {"latents": as_output(latent)} if step.wants("latents", unasked=False) else {}
        if step.wants("frames"):
            step.timing.enter("decode")
            outputs["frames"] = Video((yield from self._decoders.decode(state, latent)))
        else:
            self._decoders.skip(state, latent)
        state.append_vae_encoder_chunk(latent)
        state.uncommitted = 1
        return outputs

    def _step_policy(self, step: Step, state: TabletopState, inputs: Values) -> Slices[Values]:
        yield from self._observe(step, state, inputs["image"])
        pusher = self._tensor(inputs["state"].clip(0, 1))[None]
        if "horizon" in inputs:
            self._read_prompt(step, state, inputs.get("prompt", ""))
            actions = yield from step.sample("actions", self._plan_ahead(step, state, pusher, inputs))
        else:
            actions = yield from self._choose_actions(step, state, pusher, inputs.get("prompt", ""))
        outputs: dict[str, object] = {"actions": actions[0].float().cpu().numpy()}
        if inputs.get("return_frames") and not step.steps_to_follow:
            predicted = yield from self._predict(step, state, actions[:, :FRAMES_PER_LATENT])
            if step.wants("latents", unasked=False):
                outputs["latents"] = as_output(predicted)
            if step.wants("frames"):
                step.timing.enter("decode")
                video, _ = yield from self.networks.vae.decode(
                    torch.cat([held_still(state.newest(1)), predicted], dim=2)
                )
                outputs["frames"] = Video(video[:, :, 1:])
        return outputs

    def _choose_actions(self, step: Step, state: TabletopState, pusher: Tensor, prompt: str) -> Slices[Tensor]:
        self._read_prompt(step, state, prompt)
        step.timing.enter("denoise")
        actions = yield from step.sample("actions", self._act(state, state.present(), pusher))
        step.timing.end_denoising_step()
        return actions.clamp(-1, 1)

    def _plan_ahead(self, step: Step, state: TabletopState, pusher: Tensor, inputs: Values) -> Slices[Tensor]:
        """Actions for at least `horizon` ticks, chunk by chunk in the model's own imagination. Nothing is stored.

        The promised actions take the place of its own, so it plans on from where the robot will really be.
        """
        step.timing.enter("denoise")
        promised = self._tensor(inputs["plan"][: inputs["promised"]].clip(-1, 1))[None]
        moment = state.present()
        chunks: list[Tensor] = []
        for tick in range(0, inputs["horizon"], FRAMES_PER_LATENT):
            if chunks:
                moment = yield from self._imagine(state, moment, chunks[-1])
                pusher = pusher_position(moment.latent)
            actions = promised[:, tick : tick + FRAMES_PER_LATENT]
            if actions.shape[1] < FRAMES_PER_LATENT:
                chosen = yield from self._act(state, moment, pusher)
                actions = torch.cat([actions, chosen[:, actions.shape[1] :].clamp(-1, 1)], dim=1)
            chunks.append(actions)
            step.timing.end_denoising_step()
        return torch.cat(chunks, dim=1)

    def _imagine(self, state: TabletopState, moment: Moment, actions: Tensor) -> Slices[Moment]:
        latent = yield from self._next_latent(state, moment, actions)
        cache = yield from self._extend_cache(latent, moment.position, moment.kv_cache)
        return Moment(latent, moment.position + 1, cache)

    def _read_prompt(self, step: Step, state: TabletopState, prompt: str) -> None:
        if (ids := self._tokenize(prompt)) != state.prompt_ids:
            step.timing.enter("encode")
            state.prompt_ids = ids
            state.text_context = self.networks.network.transformer.text_context(self.networks.text(ids))

    def _act(self, state: TabletopState, moment: Moment, pusher: Tensor) -> Slices[Tensor]:
        arguments = pusher, state.text_context, [moment.position], moment.kv_cache
        return batched(self.networks.network.act, (0, 0, 0, _KV_AXIS), 0, *arguments)

    def _observe(self, step: Step, state: TabletopState, frames: NDArray[np.uint8]) -> Slices[None]:
        """Encode every frame now, even an incomplete group of four, because the policy needs the newest frame."""
        step.timing.enter("encode")
        cache = encoder_cache(state)
        single = 0 if cache else 1  # A stream's first frame is encoded alone.
        left_over = (len(frames) - single) % FRAMES_PER_LATENT
        whole = len(frames) - left_over
        frames = frames[[*range(whole), *(whole + index for index in _STRETCHED[left_over])]]
        video = self._tensor(frames / np.float32(127.5) - 1).permute(3, 0, 1, 2)[None]
        latents, next_cache = yield from batched(self.networks.vae.encode, _VAE_AXES, _VAE_AXES, video, cache)
        state.vae_enc_feat_map = list(next_cache)
        state.append_vae_encoder_chunk(latents)
        yield from self._commit(step, state, latents.shape[2])

    def _commit(self, step: Step, state: TabletopState, frames: int) -> Slices[None]:
        """Commit the ring's newest frames to the rolling KV cache."""
        step.timing.enter("commit")
        for latent in state.newest(frames).split(1, dim=2):
            state.kv_cache = yield from self._extend_cache(latent, state.position, state.kv_cache)
            state.position += 1

    def _extend_cache(self, latent: Tensor, position: int, cache: tuple[Tensor, ...]) -> Slices[tuple[Tensor, ...]]:
        blocks = yield from batched(self.networks.network.commit, (0, 0, _KV_AXIS), _KV_AXIS, latent, [position], cache)
        return (*cache, *blocks)[-CACHED_FRAMES:]

    def _predict(self, step: Step, state: TabletopState, actions: Tensor) -> Slices[Tensor]:
        step.timing.enter("denoise")
        latent = yield from step.sample("latent", self._next_latent(state, state.present(), actions))
        step.timing.end_denoising_step()
        return latent

    def _next_latent(self, state: TabletopState, moment: Moment, actions: Tensor) -> Slices[Tensor]:
        # The seed and the position decide the noise, so a session has no generator to keep.
        noise = np.random.default_rng([state.seed, moment.position]).normal(0, _NOISE, moment.latent.shape)
        arguments = moment.latent, actions, self._tensor(noise), [moment.position], moment.kv_cache
        return batched(self.networks.network.predict, (0, 0, 0, 0, _KV_AXIS), 0, *arguments)

    def _tensor(self, array: NDArray[np.floating]) -> Tensor:
        like = self.networks.network.action_tokens
        return to_device(torch.from_numpy(array.astype(np.float32)), like.device).to(like.dtype)
