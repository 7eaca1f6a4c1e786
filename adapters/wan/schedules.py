"""The noise levels of a run, and the solver that goes with them. They equal those of diffusers' schedulers."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from worldsvc.sdk import StartupError, bad_input
from worldsvc.sdk.wan import TRAINING_STEPS, Renoising, UniPC, shift_sigma

FASTWAN_SHIFT = 8.0
FASTWAN_TIMESTEPS = (1000.0, 757.0, 522.0)
TURBOWAN_TIMESTEPS = (988.0, 932.0, 852.0, 608.0)
TURBOWAN_I2V_TIMESTEPS = (996.0, 932.0, 852.0, 608.0)
SPARSE_SHARE = 0.1  # TurboWan's.

# Our solvers equal diffusers' schedulers with these settings, which are also the classes' defaults.
_PLAIN = {"num_train_timesteps": TRAINING_STEPS, "shift_terminal": None, "use_dynamic_shifting": False}
_PLAIN |= dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False)
_EULER = _PLAIN | {"invert_sigmas": False, "stochastic_sampling": False}
_UNIPC = _PLAIN | {
    "solver_order": 2,
    "solver_type": "bh2",
    "predict_x0": True,
    "thresholding": False,
    "lower_order_final": True,
    "disable_corrector": [],
    "final_sigmas_type": "zero",
}


@dataclass(frozen=True)
class StockScheduler:
    """Any other of diffusers' schedulers. Each run gets an instance of its own."""

    class_name: str
    settings: dict[str, Any]
    shift_key: str

    def start(self, steps: int, shift: float | None) -> Any:
        import diffusers  # Slow to import.

        kind = getattr(diffusers, self.class_name, None)
        if not isinstance(kind, type) or not issubclass(kind, diffusers.SchedulerMixin):
            raise ValueError("diffusers has no such scheduler")
        scheduler = kind.from_config(self.settings | ({} if shift is None else {self.shift_key: shift}))
        scheduler.set_timesteps(steps)
        return scheduler

    def check(self) -> None:
        try:
            self.start(4, None)
        except Exception as error:  # Each scheduler raises its own errors.
            raise StartupError(f"the scheduler {self.class_name} cannot run: {error}") from error


# A tuple has a distilled model's timesteps.
Sampler: TypeAlias = Literal["unipc", "euler"] | tuple[float, ...] | StockScheduler


def read_scheduler(class_name: str | None, settings: Any) -> tuple[Sampler, float | None]:
    """The sampler for a `scheduler_config.json`, and its shift if it has one."""
    if not isinstance(settings, dict):
        raise StartupError("scheduler/scheduler_config.json is not a JSON object")
    class_name = class_name or str(settings.get("_class_name"))
    # A scheduler that was made from another's configuration keeps that one's keys too, and does not read them.
    shift_key = "shift" if class_name.startswith("FlowMatch") else "flow_shift"
    has_shift = shift_key == "shift" or settings.get("use_flow_sigmas")
    shift = settings.get(shift_key, 1.0) if has_shift else None

    def has(plain: dict[str, Any]) -> bool:
        return all(settings.get(key, value) == value for key, value in plain.items())

    if class_name == "FlowMatchEulerDiscreteScheduler" and has(_EULER):
        return "euler", shift
    predicts_flow = has_shift and settings.get("prediction_type") == "flow_prediction"
    if class_name == "UniPCMultistepScheduler" and predicts_flow and has(_UNIPC):
        return "unipc", shift
    return StockScheduler(class_name, settings, shift_key), shift


class StockSolver:
    def __init__(self, scheduler: Any, sample: Tensor, generator: torch.Generator) -> None:
        self.sample = sample
        self._scheduler = scheduler
        self._timesteps = iter(scheduler.timesteps)
        draws_noise = "generator" in inspect.signature(scheduler.step).parameters
        self._noise = {"generator": generator} if draws_noise else {}

    def step(self, velocity: Tensor) -> None:
        self.sample = self._scheduler.step(velocity, next(self._timesteps), self.sample, **self._noise)[0]


class Euler:
    def __init__(self, sigmas: Sequence[float], sample: Tensor) -> None:
        self.sample = sample
        self._intervals = pairwise(sigmas)

    def step(self, velocity: Tensor) -> None:
        start, end = next(self._intervals)
        self.sample = self.sample.add(velocity, alpha=end - start)


def start_run(
    sampler: Sampler,
    steps: int,
    shift: float | None,
    noise: Tensor,
    draw_noise: Callable[[], Tensor],
    generator: torch.Generator,
) -> tuple[list[float], Euler | Renoising | UniPC | StockSolver]:
    """The timesteps that the transformer sees, and a solver that starts from `noise`."""
    if isinstance(sampler, StockScheduler):
        scheduler = sampler.start(steps, shift)
        if not scheduler.timesteps.isfinite().all():
            raise bad_input("num_inference_steps", f"{sampler.class_name} has no schedule of {steps} with its settings")
        return scheduler.timesteps.tolist(), StockSolver(scheduler, noise, generator)
    assert shift is not None
    if isinstance(sampler, tuple):
        return list(sampler), Renoising(Renoising.sigmas_for(sampler, shift), noise, draw_noise)
    if sampler == "euler":  # diffusers shifts the lowest level twice.
        levels = np.linspace(1, shift_sigma(1 / TRAINING_STEPS, shift), steps)
        sigmas = np.array([shift_sigma(level, shift) for level in levels], np.float32)
        return (sigmas * TRAINING_STEPS).tolist(), Euler([*sigmas.tolist(), 0], noise)
    levels = np.linspace(1, 1 / TRAINING_STEPS, steps + 1)[:-1]
    sigmas = np.array([shift_sigma(level, shift) for level in levels])
    sigmas[0] -= 1e-6  # At 1 there would be no signal, and UniPC takes the signal's logarithm.
    return np.floor(sigmas * TRAINING_STEPS).tolist(), UniPC([*sigmas.astype(np.float32).tolist(), 0], noise)
