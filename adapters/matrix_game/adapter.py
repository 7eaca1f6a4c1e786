"""Matrix-Game's entry point."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from pydantic import BaseModel

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.matrix_game.actions import ActionConfig, ActionSettings
from worldsvc.adapters.matrix_game.model import MatrixGameModel, Networks
from worldsvc.adapters.matrix_game.presets import BACKBONE, HUB_ID, PRESETS, TURN, Options
from worldsvc.adapters.rollout import describing
from worldsvc.adapters.rollout.image_condition import ImageCondition
from worldsvc.adapters.rollout.model import MODE
from worldsvc.sdk import (
    Adapter,
    Control,
    Description,
    Field,
    MemoryPlan,
    Mode,
    Repository,
    StartupError,
    Weights,
    Workspace,
    parse_config,
    weight_bytes,
)
from worldsvc.sdk.wan import ImageEncoder, ImageEncoderFile, TransformerFile, VaeFile

_FPS = 25
_NEVER_APPLIED = re.compile(r"\.(img|key)_attn_[qk]_norm\.")


class _Settings(BaseModel):
    """What `config.json` adds to the transformer's settings. Its window is not read: two variants' files lack it."""

    action_config: ActionSettings = ActionSettings()


class MatrixGameAdapter(Adapter):
    Options = Options
    hub_ids = (HUB_ID,)

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        is_release = repository.location.casefold() == HUB_ID.casefold()
        variant = options.get("variant") or (None if is_release else _variant_of(repository))
        self._preset = PRESETS[variant or "universal"]
        self._options = parse_config(Options, {**self._preset.settings, **options}, "--option")
        self._options.check()
        self._generator = TransformerFile(repository, self._preset.weights, released=BACKBONE)
        self._vae = VaeFile(repository)
        self._clip = ImageEncoderFile(repository)
        self._decoders = DecoderChoice(self._options, BACKBONE.out_dim)
        self._files = [self._generator, self._vae, self._clip]
        self._settings = self._generator.read_settings(_Settings, "config.json")

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return _variant_of(repository) is not None

    def describe(self) -> Description:
        picture = (*self._options.size[::-1], 3)
        image = Field(kind="image", shape=picture, required=True, any_size=True, scaling="bilinear", about="the world")
        start = {"image": image, "decoder": self._decoders.field()}
        mode = Mode(start=start, inputs=self._controls(), outputs=describing.outputs(self._options))
        offer = describing.video_offer(
            self._options,
            self._decoders,
            image="required",
            prescale="bilinear",
            reads_prompt=False,
            sampling={"controls": ""},
        )
        return Description(name=self._repository.name, family="matrix_game", modes={MODE: mode}, fps=_FPS, video=offer)

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        networks = self._networks()
        options = self._options
        itemsize = dtype.itemsize
        items = {name: itemsize * count for name, count in networks.session_elements(options).items()}
        sizes = networks.sizes(options.size)
        mouse_kv = networks.mouse_elements(options)
        evicted = options.chunk * (sizes.frame_kv + mouse_kv)
        return MemoryPlan(
            weights=weight_bytes(networks, dtype),
            items=items,
            session=sum(items.values()),
            on_request={},
            workspace=itemsize * options.window * sizes.frame_layer_kv,
            units={"KV of one frame": itemsize * sizes.frame_kv, "mouse KV of one frame": itemsize * mouse_kv},
            note=f"The caches are {options.cached_frames} frames of a window of {options.window}: the current chunk's "
            "are scratch, and the keyboard's are made anew from action_track. condition_encoder_cache is let go at "
            f"latent frame {ImageCondition(networks).frames}.",
            working=itemsize * (networks.working_elements(options) + evicted),
        )

    def outline(self) -> Networks:
        return self._networks()

    def flops_per_second(self) -> float:
        options = self._options
        networks = self._networks()
        tokens = (len(options.timesteps) + 1) * options.chunk * networks.sizes(options.size).frame_tokens
        steering = 2 * tokens * sum(weight.numel() for weight in networks.actions.parameters())
        chunk_flops = networks.chunk_flops(options, ImageEncoder.TOKENS, options.chunk) + steering
        return chunk_flops * _FPS / options.video_frames(start=1)

    def trusts_plan(self) -> bool:
        return self._generator.could_hold(self._networks().transformer)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> MatrixGameModel:
        self._decoders.fetch()
        for file in self._files:
            file.fetch()
        networks = self._networks(workspace)
        weights = self._generator.weights()
        actions = Weights({name: stored for name, stored in weights.items() if ".action_model." in name})
        never_applied = [name for name in actions if _NEVER_APPLIED.search(name)]
        action_name = partial(re.sub, r"^\d+", r"blocks.\g<0>.action_model")
        weights.load_strictly(networks.transformer, device, dtype, ignored=actions)
        actions.load_strictly(networks.actions, device, dtype, action_name, ignored=never_applied)
        self._clip.load_into(networks.image_encoder, device, dtype)
        self._vae.load_into(networks.vae, device, dtype)
        self._decoders.load_beside(networks, device, dtype)
        return MatrixGameModel(networks, self._options, self._controls())

    def fingerprint(self) -> str:
        own = describing.fingerprint(self._files, self._options, {"variant"}, self._generator.settings, self._settings)
        return own + self._decoders.fingerprint()

    def _networks(self, workspace: Workspace | None = None) -> Networks:
        transformer = self._generator.config()
        clip = self._clip.config()
        vae = self._vae.config()
        is_loading = workspace is not None  # Before that, some sizes may still be assumed.
        if is_loading and (clip.vision_dim, vae.z_dim) != (transformer.image_dim, transformer.out_dim):
            raise StartupError(
                f"{self._generator.name} does not fit the widths of {self._clip.name} or {self._vae.name}"
            )
        with torch.device("meta"):
            return Networks(transformer, self._decoders.config(vae), clip, self._action_sizes(), workspace)

    def _action_sizes(self) -> ActionConfig:
        if weights := self._generator.weights():
            return ActionConfig.from_weights(weights, self._settings.action_config)
        return ActionConfig(len(self._preset.keys), len(self._preset.axes))

    def _controls(self) -> dict[str, Field]:
        sizes = self._action_sizes()
        preset = self._preset
        keys = _named(preset.keys, sizes.keys, "key")
        axes = _named(preset.axes, sizes.axes, "axis")
        one_hot = preset.one_hot and keys is preset.keys
        keyboard = Field(kind="keys", shape=(len(keys),), per_frame=True, controls=keys, one_hot=one_hot)
        mouse = Field(kind="array", shape=(len(axes),), per_frame=True, controls=axes, limit=100 * TURN)
        return {"keyboard": keyboard, "mouse": mouse} if axes else {"keyboard": keyboard}


def _named(released: tuple[Control, ...], count: int, stem: str) -> tuple[Control, ...]:
    """The release's controls, or numbered ones if the weights were tuned for another number of them."""
    if len(released) == count:
        return released
    return tuple(Control(name=f"{stem}_{number}") for number in range(count))


def _variant_of(repository: Repository) -> str | None:
    return next((name for name, preset in PRESETS.items() if repository.has(preset.weights)), None)
