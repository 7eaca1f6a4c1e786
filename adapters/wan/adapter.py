"""Wan's entry point."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.wan.checkpoint import WanCheckpoint
from worldsvc.adapters.wan.config import Options
from worldsvc.adapters.wan.model import TEXT_LENGTH, WanModel, working_bytes
from worldsvc.adapters.wan.networks import Networks
from worldsvc.adapters.wan.schedules import StockScheduler
from worldsvc.sdk import (
    Adapter,
    Description,
    MemoryPlan,
    Repository,
    ServiceError,
    StartupError,
    VideoOffer,
    VideoRequest,
    Workspace,
    video_request,
    weight_bytes,
)
from worldsvc.sdk.wan import FRAMES_PER_LATENT, PATCH, WAN_1_3B, PromptTokenizer

_IMAGE_OFFERS: dict[str | None, Literal["required", "optional", "unsupported"]] = {
    "channels": "required",
    "first_frame": "optional",
    None: "unsupported",
}


class WanAdapter(Adapter):
    Options = Options

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._options = Options.model_validate(self._given_options)
        self._checkpoint = WanCheckpoint(repository, self._options)
        self._config = self._checkpoint.config()
        self._decoders = DecoderChoice(self._options, self._config.vae.z_dim)

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return WanCheckpoint.recognises(repository)

    def describe(self) -> Description:
        config = self._config
        release = config.release
        sampling: dict[str, Any] = {
            "num_inference_steps": release.steps,
            "guidance_scale": release.guidance,
            "negative_prompt": release.negative_prompt,
            "cache_threshold": 0.0,
        }
        fixed = {}
        if isinstance(config.sampler, tuple):  # Distilled for these steps, and to need no guidance.
            fixed = {"num_inference_steps": len(config.sampler), "guidance_scale": 1.0, "negative_prompt": ""}
            sampling = {}
        if config.boundary_ratio is not None:
            second_guidance = None if fixed else release.guidance_2
            sampling |= {"boundary_ratio": config.boundary_ratio, "guidance_scale_2": second_guidance}
        if config.shift is not None:
            sampling["flow_shift"] = config.shift
        offer = VideoOffer(
            size=release.size,
            size_multiple=PATCH * config.vae.spatial_scale,
            frames=release.frames,
            frame_step=FRAMES_PER_LATENT,
            image=_IMAGE_OFFERS[config.image],
            prescale="stretch" if config.clip is None else None,  # CLIP scales the original in a way of its own.
            sampling=sampling,
            follows_image=True,
            fixed=fixed,
        )
        fps = 24 if config.vae.is_residual else 16
        return Description(
            name=self._repository.name,
            family="wan",
            modes={},
            fps=fps,
            video=self._decoders.add_to(offer),
            lora_targets=tuple(config.experts),
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        """The working memory is that of a request of the default size."""
        config = self._config
        working = working_bytes(
            config, self._decoders.config(config.vae), dtype, *config.release.size, config.release.frames
        )
        weights = weight_bytes(self.outline(), dtype)
        return MemoryPlan(weights, items={}, session=0, on_request={}, workspace=0, working=working)

    def outline(self) -> Networks:
        with torch.device("meta"):
            networks = Networks(self._config)
        networks.taehv = self._decoders.config(self._config.vae).outline_taehv()
        return networks

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> WanModel:
        self._decoders.fetch()
        if isinstance(self._config.sampler, StockScheduler):
            self._config.sampler.check()
        tokenizer = PromptTokenizer(self._checkpoint.fetch(), TEXT_LENGTH)
        self._config = self._checkpoint.config()
        processor = None
        if self._config.clip is not None:
            from transformers import CLIPImageProcessorPil  # Slow to import, and only these models need it.

            processor = CLIPImageProcessorPil.from_dict(self._checkpoint.folder.image_processor())
        warm_up = self._warm_up_request(device)
        with torch.device("meta"):
            networks = Networks(self._config, workspace)
        self._checkpoint.load_into(networks, device, dtype)
        decoders = self._decoders.load_beside(networks, device, dtype)
        return WanModel(networks, decoders, self._config, tokenizer, processor, warm_up)

    def _warm_up_request(self, device: torch.device) -> VideoRequest:
        """On a GPU, cuDNN's plans and compiled code depend on the size, so the clip has the default size.

        On a CPU, and for a tiny model, a small clip is enough.
        """
        description = self.describe()
        offer = description.video
        assert offer is not None and offer.size_multiple is not None
        is_full_size = device.type == "cuda" and self._config.experts["transformer"].dim >= WAN_1_3B.dim
        side = 4 * offer.size_multiple  # Enough tokens for every rank of a group to get some.
        small = side, side, 1 + FRAMES_PER_LATENT
        default = (*offer.size, offer.frames) if is_full_size else small
        width, height, frames = self._options.warm_up or default
        fewest_steps = 2 if isinstance(self._config.sampler, StockScheduler) else 1  # Some divide by zero at one.
        steps = fewest_steps if "num_inference_steps" in offer.sampling else None
        try:
            return video_request(
                description, prompt="warm-up", width=width, height=height, num_frames=frames, num_inference_steps=steps
            )
        except ServiceError as error:
            raise StartupError(f"--option warm_up: {error.message}") from error
