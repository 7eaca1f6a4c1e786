"""Refusing to start where the models do not fit, and saying what would help."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import psutil
import torch

from worldsvc.ipc.sharing import ALONE, Sharing
from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.sizes import format_bytes
from worldsvc.worker import devices
from worldsvc.worker.memory import limits
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.models.sizing import Sizing
from worldsvc.worker.parallel.splittable import fitting_degrees

log = logging.getLogger(__name__)

_MAX_SUGGESTED_DEGREE = 8  # The GPUs of one large machine.


def check_plans(sizing: Sizing, device: torch.device, needs_session: bool, sharing: Sharing = ALONE) -> None:
    """Refuse, before anything is loaded, models whose plans do not fit."""
    if not sizing.knows_device_weights:
        return
    try:
        _check_weights(sizing, device, sharing)
        if needs_session and sizing.is_gpu and sizing.is_complete and sizing.budget < sizing.session:
            raise refusal(f"no session fits on {device}", sizing)
    except StartupError as error:
        # `trusts_plan` may ask the hub, so it is only called when a refusal depends on it.
        if all(model.adapter.trusts_plan() for model in sizing.models):
            chosen = devices.explain(device, sizing.models[0].dtype, sizing.settings.device, sizing.settings.dtype)
            raise StartupError(f"{error}. It would be {chosen}") from error


def check_budget(
    models: list[LoadedModel], sizing: Sizing, device: torch.device, budget: int, needs_session: bool
) -> None:
    """A given budget that is too small only gets a warning: with 0, a server does one-shot jobs alone."""
    for loaded in models:
        needed = min((loaded.model.session_bytes(mode, {}) for mode in loaded.description.modes), default=0)
        if needed <= budget:
            continue
        problem = f"no session of {loaded.description.name} fits in the budget of {format_bytes(budget)} on {device}"
        if needs_session:
            raise refusal(problem, sizing)
        log.warning("%s; one needs %s", problem, format_bytes(needed))


def refusal(problem: str, sizing: Sizing) -> StartupError:
    needs = {"the weights take": sizing.weights_while_serving, "a step": sizing.working, "a session": sizing.session}
    account = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in needs.items() if nbytes)
    available = f"{format_bytes(sizing.memory)} can be used"
    return StartupError(f"{problem}: {available}, and {account}. What would help: {', or '.join(_remedies(sizing))}")


def _check_weights(sizing: Sizing, device: torch.device, sharing: Sharing) -> None:
    host_memory = limits.total_memory()
    if not sizing.is_gpu:  # Other programs may be swapped out or end, so only what can never fit is refused.
        memory_and_swap = host_memory + psutil.swap_memory().total
        sizing = replace(sizing, memory=memory_and_swap // sharing.host)
    if sizing.weights_while_loading > sizing.memory:
        raise refusal(f"the weights do not fit on {device}", sizing)
    pinned = sharing.host * sizing.offloaded_weights
    if sizing.is_gpu and sizing.settings.offload_to == "host" and pinned > host_memory:
        problem = f"the offloaded weights take {format_bytes(pinned)}, and the host has {format_bytes(host_memory)}"
        raise StartupError(f"{problem}; use --offload-to disk")


def _remedies(sizing: Sizing) -> Iterator[str]:
    if not sizing.is_gpu and sizing.session and sizing.spare >= sizing.session:
        yield f"--memory-budget cpu={sizing.spare >> 20}MiB, since by default sessions get half of what is free"
    if any(model.dtype == torch.float32 for model in sizing.models):
        yield "--dtype bfloat16"
    if _helps(sizing, fp8=True):
        yield "--fp8"
    if not sizing.settings.parallel:
        yield from _offload_remedy(sizing)
    if sizing.is_gpu:  # Ranks on a CPU share one machine's memory.
        yield from _parallel_remedy(sizing)
    if len(sizing.models) > 1:
        yield "fewer models"
    yield f"a {'card' if sizing.is_gpu else 'machine'} with more memory (see `worldsvc plan`)"


def _offload_remedy(sizing: Sizing) -> Iterator[str]:
    for mode in ("text-encoder", "components", "layers"):  # From the fastest to the smallest.
        if _helps(sizing, offload=mode, offload_to="host" if sizing.is_gpu else "disk"):
            yield f"--offload {mode}" if sizing.is_gpu else f"--offload {mode} --offload-to disk"
            return


def _parallel_remedy(sizing: Sizing) -> Iterator[str]:
    mode = "fsdp" if "fsdp" in sizing.settings.parallel or sizing.settings.cuda_graphs else "tensor"
    offload = "none" if sizing.settings.offload == "none" else "text-encoder"  # A group offloads nothing else.
    blocks = [block for model in sizing.models for block in model.blocks]
    for degree in range(2, _MAX_SUGGESTED_DEGREE + 1):
        divides_blocks = all(degree in fitting_degrees(block, mode) for block in blocks)
        if blocks and divides_blocks and _helps(sizing, parallel={mode: degree}, offload=offload):
            yield f"--parallel {mode}={degree}"
            return


def _helps(sizing: Sizing, **settings: object) -> bool:
    changed = sizing.with_settings(**settings)
    return changed.has_room_for(changed.session) and changed.weights_while_serving < sizing.weights_while_serving
