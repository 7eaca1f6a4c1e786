"""All that a worker does before it is ready: loading its models, warming them up, and setting its budgets."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from worldsvc import progress
from worldsvc.diffusion import acceleration
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.diffusion.weights.offload import Offload
from worldsvc.ipc.sharing import Sharing
from worldsvc.protocol.errors import StartupError
from worldsvc.sdk.adapter import Adapter
from worldsvc.settings import Settings
from worldsvc.state import device_bytes
from worldsvc.worker import devices
from worldsvc.worker.models import fitting, flags
from worldsvc.worker.models.budgets import default_budgets, given_budgets
from worldsvc.worker.models.loading import LoadedModel, load_models
from worldsvc.worker.models.second_device import SecondDevice
from worldsvc.worker.models.sizing import PlannedModel, Sizing
from worldsvc.worker.models.warm_up import Needs, warm_up_all

log = logging.getLogger(__name__)


@dataclass
class ReadyModels:
    models: dict[str, LoadedModel]
    workspace: Workspace
    offload: Offload | None
    budgets: dict[str, int]  # For session state: by device, and for the disk.
    lendable_bytes: int  # How much of the device's budget the workspace may borrow, while no session needs it.
    weight_bytes: int  # Of the weights that stay on the device.
    constant_bytes: int
    planned_working: dict[str, int]  # By model.
    needs: dict[str, Needs]  # By model, from the warm-up.
    unbudgeted_bytes: int  # By how much a given budget for the device is below the default.
    second_device: SecondDevice | None  # For `--decode-on`.
    is_budget_given: bool

    @property
    def resident_bytes(self) -> int:
        """What the models and their steps take of the device."""
        steps = sum(each.working_bytes for each in self.needs.values())
        working = max(steps, sum(self.planned_working.values()), self.offload.peak_bytes if self.offload else 0)
        return self.weight_bytes + self.constant_bytes + working

    def remove(self, name: str) -> None:
        networks = self.models.pop(name).model.networks
        del self.planned_working[name], self.needs[name]
        if self.offload is not None:
            self.offload.forget(networks)
        if self.second_device is not None:
            self.second_device.remove(name)
        self.weight_bytes = _weight_bytes(self.models)
        self.constant_bytes = _constant_bytes(self.models)


def start_models(
    adapters: list[Adapter],
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
    folder: Path,
    sharing: Sharing,
    split: Callable[[nn.Module], None] | None,
    serves: bool = True,
    assigned: dict[str, int] | None = None,
) -> ReadyModels:
    """`serves` is False for `worldsvc generate`, which runs one job and needs no warm-up or room for a session.

    `assigned` has the budgets, if the server has divided the device among several workers.
    """
    names = [adapter.describe().name for adapter in adapters]
    if len(set(names)) < len(names):
        raise StartupError(f"two models have the same name: {', '.join(names)}")
    given = assigned or given_budgets(settings, device, sharing)
    is_strict = assigned is None
    progress.set_preface(devices.explain(device, dtype, settings.device, settings.dtype))
    sizing = _plan(adapters, device, dtype, settings, sharing).resolve_offload(given.get(str(device)))
    needs_session = serves and str(device) not in given
    flags.check_device(settings, names, device, sizing.has_fp8)
    second_device = _find_second_device(settings, device)
    if is_strict:
        flags.check_outlines(settings, names, sizing.models)
    fitting.check_plans(sizing, device, needs_session, sharing)

    workspace = Workspace()
    offload = _make_offload(sizing.settings.offload, settings, device, folder)
    with flags.forbid_fallbacks(settings, ", ".join(names)):  # Another rank may lack FP8.
        loaded = list(load_models(adapters, device, dtype, workspace, sizing.settings, offload, split))
    models = dict(zip(names, loaded, strict=True))
    flags.check_loaded(settings, {name: each.model.networks for name, each in models.items()}, device, is_strict)
    deferring = flags.check_deferring(settings, models, is_strict)
    progress.say_preface()
    if second_device is not None:
        for each in deferring:
            second_device.add(each)
    if sizing.is_gpu:  # A plan can be more exact now that the files are downloaded.
        sizing = replace(sizing, models=[PlannedModel.from_adapter(each.adapter, dtype) for each in sizing.models])
    needs = warm_up_all(loaded, sizing, offload, device) if serves else {}
    working = sum(each.working_bytes for each in needs.values())
    if serves and offload is not None:
        working = max(working, offload.peak_bytes)

    defaults = default_budgets(sizing, working, device, folder, sharing)
    budgets = defaults | given
    if serves:
        fitting.check_budget(loaded, sizing, device, budgets[str(device)], needs_session)
    return ReadyModels(
        models=models,
        workspace=workspace,
        offload=offload,
        budgets=budgets,
        lendable_bytes=min(budgets[str(device)], defaults[str(device)]) if sizing.is_gpu else 0,
        weight_bytes=_weight_bytes(models),
        constant_bytes=_constant_bytes(models),
        planned_working={name: each.plan.working for name, each in zip(names, sizing.models, strict=True)},
        needs=needs,
        unbudgeted_bytes=0 if assigned else max(defaults[str(device)] - budgets[str(device)], 0),
        second_device=second_device,
        is_budget_given=str(device) in given,
    )


def _weight_bytes(models: dict[str, LoadedModel]) -> int:
    return sum(device_bytes([list(tensors_of(each.model.networks)) for each in models.values()]).values())


def _constant_bytes(models: dict[str, LoadedModel]) -> int:
    return sum(device_bytes([each.model.constants for each in models.values()]).values())


def _find_second_device(settings: Settings, device: torch.device) -> SecondDevice | None:
    if settings.decode_on in (None, "stream"):
        return None
    second = devices.choose_device(str(settings.decode_on), "--decode-on")
    return None if second == device else SecondDevice(second, settings.compiles_on(second.type))


def _plan(
    adapters: list[Adapter], device: torch.device, dtype: torch.dtype, settings: Settings, sharing: Sharing
) -> Sizing:
    return Sizing(
        models=[PlannedModel.from_adapter(adapter, dtype) for adapter in adapters],
        memory=devices.room(device, sharing.device),
        is_gpu=device.type == "cuda",
        has_fp8=acceleration.can_use_fp8(device, dtype),
        settings=settings,
    )


def _make_offload(mode: str, settings: Settings, device: torch.device, folder: Path) -> Offload | None:
    """`mode` is the setting with `auto` resolved."""
    if mode == "none":
        return None
    if settings.offload == "auto":
        progress.say_preface()
        log.info("memory is short, so the text encoder waits on the %s; a new prompt takes longer", settings.offload_to)
    return Offload(mode, settings.prefetch, device, folder if settings.offload_to == "disk" else None)
