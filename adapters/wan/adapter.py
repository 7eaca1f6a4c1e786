"""Wan's entry point."""

from collections.abc import Mapping
from typing import Any

import torch

from worldsvc.adapters.wan.config import PIPELINES, Options, read_config
from worldsvc.adapters.wan.model import TEXT_LENGTH, WanModel
from worldsvc.adapters.wan.networks import Networks, load_networks
from worldsvc.diffusion.loading import weight_bytes
from worldsvc.diffusion.repository import Repository
from worldsvc.diffusion.text import PromptTokenizer
from worldsvc.diffusion.transformer import PATCH
from worldsvc.diffusion.vae import FRAMES_PER_LATENT
from worldsvc.diffusion.workspace import Workspace
from worldsvc.engine.adapter import Adapter, MemoryPlan
from worldsvc.protocol.description import Description
from worldsvc.protocol.videos import VideoOffer


class WanAdapter(Adapter):
    Options = Options

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._config = read_config(repository, Options.model_validate(self._given_options))

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return repository.settings("model_index.json").get("_class_name") in PIPELINES

    def describe(self) -> Description:
        """The defaults are those of diffusers' pipelines."""
        config = self._config
        sampling: dict[str, Any] = {"num_inference_steps": 50, "guidance_scale": 5.0, "negative_prompt": ""}
        fixed = {}
        if isinstance(config.sampler, tuple):  # Distilled for these steps, and to need no guidance.
            sampling, fixed = {}, sampling | {"num_inference_steps": len(config.sampler), "guidance_scale": 1.0}
        else:
            sampling["cache_threshold"] = 0.0
        if config.boundary_ratio is not None:
            sampling |= {"boundary_ratio": config.boundary_ratio, "guidance_scale_2": None}
        offer = VideoOffer(
            size=(832, 480),
            size_multiple=PATCH * config.vae.spatial_scale,
            frames=81,
            frame_step=FRAMES_PER_LATENT,
            image="required" if config.image == "channels" else "optional" if config.image else "unsupported",
            sampling=sampling | {"flow_shift": config.shift},
            fixed=fixed,
        )
        fps = 24 if config.vae.is_residual else 16
        return Description(
            name=self._repository.name, family="wan", modes={}, fps=fps, video=offer, lora_targets=tuple(config.experts)
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        with torch.device("meta"):
            networks = Networks(self._config)
        return MemoryPlan(weight_bytes(networks, dtype), items={}, session=0, on_request={}, workspace=0)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> WanModel:
        tokenizer = PromptTokenizer(self._repository.file("tokenizer/tokenizer.json"), TEXT_LENGTH)
        processor = None
        if self._config.clip is not None:
            from transformers import CLIPImageProcessorPil  # Slow to import, and only these models need it.

            processor = CLIPImageProcessorPil.from_dict(
                self._repository.document("image_processor/preprocessor_config.json")
            )
        networks = load_networks(self._repository, self._config, device, dtype, workspace)
        return WanModel(networks, self._config, tokenizer, processor)
