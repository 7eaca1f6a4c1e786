"""DreamZero's calls. On a CPU, against the plain algorithm from stock modules; on a GPU, the whole 14B model alone."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.comparing import Machine, agree, counted, report
from benchmarks.stock_dreamzero import StockDreamZero
from benchmarks.weights import randomised
from tests.dreamzero import configure, random_observation, write_random_weights
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.dreamzero.model import DreamZeroModel
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.options import Options
from worldsvc.diffusion.repository import Repository
from worldsvc.diffusion.text import PromptTokenizer
from worldsvc.diffusion.workspace import Workspace
from worldsvc.engine.adapter import Step
from worldsvc.engine.discovery import find_adapters
from worldsvc.engine.loaded import accelerate
from worldsvc.settings import Settings
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager

WIDTHS = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "freq_dim": 256, "hidden_size": 1024}
SMALL_VIEW = 48, 80


class Ours:
    """A session that can go back to before its last call."""

    def __init__(self, model: Any) -> None:
        self._model, self._step = model, Step("benchmark", SessionStateManager(), "policy")
        finish(model.open(self._step, {}, None))
        self._session = self._step.manager.get_or_create_session("benchmark")

    def call(self, observation: dict[str, Any], settle: bool = True, undo: bool = False) -> np.ndarray:
        before = self._session.copy_items()
        actions = finish(self._model.step(self._step, observation))["actions"]
        if settle:
            finish(self._model.settle(self._step))
        if undo:
            self._session.replace(before)
        return actions


def undone(stock: StockDreamZero, observation: dict[str, Any]) -> np.ndarray:
    twin = copy.copy(stock)
    twin.frames, twin.window = {name: list(each) for name, each in stock.frames.items()}, list(stock.window)
    twin.caches = list(getattr(stock, "caches", ()))
    return twin.infer(observation)


def _both_sides(folder: Path, transformer: dict[str, int], machine: Machine) -> tuple[Ours, StockDreamZero]:
    tokens = SMALL_VIEW[0] * SMALL_VIEW[1] // 64
    head = {"diffusion_model_cfg": transformer | {"frame_seqlen": tokens}, "vae_cfg": {"dim": 96}}
    write_random_weights(configure(folder, head, resolution=SMALL_VIEW, view=SMALL_VIEW))
    (adapter,) = find_adapters([str(folder)], {})
    return Ours(adapter.load(machine.device, machine.dtype, Workspace())), StockDreamZero(folder)


def call(machine: Machine) -> None:
    if machine.is_gpu:
        return full_size(machine)
    first, second = (random_observation(np.random.default_rng(seed), SMALL_VIEW) for seed in range(2))
    with tempfile.TemporaryDirectory() as folder:
        ours, stock = _both_sides(Path(folder, "model"), WIDTHS | {"num_layers": 2}, machine)
        agree(ours.call(first), stock.infer(first), machine)
        _, operations = counted(lambda: ours.call(second, undo=True))
        seconds = machine.alternate(
            {"ours": lambda: ours.call(second, undo=True), "plain": lambda: undone(stock, second)}
        )
    return report(
        "DreamZero, a window's second call: released widths, 2 layers, 60 tokens a frame", seconds, operations, machine
    )


def first_actions(machine: Machine) -> None:
    observation = random_observation(np.random.default_rng(0), SMALL_VIEW)
    with tempfile.TemporaryDirectory() as folder:
        ours, stock = _both_sides(Path(folder, "model"), {}, machine)
        sides = {
            "ours": lambda: ours.call(observation, settle=False, undo=True),
            "plain": lambda: undone(stock, observation),
        }
        actions, operations = counted(sides["ours"])
        agree(actions, sides["plain"](), machine)
        seconds = machine.alternate(sides)
    report(
        "DreamZero, a window's first actions: released VAE at 160x96, thin transformer", seconds, operations, machine
    )


def full_size(machine: Machine, layers: int = 40, view: tuple[int, int] = (176, 320)) -> None:
    """The text encoder stays thin, as only a new prompt runs it."""
    sizes = WIDTHS | {"num_layers": layers, "frame_seqlen": view[0] * view[1] // 64, "clip_dim": 1280}
    tower = {"vision_dim": 1280, "vision_heads": 16, "vision_layers": min(layers + 1, 32)}
    head = {"diffusion_model_cfg": sizes, "vae_cfg": {"dim": 96}, "image_encoder_cfg": tower}
    with tempfile.TemporaryDirectory() as temporary:
        folder = configure(Path(temporary, "model"), head, resolution=view, view=view)
        config, workspace = read_config(Repository(folder)), Workspace()
        tokenize = PromptTokenizer(folder / "tokenizer/tokenizer.json", config.text_length)
    with torch.device("meta"):
        networks = Networks(config, workspace)
    randomised(networks, machine)
    if machine.is_gpu:
        networks.vae.use_channels_last()
    accelerate(networks, machine.device, workspace, Settings())
    session, observation = (
        Ours(DreamZeroModel(networks, tokenize, config, Options())),
        random_observation(np.random.default_rng(0), view),
    )
    windows = [
        [machine.seconds(lambda: session.call(observation)) for _ in range(4)] for _ in range(1 + machine.rounds)
    ]
    for index, seconds in enumerate(np.array(windows[1:]).T):
        report(f"DreamZero, {layers} layers of released widths, call {index + 1} of a window", {"ours": seconds})
