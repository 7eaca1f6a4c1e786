"""DreamZero's entry point."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from worldsvc.adapters.decoding.choice import DecoderChoice
from worldsvc.adapters.dreamzero import describing
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.dreamzero.model import DreamZeroModel
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.adapters.dreamzero.planning import call_flops, plan_session
from worldsvc.adapters.dreamzero.sampler import GUIDANCE, SHIFT
from worldsvc.adapters.dreamzero.step_cache import STEPS, StepCache
from worldsvc.adapters.dreamzero.weights import find_base, is_dreamzero, list_weights, load_networks
from worldsvc.sdk import Adapter, Description, MemoryPlan, Repository, VideoOffer, Workspace, weight_bytes
from worldsvc.sdk.wan import PromptTokenizer


class DreamZeroAdapter(Adapter):
    Options = Options

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._options = Options.model_validate(self._given_options)
        self._config = read_config(repository, self._options)
        self._decoders = DecoderChoice(self._options, self._config.vae.z_dim)
        self._base: Repository | None = None  # The DreamZero checkpoint under a LoRA, once it is loaded.
        self.prefers_fp8 = self._options.speed == "realtime"

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return is_dreamzero(repository)

    def describe(self) -> Description:
        config = self._config
        offer = VideoOffer(
            size=config.video_size[::-1],
            frames=config.head.num_frames,
            image="optional",
            prescale="lanczos" if config.video_size == config.canvas_size else None,
            fixed={"num_inference_steps": STEPS, "guidance_scale": GUIDANCE, "flow_shift": SHIFT},
        )
        return Description(
            name=self._repository.name,
            family="dreamzero",
            modes={"policy": describing.policy_mode(config, self._options, self._decoders.field())},
            fps=config.robot.fps / describing.TICKS_PER_FRAME,
            video=self._decoders.add_to(offer),
            robot_metadata=describing.robot_metadata(config),
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        robot = self._config.robot
        tokens = robot.text_length if prompt is None else len(self._tokenizer()(robot.wording.positive(prompt)))
        decoders = self._decoders.config(self._config.vae)
        session = plan_session(self._config, decoders, self._options.history == "streaming", dtype, tokens)
        return replace(session, weights=weight_bytes(self.outline(), dtype))

    def outline(self) -> Networks:
        with torch.device("meta"):
            networks = Networks(self._config)
        networks.taehv = self._decoders.config(self._config.vae).outline_taehv()
        return networks

    def flops_per_second(self) -> float:
        config = self._config
        return call_flops(config, StepCache(self._options).most_passes) * config.robot.fps / config.head.action_horizon

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> DreamZeroModel:
        self._decoders.fetch()
        self._base = find_base(self._repository, self._config, self._options.base_model)
        weights = list_weights(self._repository, self._config, self._base, self._options.base_model)
        tokenizer = self._tokenizer()
        networks = load_networks(self._config, weights, device, dtype, workspace)
        decoders = self._decoders.load_beside(networks, device, dtype)
        return DreamZeroModel(networks, decoders, tokenizer, self._config, self._options)

    def fingerprint(self) -> str:
        base = "" if self._base is None else f"/{self._base.fingerprint()}"
        return super().fingerprint() + base + self._decoders.fingerprint()

    def _tokenizer(self) -> PromptTokenizer:
        # The release has no tokenizer of its own.
        own = None if self._options.tokenizer else self._repository.find("tokenizer/tokenizer.json")
        file = own or Repository(self._options.tokenizer or "google/umt5-xxl").file("tokenizer.json")
        return PromptTokenizer(file, self._config.text_length)
