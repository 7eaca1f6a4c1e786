"""The Self-Forcing family's entry point."""

from collections.abc import Mapping
from functools import partial

import torch

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.rollout import describing
from worldsvc.adapters.rollout.base_files import BaseFiles
from worldsvc.adapters.rollout.model import MODE
from worldsvc.adapters.self_forcing.model import Networks, SelfForcingModel
from worldsvc.adapters.self_forcing.presets import BASE_MODEL, PRESETS, Options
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
_AUTHORS_FOLDER = "wan_models/Wan2.1-T2V-1.3B/"  # Where the authors' instructions put the base model's files.


class SelfForcingAdapter(Adapter):
    Options = Options
    hub_ids = tuple(dict.fromkeys(preset.hub_id for preset in PRESETS.values()))

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        asked = options.get("preset") or _preset_with(options.get("weights"))
        preset = PRESETS[asked or _preset_of(repository) or "self_forcing"]
        self._options = parse_config(Options, {**preset.settings, **options}, "--option")
        self._options.check()
        weights = self._options.weights or preset.weights
        self._generator = TransformerFile(repository, weights, preset.containers, preset.sizes)
        self._loras = [CheckpointFile(repository, preset.lora, ("generator_lora",))] if preset.lora else []
        own_folders = () if self._options.base_model else ("", _AUTHORS_FOLDER)
        self._base = BaseFiles(repository, own_folders, self._options.base_model or BASE_MODEL)
        self._decoders = DecoderChoice(self._options, preset.sizes.out_dim)
        self._scaling = preset.scaling
        self._text_length = self._generator.settings.text_len

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return _preset_of(repository) is not None

    def describe(self) -> Description:
        picture = (*self._options.size[::-1], 3)
        scaled = partial(Field, shape=picture, any_size=True, scaling=self._scaling)
        mode = Mode(
            start={
                "image": scaled(kind="image", about="a still that the video goes on from"),
                "frames": scaled(kind="frames", prescale=True, about="video that it goes on from"),
                "decoder": self._decoders.field(),
            },
            inputs={"prompt": Field(kind="text", about="what the video shows from now on")},
            outputs=describing.outputs(self._options),
        )
        offer = describing.video_offer(self._options, self._decoders, image="optional", prescale=self._scaling)
        return Description(name=self._repository.name, family="self_forcing", modes={MODE: mode}, fps=_FPS, video=offer)

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        networks = self._networks()
        options = self._options
        itemsize = dtype.itemsize
        length = self._text_length
        tokens = length if prompt is None else len(self._tokenize()(prompt))
        items = {name: itemsize * count for name, count in networks.session_elements(options, tokens, length).items()}
        sizes = networks.sizes(options.size)
        # A step may hold the previous prompt, and a padded copy of the current one.
        prompts = 2 * networks.transformer.config.text_elements(length, length)
        evicted = 0 if options.cache == "rebuild" else options.chunk * sizes.frame_kv
        workspace = options.window * sizes.frame_layer_kv + options.scratch_frames * sizes.frame_kv
        note = (
            f"kv_cache is {options.cached_frames} frames of a window of {options.window}: "
            "the current chunk's are scratch."
        )
        if options.cache == "rebuild":
            note = "No session holds a KV cache: each chunk rebuilds one, which is counted as workspace."
        elif options.cache == "recache":
            note += " The workspace counts the second cache that a change of prompt builds."
        return MemoryPlan(
            weights=weight_bytes(networks, dtype),
            items=items,
            session=sum(items.values()),
            on_request={},
            workspace=itemsize * workspace,
            units={"KV of one frame": itemsize * sizes.frame_kv},
            note=note,
            working=itemsize * (networks.working_elements(options) + prompts + evicted),
        )

    def outline(self) -> Networks:
        return self._networks()

    def flops_per_second(self) -> float:
        options = self._options
        committed_frames = options.cached_frames if options.cache == "rebuild" else options.chunk
        chunk_flops = self._networks().chunk_flops(options, self._text_length, committed_frames)
        return chunk_flops * _FPS / options.video_frames(start=1)

    def trusts_plan(self) -> bool:
        return self._generator.could_hold(self._networks().transformer)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> SelfForcingModel:
        self._decoders.fetch()
        for file in self._files():
            file.fetch()
        self._base.check_widths(self._generator)
        networks = self._networks(workspace)
        weights = self._generator.weights()
        for lora in self._loras:
            weights = Weights(weights | lora.weights()).with_lora_merged(self._options.lora_alpha)
        weights.load_strictly(networks.transformer, device, dtype)
        self._base.text.load_into(networks.text_encoder, device, dtype)
        self._base.vae.load_into(networks.vae, device, dtype)
        self._decoders.load_beside(networks, device, dtype)
        return SelfForcingModel(networks, self._tokenize(), self._options, self._text_length, self._scaling)

    def fingerprint(self) -> str:
        locations = {"preset", "weights", "base_model"}
        own = describing.fingerprint(self._files(), self._options, locations, self._generator.settings)
        return own + self._decoders.fingerprint()

    def _files(self) -> list[CheckpointFile]:
        return [self._generator, *self._loras, *self._base.all()]

    def _networks(self, workspace: Workspace | None = None) -> Networks:
        decoders = self._decoders.config(self._base.vae.config())
        with torch.device("meta"):
            return Networks(self._generator.config(), decoders, self._base.text.config(), workspace)

    def _tokenize(self) -> PromptTokenizer:
        return PromptTokenizer(self._base.tokenizer.fetch(), self._text_length)


def _preset_with(weights: str | None) -> str | None:
    """Causal Forcing's releases share a repository, so naming one's file chooses it."""
    return next((name for name, each in PRESETS.items() if each.weights == weights and "causal_" in name), None)


def _preset_of(repository: Repository) -> str | None:
    by_id = (name for name, each in PRESETS.items() if each.hub_id.casefold() == repository.location.casefold())
    by_file = (name for name, each in PRESETS.items() if repository.has(each.weights))
    return next(by_id, None) or next(by_file, None)
