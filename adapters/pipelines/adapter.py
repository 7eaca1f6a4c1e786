"""The stock pipelines' entry point. diffusers is imported only when it is needed, as that takes seconds."""

import importlib
import logging
import math
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from worldsvc.adapters.pipelines.components import load_network, weights_file
from worldsvc.adapters.pipelines.families import FAMILIES, distilled_defaults
from worldsvc.adapters.pipelines.model import PipelineModel
from worldsvc.adapters.wan.checkpoint import why_stock_pipeline
from worldsvc.sdk import (
    Adapter,
    AudioOffer,
    Description,
    ImageOffer,
    MemoryPlan,
    ProgressLog,
    Repository,
    StartupError,
    VideoOffer,
    Weights,
    Workspace,
    place_network,
    weight_bytes,
)

log = logging.getLogger(__name__)

_OTHER_NETWORKS = ("transformer", "transformer_2", "vae", "projection_model")  # Besides the encoders.
_LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_audio": "diffusers.pipelines.stable_audio",
}


class PipelineAdapter(Adapter):
    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._index = repository.settings("model_index.json")
        index = self._index
        self._is_wan = index["_class_name"].startswith("Wan")
        self._family = FAMILIES[index["_class_name"]]
        self._parts = {name: each for name, each in index.items() if isinstance(each, list) and each and each[0]}
        for name, (library, *_) in self._parts.items():
            if str(library) not in _LIBRARIES:  # diffusers would import it.
                raise StartupError(f"model_index.json: {name} is from {library!r}; only stock classes are loaded")

    @staticmethod
    def recognises(repository: Repository) -> bool:
        kind = str(repository.settings("model_index.json").get("_class_name"))
        return kind in FAMILIES and (not kind.startswith("Wan") or why_stock_pipeline(repository) is not None)

    def describe(self) -> Description:
        family = self._family
        sampling = family.sampling | distilled_defaults(self._repository, self._index)
        offer: ImageOffer | VideoOffer | AudioOffer
        if family.task == "image":
            offer = ImageOffer(
                sampling=sampling | {"cache_threshold": 0.0},
                generates=family.generates,
                max_images=family.max_images,
                min_side=family.min_side,
            )
        elif self._is_wan:
            offer = self._wan_offer(sampling)
        elif family.task == "video":
            offer = VideoOffer(
                sampling=sampling, image="unsupported", size=(1280, 720), size_multiple=16, frames=129, frame_step=4
            )
        else:
            vae = self._repository.document("vae/config.json")
            transformer = self._repository.document("transformer/config.json")
            samples = transformer["sample_size"] * math.prod(vae["downsampling_ratios"])
            rate = vae["sampling_rate"]
            offer = AudioOffer(sampling=sampling, max_seconds=math.floor(100 * samples / rate) / 100, sample_rate=rate)
        return Description.model_validate(
            {
                "name": self._repository.name,
                "family": self._index["_class_name"],
                "modes": {},
                "fps": 16 if self._is_wan else 24,
                family.task: offer,
                "lora_targets": self._transformers if family.lora_loader else [],
            }
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        return MemoryPlan(weight_bytes(self.outline(), dtype), items={}, session=0, on_request={}, workspace=0)

    def outline(self) -> nn.Module:
        networks = nn.ModuleDict()
        for name, (kind, is_from_transformers) in self._network_classes().items():
            config = self._repository.document(f"{name}/config.json")
            try:
                with torch.device("meta"):
                    built = (
                        kind(kind.config_class.from_dict(config)) if is_from_transformers else kind.from_config(config)
                    )
            except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
                raise StartupError(f"{name}/config.json: {_summary(error, 300)}") from error
            networks[name] = built
        return networks

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> PipelineModel:
        self._check_extra()
        import diffusers
        import transformers

        for library in (diffusers, transformers):  # Their bars would fill a log.
            if not sys.stderr.isatty():
                library.utils.logging.disable_progress_bar()

        ProgressLog(f"loading {self._repository.location}")
        if self._is_wan:
            reason = why_stock_pipeline(self._repository)
            log.warning("%s runs on diffusers' own pipeline, with fewer features: %s", self._repository.name, reason)
        try:
            pipeline = self._load_pipeline(getattr(diffusers, self._index["_class_name"]), dtype)
        except StartupError:
            raise
        except Exception as error:  # Each component raises its own errors, and none is documented.
            raise StartupError(f"{self._repository.location} cannot be loaded: {_summary(error, 300)}") from error
        networks = nn.ModuleDict({n: each for n, each in pipeline.components.items() if isinstance(each, nn.Module)})
        for network in networks.values():
            place_network(network, device)
        return PipelineModel(
            pipeline, networks, self._family, decodes_in_tiles=self._family.task == "video" and not self._is_wan
        )

    @property
    def _transformers(self) -> list[str]:
        return [name for name in self._parts if name.startswith("transformer")]

    def _network_classes(self) -> dict[str, tuple[Any, bool]]:
        """Each network's class, and whether that is one of transformers'."""
        return {
            name: (getattr(importlib.import_module(_LIBRARIES[library]), class_name), library == "transformers")
            for name, (library, class_name) in self._parts.items()
            if "encoder" in name or name in _OTHER_NETWORKS
        }

    def _load_pipeline(self, kind: Any, dtype: torch.dtype) -> Any:
        folder = self._download()
        networks = {
            name: load_network(network_class, folder / name, dtype, is_from_transformers)
            for name, (network_class, is_from_transformers) in self._network_classes().items()
        }
        return kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, **networks)

    def _download(self) -> Path:
        """Only what the pipeline loads. A repository often has the same weights in other forms too."""
        repository = self._repository
        folder = repository.file("model_index.json").parent
        if repository.is_offline:
            return folder
        networks = self._network_classes()
        for name in map(PurePosixPath, repository.listing()):
            part = name.parts[0]
            if part in self._parts and (part not in networks or name.name.endswith("config.json")):
                repository.file(str(name))
        for part, (_, is_from_transformers) in networks.items():
            Weights.open(repository, f"{part}/{weights_file(is_from_transformers)}")
        return folder

    def _wan_offer(self, sampling: dict[str, Any]) -> VideoOffer:
        vae = self._repository.document("vae/config.json")
        patch = self._repository.document(f"{self._transformers[0]}/config.json").get("patch_size", (1, 2, 2))
        has_boundary = self._index.get("boundary_ratio") is not None
        return VideoOffer(
            sampling=sampling | ({"guidance_scale_2": None} if has_boundary else {}),
            image="unsupported" if self._family.generates else "required",
            follows_image=True,
            size=(832, 480),
            size_multiple=math.lcm(16, *(side * (vae.get("scale_factor_spatial") or 8) for side in patch[1:])),
            frames=81,
            frame_step=vae.get("scale_factor_temporal") or 4,
        )

    def _check_extra(self) -> None:
        if self._family.needs is not None:
            module, extra = self._family.needs
            try:
                importlib.import_module(module)
            except (ImportError, RuntimeError) as error:  # RuntimeError: it was built for another torch.
                problem = f"{self._repository.name} needs {module} ({_summary(error, 80)})"
                raise StartupError(f"{problem}: pip install 'worldsvc[{extra}]'") from error


def _summary(error: Exception, length: int) -> str:
    return " ".join(str(error).split())[:length] or type(error).__name__
