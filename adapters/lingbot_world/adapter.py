"""LingBot-World's entry point."""

from collections.abc import Mapping

import torch

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.lingbot_world import camera, files
from worldsvc.adapters.lingbot_world.model import POSES_MODE, LingBotWorldModel
from worldsvc.adapters.lingbot_world.networks import CameraLayers, Networks
from worldsvc.adapters.lingbot_world.presets import PRESETS, Options
from worldsvc.adapters.rollout import describing
from worldsvc.adapters.rollout.base_files import BaseFiles
from worldsvc.adapters.rollout.model import MODE
from worldsvc.sdk import (
    Adapter,
    CheckpointFile,
    Description,
    Field,
    MemoryPlan,
    Mode,
    Repository,
    Weights,
    Workspace,
    parse_config,
    weight_bytes,
)
from worldsvc.sdk.wan import PromptTokenizer, TransformerFile

_FPS = 16


class LingBotWorldAdapter(Adapter):
    Options = Options
    hub_ids = tuple(preset.hub_id for preset in PRESETS.values())

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        preset = PRESETS[options.get("release") or files.release_of(repository)]
        self._options = parse_config(Options, {**preset.settings, **options}, "--option")
        self._options.check()
        self._generator = TransformerFile(repository, files.find_transformer(repository, preset), released=preset.sizes)
        files.refuse_act_layout(self._generator.weights())
        own_folders = () if self._options.base_model else ("",)
        self._base = BaseFiles(repository, own_folders, self._options.base_model or preset.base_model)
        self._decoders = DecoderChoice(self._options, preset.sizes.out_dim)
        self._text_length = self._generator.settings.text_len

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return files.has_camera_layers(repository)

    def describe(self) -> Description:
        picture = (*self._options.size[::-1], 3)
        image = Field(kind="image", shape=picture, required=True, any_size=True, scaling="bicubic", about="the world")
        start = {"image": image, **camera.START, "decoder": self._decoders.field()}
        prompt = Field(kind="text", about="what the world looks like")
        outputs = describing.outputs(self._options)
        modes = {
            MODE: Mode(start=start, inputs={**camera.CONTROLS, "prompt": prompt}, outputs=outputs),
            POSES_MODE: Mode(start=start, inputs={"poses": camera.POSES, "prompt": prompt}, outputs=outputs),
        }
        offer = describing.video_offer(
            self._options,
            self._decoders,
            image="required",
            follows_image=True,
            sampling={"controls": ""},
            path_chunk=self._options.chunk,
        )
        return Description(name=self._repository.name, family="lingbot_world", modes=modes, fps=_FPS, video=offer)

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        networks = self._networks()
        options = self._options
        itemsize = dtype.itemsize
        length = self._text_length
        tokens = length if prompt is None else len(self._tokenize()(prompt))
        items = {name: itemsize * count for name, count in networks.session_elements(options, tokens, length).items()}
        sizes = networks.sizes(options.size)
        # A step may hold the previous prompt, and a padded copy of the current one.
        prompts = 2 * networks.text_elements(length, length)
        evicted = options.chunk * sizes.frame_kv
        return MemoryPlan(
            weights=weight_bytes(networks, dtype),
            items=items,
            session=sum(items.values()),
            on_request={},
            workspace=itemsize * (options.window * sizes.frame_layer_kv + options.scratch_frames * sizes.frame_kv),
            units={"KV of one frame": itemsize * sizes.frame_kv},
            note=f"kv_cache is {options.cached_frames} frames of a window of {options.window}: the current chunk's are "
            "scratch. camera_scale_shift is held only from a chunk's first pass to its commit pass.",
            working=itemsize * (networks.working_elements(options) + prompts + evicted),
        )

    def outline(self) -> Networks:
        return self._networks()

    def flops_per_second(self) -> float:
        options = self._options
        networks = self._networks()
        tokens = options.chunk * networks.sizes(options.size).frame_tokens
        steering = 2 * tokens * sum(weight.numel() for weight in networks.camera.parameters())
        chunk_flops = networks.chunk_flops(options, self._text_length, options.chunk) + steering
        return chunk_flops * _FPS / options.video_frames(start=1)

    def trusts_plan(self) -> bool:
        return self._generator.could_hold(self._networks().transformer)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> LingBotWorldModel:
        self._decoders.fetch()
        for file in self._files():
            file.fetch()
        weights = self._generator.weights()
        files.refuse_act_layout(weights)
        self._base.check_widths(self._generator)
        networks = self._networks(workspace)
        camera_names = {CameraLayers.stored_name(name) for name, _ in networks.camera.named_parameters()}
        camera_weights = Weights({name: weights[name] for name in camera_names & weights.keys()})
        camera_weights.load_strictly(networks.camera, device, dtype, CameraLayers.stored_name)
        weights.load_strictly(networks.transformer, device, dtype, ignored=camera_names)
        self._base.text.load_into(networks.text_encoder, device, dtype)
        self._base.vae.load_into(networks.vae, device, dtype)
        self._decoders.load_beside(networks, device, dtype)
        return LingBotWorldModel(networks, self._tokenize(), self._options, self._text_length)

    def fingerprint(self) -> str:
        own = describing.fingerprint(self._files(), self._options, {"release", "base_model"}, self._generator.settings)
        return own + self._decoders.fingerprint()

    def _files(self) -> list[CheckpointFile]:
        return [self._generator, *self._base.all()]

    def _networks(self, workspace: Workspace | None = None) -> Networks:
        decoders = self._decoders.config(self._base.vae.config())
        with torch.device("meta"):
            return Networks(self._generator.config(), decoders, self._base.text.config(), workspace)

    def _tokenize(self) -> PromptTokenizer:
        return PromptTokenizer(self._base.tokenizer.fetch(), self._text_length)
