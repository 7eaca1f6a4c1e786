"""The built-in model's entry point."""

from collections.abc import Mapping
from pathlib import Path

import torch

from worldsvc.adapters.fields import PROMPT, RETURN_FRAMES
from worldsvc.adapters.tabletop import world
from worldsvc.adapters.tabletop.config import TabletopConfig
from worldsvc.adapters.tabletop.model import Networks, TabletopModel, session_items, workspace_elements
from worldsvc.adapters.tabletop.network import GRID, LATENT_CHANNELS
from worldsvc.sdk import (
    Adapter,
    Control,
    Description,
    Field,
    MemoryPlan,
    Mode,
    Policy,
    Repository,
    VideoOffer,
    Weights,
    Workspace,
    parse_config,
    weight_bytes,
)
from worldsvc.sdk.wan import FRAMES_PER_LATENT, PromptTokenizer

_PICTURE = (world.SIZE, world.SIZE, 3)
_ACTIONS = Field(
    kind="array", shape=(FRAMES_PER_LATENT, 2), required=True, bounds=(-1, 1), about="an (x, y) velocity a frame"
)
_LATENTS = Field(kind="array", shape=(LATENT_CHANNELS, 1, GRID, GRID), about="only when `outputs` names them")
_PACE = 0.6  # Full speed crosses the table in a second, which is too fast to aim.
_CONTROLS = (
    Control(name="x", keys=("KeyD", "ArrowRight"), opposite_keys=("KeyA", "ArrowLeft"), scale=_PACE),
    Control(name="y", keys=("KeyS", "ArrowDown"), opposite_keys=("KeyW", "ArrowUp"), scale=_PACE),
)
_PLAY = Mode(
    start={"image": Field(kind="image", shape=_PICTURE, required=True, any_size=True, about="the first frame")},
    inputs={"actions": _ACTIONS.model_copy(update={"controls": _CONTROLS})},
    outputs={"frames": Field(kind="frames", shape=_PICTURE, required=True), "latents": _LATENTS},
)
_VIDEO = VideoOffer(
    size=(world.SIZE, world.SIZE), frames=61, image="optional", prescale="lanczos", fixed={"num_inference_steps": 1}
)


def _policy_mode(text_length: int) -> Mode:
    return Mode(
        start={"image": Field(kind="image", shape=_PICTURE, about="the first frame")},
        inputs={
            "image": Field(kind="frames", shape=_PICTURE, required=True, about="the frames since the last step"),
            "state": Field(kind="array", shape=(2,), required=True, bounds=(0, 1), about="the pusher's position"),
            "prompt": PROMPT.model_copy(update={"max_tokens": text_length - 1}),  # One is the end token.
            "return_frames": RETURN_FRAMES,
        },
        outputs={"actions": _ACTIONS, "frames": Field(kind="frames", shape=_PICTURE), "latents": _LATENTS},
        policy=Policy(action_kind="velocity", promises="imagined"),
    )


class TabletopAdapter(Adapter):
    built_in = Path(__file__).with_name("weights")

    def __init__(self, repository: Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._config = parse_config(TabletopConfig, repository.document("config.json"), "config.json")

    @staticmethod
    def recognises(repository: Repository) -> bool:
        return repository.settings("config.json").get("model_type") == "tabletop"

    def describe(self) -> Description:
        metadata = {"image_resolution": [world.SIZE, world.SIZE], "action_space": "cartesian_velocity"}
        modes = {"play": _PLAY, "policy": _policy_mode(self._config.text_length)}
        return Description(
            name=self._repository.name, family="tabletop", modes=modes, fps=30, video=_VIDEO, robot_metadata=metadata
        )

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> MemoryPlan:
        config = self._config
        itemsize = dtype.itemsize
        prompt_tokens = config.text_length if prompt is None else len(self._tokenizer()(prompt))
        play = session_items(config, "play", itemsize, prompt_tokens)
        policy = session_items(config, "policy", itemsize, prompt_tokens)
        return MemoryPlan(
            weights=weight_bytes(self.outline(), dtype),
            items=play | policy,
            session=max(sum(play.values()), sum(policy.values())),
            on_request={},
            workspace=itemsize * workspace_elements(config),
        )

    def outline(self) -> Networks:
        with torch.device("meta"):
            return Networks(self._config)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: Workspace) -> TabletopModel:
        weights = Weights.open(self._repository, "model.safetensors")
        with torch.device("meta"):
            networks = Networks(self._config, workspace)
        weights.load_strictly(networks, device, dtype)
        return TabletopModel(networks, self._tokenizer(), self._config)

    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._repository.file("tokenizer.json"), self._config.text_length)
