"""DreamZero's entry point."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from worldsvc.adapters.dreamzero import prompts
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.dreamzero.model import DreamZeroModel
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.adapters.dreamzero.planning import call_flops, plan_session
from worldsvc.adapters.dreamzero.sampler import GUIDANCE, SHIFT
from worldsvc.adapters.dreamzero.step_cache import STEPS, StepCache
from worldsvc.adapters.dreamzero.weights import list_weights, load_networks
from worldsvc.adapters.fields import PROMPT, RETURN_FRAMES
from worldsvc.sdk import (
    Adapter,
    Description,
    Field,
    MemoryPlan,
    Mode,
    Policy,
    Repository,
    VideoOffer,
    Workspace,
    weight_bytes,
)
from worldsvc.sdk.wan import PromptTokenizer

_TICKS_PER_FRAME = 3  # A call's 8 frames span 24 control steps.
_FRAME_AGES = (23, 16, 8, 0)  # As the authors' test client sends them.


class DreamZeroAdapter(Adapter):
    Options = Options

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._options = Options.model_validate(self._given_options)
        self._config = read_config(repository)
        self.prefers_fp8 = self._options.speed == "realtime"

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return "action_head_cfg" in repository.settings("config.json")

    def describe(self) -> Description:
        config = self._config
        camera = Field(kind="frames", shape=(*config.resolution, 3), any_size=config.shrunk_size is not None)
        action_size = sum(len(channel.low) for channel in config.actions)
        policy = Mode(
            inputs={
                **dict.fromkeys(config.cameras, camera),
                **{channel.key: Field(kind="array", shape=(len(channel.low),)) for channel in config.state},
                "prompt": PROMPT,
                "return_frames": RETURN_FRAMES,
                "seed": Field(kind="integer", about="the seed of this call's noise"),
            },
            outputs={
                "actions": Field(kind="array", shape=(config.head.action_horizon, action_size), required=True),
                "frames": Field(kind="frames", shape=(*config.video_size, 3)),
            },
            ignored=("observation/cartesian_position",),
            policy=self._policy(),
        )
        return Description(
            name=self._repository.name,
            family="dreamzero",
            modes={"policy": policy},
            fps=config.fps / _TICKS_PER_FRAME,
            video=VideoOffer(
                size=config.video_size[::-1],
                frames=config.head.num_frames,
                image="optional",
                prescale="lanczos" if config.video_size == config.canvas_size else None,
                fixed={"num_inference_steps": STEPS, "guidance_scale": GUIDANCE, "flow_shift": SHIFT},
            ),
            # RoboArena's conformance script refuses any further key.
            robot_metadata={
                "image_resolution": list(config.resolution),
                "needs_wrist_camera": True,
                "n_external_cameras": 2,
                "needs_stereo_camera": False,
                "needs_session_id": True,
                "action_space": "joint_position",
            },
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        tokens = self._config.text_length if prompt is None else len(self._tokenizer()(prompts.positive(prompt)))
        session = plan_session(self._config, self._options.history == "streaming", dtype, tokens)
        return replace(session, weights=weight_bytes(self.outline(), dtype))

    def outline(self) -> Networks:
        with torch.device("meta"):
            return Networks(self._config)

    def flops_per_second(self) -> float:
        config = self._config
        return call_flops(config, StepCache(self._options).most_passes) * config.fps / config.head.action_horizon

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> DreamZeroModel:
        weights = list_weights(self._repository, self._config, self._options.base_model)
        tokenizer = self._tokenizer()
        networks = load_networks(self._config, weights, device, dtype, workspace)
        return DreamZeroModel(networks, tokenizer, self._config, self._options)

    def _policy(self) -> Policy:
        if self._options.history == "streaming":
            return Policy(action_kind="position", frame_stride=_TICKS_PER_FRAME, promises="held")
        return Policy(action_kind="position", frame_ages=_FRAME_AGES, promises="held")

    def _tokenizer(self) -> PromptTokenizer:
        # The release has no tokenizer of its own.
        own = None if self._options.tokenizer else self._repository.find("tokenizer/tokenizer.json")
        file = own or Repository(self._options.tokenizer or "google/umt5-xxl").file("tokenizer.json")
        return PromptTokenizer(file, self._config.text_length)
