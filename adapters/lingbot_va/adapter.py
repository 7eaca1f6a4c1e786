"""LingBot-VA's entry point."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from worldsvc.adapters.fields import PROMPT
from worldsvc.adapters.lingbot_va.config import TEXT_LENGTH, TRANSFORMER_CONFIG, Options, read_config
from worldsvc.adapters.lingbot_va.model import HALF_ROUNDS, POLICY, LingBotModel
from worldsvc.adapters.lingbot_va.networks import Networks, load_networks
from worldsvc.adapters.lingbot_va.planning import plan_session
from worldsvc.adapters.lingbot_va.robot import read_robot
from worldsvc.sdk import Adapter, Description, Field, MemoryPlan, Mode, Policy, Repository, Workspace, weight_bytes
from worldsvc.sdk.wan import FRAMES_PER_LATENT, PromptTokenizer

_BASE = "robbyant/lingbot-va-base"
_FPS = 16  # Wan's. The robot's own rate is not among its settings, and nothing here reads it.


class LingBotAdapter(Adapter):
    Options = Options
    hub_ids = (_BASE, "robbyant/lingbot-va-posttrain-robotwin", "robbyant/lingbot-va-posttrain-libero-long")

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        chosen = Options.model_validate(self._given_options)
        robot = read_robot(chosen.robot, repository.name)
        self._base = repository  # Where the VAE, the text encoder and the tokenizer are.
        if chosen.base_model or not repository.has("vae/config.json"):  # Post-training saves only the transformer.
            self._base = Repository(chosen.base_model or _BASE)
        self._config = read_config(repository, self._base, robot)

    @staticmethod
    def recognises(repository: Repository) -> bool:
        """Its class has the name of diffusers' own, but that has neither of these settings."""
        settings = repository.settings(TRANSFORMER_CONFIG)
        is_wan = settings.get("_class_name") == "WanTransformer3DModel"
        return is_wan and ("action_dim" in settings or "attn_mode" in settings)

    def describe(self) -> Description:
        modes = {POLICY: self._policy_mode(), HALF_ROUNDS: self._half_rounds_mode()}
        return Description(name=self._repository.name, family="lingbot_va", modes=modes, fps=_FPS, robot_metadata={})

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        tokens = TEXT_LENGTH if prompt is None else len(self._tokenizer()(prompt))
        return replace(plan_session(self._config, dtype, tokens), weights=weight_bytes(self.outline(), dtype))

    def outline(self, workspace: Workspace | None = None) -> Networks:
        with torch.device("meta"):
            return Networks(self._config, workspace)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> LingBotModel:
        tokenizer = self._tokenizer()
        networks = self.outline(workspace)
        load_networks(networks, self._repository, self._base, device, dtype)
        return LingBotModel(networks, tokenizer, self._config)

    def fingerprint(self) -> str:
        """The options only say where files are. They are left out, so that sessions survive a move."""
        robot = self._config.robot.model_dump_json(exclude={"action_kind"})
        return f"{self._repository.fingerprint()}/{self._base.fingerprint()}/{robot}"

    def _policy_mode(self) -> Mode:
        robot = self._config.robot
        actions = Field(kind="array", shape=(self._config.action_tokens, self._channels), required=True)
        policy = Policy(
            action_kind=robot.action_kind,
            frame_stride=robot.action_per_frame // FRAMES_PER_LATENT,
            step_multiple=robot.action_per_frame,
            reads_executed=True,
        )
        return Mode(inputs=self._inputs(needs_frames=True), outputs={"actions": actions}, policy=policy)

    def _half_rounds_mode(self) -> Mode:
        robot = self._config.robot
        commit = Field(kind="flag", about="commit the frames and the executed actions, in place of predicting")
        action = Field(kind="array", shape=(self._channels, robot.frame_chunk_size, robot.action_per_frame))
        return Mode(inputs=self._inputs(needs_frames=False) | {"commit": commit}, outputs={"action": action})

    def _inputs(self, needs_frames: bool) -> dict[str, Field]:
        cameras = {
            camera: Field(kind="frames", shape=(*size, 3), any_size=True, required=needs_frames)
            for camera, size in self._config.robot.camera_sizes.items()
        }
        about = "the actions that the robot has carried out, with a row for each control step"
        executed = Field(kind="array", shape=(self._channels,), per_frame=True, about=about)
        return cameras | {"executed": executed, "prompt": PROMPT}

    @property
    def _channels(self) -> int:
        return len(self._config.robot.used_action_channel_ids)

    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._base.file("tokenizer/tokenizer.json"), TEXT_LENGTH)
