"""The part of `worldsvc plan` that is about time: how many streams a device can play at their rate."""

import math
from dataclasses import dataclass

import torch

from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.engine.time_budget import MOST_PROMISED
from worldsvc.sdk.adapter import Adapter
from worldsvc.settings import Settings
from worldsvc.worker import devices
from worldsvc.worker.models.loading import load_models
from worldsvc.worker.models.warm_up import warm_up

# Estimates of what whole steps sustain. The GPU is an H100.
_GPU_TFLOPS = 400
_GPU_FLOAT32_TFLOPS = 40
_CORE_TFLOPS = 0.05


@dataclass(frozen=True)
class TimePlan:
    stream_time: float | None = None  # The share of the device's time that one stream takes. None: not known.
    tflops: float | None = None  # The rate that this assumes, unless it was measured.

    def streams(self, sessions: int) -> int | None:
        """No more than the sessions that fit in memory, because a stream cannot wait for its state."""
        return None if self.stream_time is None else min(math.floor(MOST_PROMISED / self.stream_time), sessions)


def estimate(adapter: Adapter, dtype: torch.dtype, is_gpu: bool, tflops: float | None) -> TimePlan:
    flops = adapter.flops_per_second()
    if not flops:
        return TimePlan()
    if tflops is None and is_gpu:
        tflops = _GPU_FLOAT32_TFLOPS if dtype == torch.float32 else _GPU_TFLOPS
    tflops = tflops or _CORE_TFLOPS * torch.get_num_threads()
    return TimePlan(flops / (tflops * 1e12), tflops)


def measure(adapter: Adapter, dtype: torch.dtype, device: torch.device) -> TimePlan:
    """For a model so small that its time is all overhead. It is timed in its first mode, as the server would."""
    devices.prepare(device, dtype)
    (loaded,) = load_models([adapter], device, dtype, Workspace(), Settings(compile=False))
    cost, *_ = warm_up(loaded, device, every_shape=False).costs.values()
    return TimePlan(cost.seconds * loaded.description.fps / max(cost.frames, 1))
