"""Each family at its released size with random weights, for `worldsvc serve` and `worldsvc plan`.

    PYTHONPATH=.:benchmarks/random_models/plugin worldsvc serve random-self-forcing --option thin_text_encoder=true

The models are listed in `plugin/*/entry_points.txt`. They are the real adapters, and only the files that they read are
replaced. Besides its family's options, each takes those of `Reductions`.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from pydantic import BaseModel, PositiveInt

from benchmarks.random_models.random_files import FOLDER, RandomRepository, Shapes, shapes_of
from testkit.paths import DREAMZERO_CHECKPOINT, ROOT
from worldsvc.adapters.dreamzero import networks as dreamzero_networks
from worldsvc.adapters.dreamzero import weights as dreamzero_weights
from worldsvc.adapters.dreamzero.adapter import DreamZeroAdapter
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.lingbot_va import networks as lingbot_networks
from worldsvc.adapters.lingbot_va.adapter import LingBotAdapter
from worldsvc.adapters.lingbot_world import presets as lingbot_world
from worldsvc.adapters.lingbot_world.adapter import LingBotWorldAdapter
from worldsvc.adapters.lingbot_world.networks import CameraLayers
from worldsvc.adapters.matrix_game import presets as matrix_game
from worldsvc.adapters.matrix_game.actions import ActionConfig, ActionModule
from worldsvc.adapters.matrix_game.adapter import MatrixGameAdapter
from worldsvc.adapters.self_forcing import presets as self_forcing
from worldsvc.adapters.self_forcing.adapter import SelfForcingAdapter
from worldsvc.adapters.wan import networks as wan_networks
from worldsvc.adapters.wan.adapter import WanAdapter
from worldsvc.adapters.wan.layouts.diffusers_folder import stored_names
from worldsvc.diffusion import native
from worldsvc.diffusion.encoders.clip import ClipConfig, ImageEncoder
from worldsvc.diffusion.encoders.text import TextConfig, TextEncoder
from worldsvc.diffusion.transformer.model import TransformerConfig, WanTransformer
from worldsvc.diffusion.vae import WanVae
from worldsvc.diffusion.vae.config import WAN_21, WAN_22
from worldsvc.diffusion.vae.names import native_name
from worldsvc.diffusion.vae.taehv import Taehv
from worldsvc.diffusion.vae.taehv_file import TaehvFile
from worldsvc.diffusion.weights.checkpoint import Weights
from worldsvc.protocol.parsing import parse
from worldsvc.protocol.sizes import parse_size
from worldsvc.repository import Repository, read_document
from worldsvc.sdk.adapter import Adapter

THIN_TEXT_ENCODER = TextConfig(vocab=256, dim_attn=64, dim_ffn=64, num_heads=1, num_layers=1)  # Of the released width.


def environment() -> dict[str, str]:
    """The variables with which a process finds the plugin's models."""
    folders = [str(ROOT), str(FOLDER), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def option_flags(**options: object) -> list[str]:
    return [f"--option={name}={value}" for name, value in options.items()]


class Reductions(BaseModel, frozen=True):
    """The options that make a model cheaper than its release."""

    layers: PositiveInt | None = None  # Of the transformer.
    thin_text_encoder: bool = False
    blank_weights: bool = False  # For a device that computes only shapes: weights that go to the host are not drawn.
    view: str = "320x176"  # DreamZero's, of each camera. The other families have `size`.

    @property
    def text(self) -> TextConfig:
        return THIN_TEXT_ENCODER if self.thin_text_encoder else TextConfig()

    def transformer(self, released: TransformerConfig) -> TransformerConfig:
        return replace(released, num_layers=self.layers or released.num_layers)


class RandomAdapter(Adapter):
    """Comes before a real adapter among a class's bases, and gives it a repository of random files."""

    built_in = FOLDER
    hub_ids = ()
    preset: Mapping[str, str] = {}  # The options that choose the release.

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        ours = {name: value for name, value in options.items() if name in Reductions.model_fields}
        theirs = {name: value for name, value in options.items() if name not in ours}
        self._reductions = parse(Reductions, ours, "--option")
        self._chosen = {**self.preset, **theirs}
        files = RandomRepository(repository.name, self._reductions.blank_weights)
        self._fill(files)
        with mock.patch.object(TaehvFile, "find", partial(_random_taehv, files)):
            super().__init__(files, self._chosen)

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return False

    def fingerprint(self) -> str:
        return f"{self._repository.name}/{self._reductions}/{sorted(self._chosen.items())}"

    def _fill(self, files: RandomRepository) -> None:
        raise NotImplementedError


class SelfForcing(RandomAdapter, SelfForcingAdapter):
    class Options(SelfForcingAdapter.Options, Reductions, frozen=True):
        pass

    preset: Mapping[str, str] = {"preset": "self_forcing"}

    def _fill(self, files: RandomRepository) -> None:
        preset = self_forcing.PRESETS[self._chosen["preset"]]
        files.add_weights(
            {
                preset.weights: partial(_transformer_shapes, self._reductions.transformer(preset.sizes)),
                native.TEXT_FILE: partial(_text_shapes, self._reductions.text),
                native.VAE_FILE: _vae_shapes,
            }
        )
        if preset.lora:  # It is merged while loading, so an empty one costs the same afterwards.
            files.add_weights({preset.lora: dict})


class LongLive(SelfForcing):
    preset: Mapping[str, str] = {"preset": "longlive"}


class Krea(SelfForcing):
    preset: Mapping[str, str] = {"preset": "krea"}


class CausalForcing(SelfForcing):
    preset: Mapping[str, str] = {"preset": "causal_forcing_2step"}


class LingBotWorld(RandomAdapter, LingBotWorldAdapter):
    class Options(LingBotWorldAdapter.Options, Reductions, frozen=True):
        pass

    preset: Mapping[str, str] = {"release": "v2_1.3b"}

    def _fill(self, files: RandomRepository) -> None:
        sizes = self._reductions.transformer(lingbot_world.PRESETS[self._chosen["release"]].sizes)
        files.add_weights(
            {
                "model.safetensors": partial(self._generator_shapes, sizes),
                native.TEXT_FILE: partial(_text_shapes, self._reductions.text),
                native.VAE_FILE: _vae_shapes,
            }
        )

    @staticmethod
    def _generator_shapes(sizes: TransformerConfig) -> Shapes:
        with torch.device("meta"):
            camera = shapes_of(CameraLayers(sizes), lambda name, shape: CameraLayers.stored_name(name))
        return _transformer_shapes(sizes) | camera


class LingBotWorld14B(LingBotWorld):
    preset: Mapping[str, str] = {"release": "v1"}


class MatrixGame(RandomAdapter, MatrixGameAdapter):
    class Options(MatrixGameAdapter.Options, Reductions, frozen=True):
        pass

    preset: Mapping[str, str] = {"variant": "universal"}

    def _fill(self, files: RandomRepository) -> None:
        preset = matrix_game.PRESETS[self._chosen["variant"]]
        generator = partial(self._generator_shapes, ActionConfig(len(preset.keys), len(preset.axes)))
        files.add_weights({preset.weights: generator, native.CLIP_FILE: _clip_shapes, native.VAE_FILE: _vae_shapes})

    def _generator_shapes(self, actions: ActionConfig) -> Shapes:
        sizes = self._reductions.transformer(matrix_game.BACKBONE)
        with torch.device("meta"):
            module = shapes_of(ActionModule(actions, sizes.dim))
        shapes = _transformer_shapes(sizes)
        for layer in actions.layers[: sizes.num_layers]:
            shapes |= {f"blocks.{layer}.action_model.{name}": shape for name, shape in module.items()}
        return shapes


class DreamZero(RandomAdapter, DreamZeroAdapter):
    """The test checkpoint's configuration, with the 14B release's sizes."""

    class Options(DreamZeroAdapter.Options, Reductions, frozen=True):
        pass

    def _fill(self, files: RandomRepository) -> None:
        names = "config.json", "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json"
        config, conf, metadata = (read_document(DREAMZERO_CHECKPOINT / name) for name in names)
        width, height = parse_size(self._reductions.view)
        sizes = self._reductions.transformer(native.WAN_14B)
        head = config["action_head_cfg"]["config"]
        head["diffusion_model_cfg"] |= {
            "dim": sizes.dim,
            "ffn_dim": sizes.ffn_dim,
            "num_heads": sizes.num_heads,
            "num_layers": sizes.num_layers,
            "freq_dim": sizes.freq_dim,
            "text_dim": sizes.text_dim,
            "clip_dim": ClipConfig().vision_dim,
            "hidden_size": 1024,
            "frame_seqlen": width * height // 64,  # Four views to a frame, and 16x16 pixels to a token.
        }
        head["text_encoder_cfg"] = asdict(self._reductions.text)
        head["image_encoder_cfg"] = asdict(ClipConfig())
        head["vae_cfg"]["dim"] = WAN_21.base_dim
        for transform in conf["transforms"]["oxe_droid"]["transforms"]:
            if transform["_target_"].endswith("VideoResize"):
                transform |= {"width": width, "height": height}
        for camera in metadata["oxe_droid"]["modalities"]["video"].values():
            camera["resolution"] = [width, height + 4]  # DROID's are 320x180.
        files.documents.update(zip(names, (config, conf, metadata), strict=True))
        files.add_weights({"model.safetensors": partial(self._shapes, files)})

    @staticmethod
    def _shapes(files: RandomRepository) -> Shapes:
        config = read_config(files)
        with torch.device("meta"):
            return shapes_of(dreamzero_networks.Networks(config), partial(dreamzero_weights._locate, config))


class Wan(RandomAdapter, WanAdapter):
    """Wan 2.1's 1.3B text-to-video pipeline."""

    class Options(WanAdapter.Options, Reductions, frozen=True):
        pass

    def _fill(self, files: RandomRepository) -> None:
        sizes = self._reductions.transformer(native.WAN_1_3B)
        transformer = {"num_attention_heads": sizes.num_heads, "ffn_dim": sizes.ffn_dim, "num_layers": sizes.num_layers}
        scheduler: dict[str, Any] = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        files.documents |= {
            "model_index.json": {"_class_name": "WanPipeline"},
            "transformer/config.json": transformer,
            "vae/config.json": {},
            "text_encoder/config.json": self._reductions.text.for_transformers().to_dict(),
            "scheduler/scheduler_config.json": {"_class_name": "UniPCMultistepScheduler", **scheduler},
        }
        stems = {"transformer": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model", "text_encoder": "model"}
        for folder, stem in stems.items():
            files.add_weights({f"{folder}/{stem}.safetensors": partial(self._shapes, folder)})

    def _shapes(self, folder: str) -> Shapes:
        with torch.device("meta"):
            network = wan_networks.Networks(self._config).get_submodule(folder)
        rename, _ = stored_names(network, Weights())
        return shapes_of(network, lambda name, shape: rename(name))


class LingBot(RandomAdapter, LingBotAdapter):
    class Options(LingBotAdapter.Options, Reductions, frozen=True):
        pass

    preset: Mapping[str, str] = {"robot": "robotwin"}

    def _fill(self, files: RandomRepository) -> None:
        files.documents |= {
            "transformer/config.json": {"num_layers": self._reductions.layers or 30},
            "vae/config.json": asdict(WAN_22) | {"z_dim": WAN_22.z_dim},
            "text_encoder/config.json": self._reductions.text.for_transformers().to_dict(),
        }
        files.add_weights(
            {
                f"transformer/{lingbot_networks.DIFFUSERS_FILE}": self._transformer_shapes,
                f"vae/{lingbot_networks.DIFFUSERS_FILE}": self._vae_shapes,
                "text_encoder/model.safetensors": self._text_shapes,
            }
        )

    def _transformer_shapes(self) -> Shapes:
        networks = self.outline()
        video = shapes_of(networks.transformer, lingbot_networks.locate_in_transformer)
        return video | shapes_of(networks.actions, lingbot_networks.locate_action_layer)

    def _vae_shapes(self) -> Shapes:
        return shapes_of(self.outline().vae, lambda name, shape: WAN_22.diffusers_name(name))

    def _text_shapes(self) -> Shapes:
        return shapes_of(self.outline().text_encoder, lambda name, shape: TextEncoder.transformers_name(name, ()))


def _random_taehv(files: RandomRepository, location: str, z_dim: int) -> TaehvFile:
    file = TaehvFile(files, "taew2.safetensors", z_dim)
    config = file.config()
    with torch.device("meta"):
        shapes = shapes_of(Taehv(config), lambda name, shape: config.stored_name(name))
    files.add_weights({file.name: lambda: shapes})
    return file


def _transformer_shapes(sizes: TransformerConfig) -> Shapes:
    with torch.device("meta"):
        return shapes_of(WanTransformer(sizes))


def _text_shapes(sizes: TextConfig) -> Shapes:
    with torch.device("meta"):
        return shapes_of(TextEncoder(sizes), lambda name, shape: TextEncoder.native_name(name))


def _vae_shapes() -> Shapes:
    with torch.device("meta"):
        return shapes_of(WanVae(WAN_21), lambda name, shape: native_name(name, WAN_21))


def _clip_shapes() -> Shapes:
    """The file has one more layer than is ever built, and the number of layers is read from it."""
    sizes = replace(ClipConfig(), vision_layers=ClipConfig().vision_layers + 1)
    with torch.device("meta"):
        return shapes_of(ImageEncoder(sizes), partial(ImageEncoder.native_source, prefix="visual."))
