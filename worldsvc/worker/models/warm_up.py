"""Warming models up before the first client comes, and measuring the memory and the time that a step needs."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from worldsvc.diffusion import acceleration
from worldsvc.diffusion.transformer.contexts import rehearsing_every_length
from worldsvc.diffusion.weights.offload import Offload
from worldsvc.ipc.messages import StepCost
from worldsvc.media.out_of_memory import is_out_of_memory
from worldsvc.media.reduction import prepare_for_transport
from worldsvc.progress import Meter
from worldsvc.protocol.errors import ServiceError
from worldsvc.sdk.adapter import Step, Values
from worldsvc.slices import Slices, finish
from worldsvc.state import SessionStateManager
from worldsvc.worker import devices
from worldsvc.worker.models import fitting, flags
from worldsvc.worker.models.dummy_inputs import dummy_inputs
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.models.sizing import Sizing

log = logging.getLogger(__name__)


@dataclass
class Needs:
    """Of one model's steps."""

    working_bytes: int = 0  # The most that an operation holds besides its session.
    costs: dict[str, StepCost] = field(default_factory=dict)  # By mode.


def warm_up_all(
    models: list[LoadedModel], sizing: Sizing, offload: Offload | None, device: torch.device
) -> dict[str, Needs]:
    """Returns, by model, what to set aside for its steps."""
    every_shape = sizing.is_gpu or sizing.settings.compiles_on(device.type)
    needs = {}
    for loaded, planned in zip(models, sizing.models, strict=True):
        if offload is not None:  # Weights still on the device would be left out of the step's measured peak.
            offload.release()
        try:
            with flags.forbid_fallbacks(sizing.settings, loaded.description.name):
                measured = warm_up(loaded, device, every_shape)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise fitting.refusal(f"{device} ran out of memory while warming up", sizing) from error
        if planned.plan.working:
            working = max(measured.working_bytes, planned.plan.working + loaded.model.scratch_bytes)
        else:  # With no plan, allow for later steps that attend to fuller caches than the warm-up did.
            working = 2 * measured.working_bytes + loaded.model.scratch_bytes
        needs[loaded.description.name] = replace(measured, working_bytes=working)
    # Compiling later would stall live sessions. On a server without sessions, a job can wait for it.
    if any(loaded.description.modes for loaded in models):
        with flags.forbid_fallbacks(sizing.settings, ", ".join(loaded.description.name for loaded in models)):
            acceleration.freeze()  # The ranks of a group learn of each other's failures here.
    if offload is not None:
        offload.release()
    devices.release_memory(device)
    return needs


def warm_up(loaded: LoadedModel, device: torch.device, every_shape: bool) -> Needs:
    """`every_shape` steps through a whole window. Use it where each new shape costs a cuDNN plan or a compilation."""
    needs = Needs()
    with rehearsing_every_length():
        for mode in loaded.description.modes:
            _run_mode(loaded, mode, device, every_shape, needs)
        _run_job(loaded)
    return needs


def _run_mode(loaded: LoadedModel, mode: str, device: torch.device, every_shape: bool, needs: Needs) -> None:
    model = loaded.model
    start = loaded.description.modes[mode].start
    required = dummy_inputs({key: field for key, field in start.items() if field.required})
    whole_window = model.warm_up_inputs(mode)
    script: list[Values] = whole_window if every_shape else [{}] * model.warm_up_steps
    with _Trial(loaded, mode, device, needs) as trial:
        trial.run(required, script)
        seconds, frames = trial.time_a_step(script[-1] if script else {})
    needs.costs[mode] = StepCost(seconds, frames, steps_to_steady=max(len(whole_window), 1))
    optional = {key: value for key, value in dummy_inputs(start).items() if key not in required and every_shape}
    for key, value in optional.items():
        # An adapter may refuse an optional input that is all zeros, or alone.
        with suppress(ServiceError), _Trial(loaded, mode, device, needs) as trial:
            trial.run({**required, key: value}, [{}])


class _Trial:
    """A session that is thrown away. Each of its operations raises `needs` to what it held."""

    def __init__(self, loaded: LoadedModel, mode: str, device: torch.device, needs: Needs) -> None:
        self._model = loaded.model
        self._blank = dummy_inputs(loaded.description.modes[mode].inputs)
        self._meter = Meter(f"warming up {loaded.description.name} in the mode {mode}")
        self._step = Step("warm-up", SessionStateManager(), mode)
        self._device = device
        self._needs = needs
        self._seconds = 0.0  # Of the last step, with what follows its reply.
        self._frames = 0

    def __enter__(self) -> "_Trial":
        devices.release_memory(self._device)
        self._idle_bytes = devices.peak(self._device)
        return self

    def __exit__(self, *error: object) -> None:
        self._step.manager.drop_session(self._step.session_id)

    def run(self, start: Values, script: list[Values]) -> None:
        self._measure(self._model.open(self._step, start, 0))
        for done, inputs in enumerate(script):
            self._meter.show(done / len(script))
            self._advance(inputs)

    def time_a_step(self, inputs: Values) -> tuple[float, int]:
        """Its seconds and its frames. It takes one more, because the last may have met something for the first time."""
        last_seconds = self._seconds
        threads = torch.get_num_threads()
        devices.use_threads(min(self._model.cpu_threads or threads, threads))
        try:
            self._advance(inputs)
        except Exception as error:  # The model's episodes may end where its own warm-up does.
            if is_out_of_memory(error):
                raise
            log.debug("a further step of the warm-up failed: %r", error)
        finally:
            devices.use_threads(threads)
        return min(self._seconds, last_seconds or self._seconds), self._frames

    def _advance(self, inputs: Values) -> None:
        self._model.drop_unused_state(self._step)
        stepping = self._measure(self._take_step({**self._blank, **inputs}))
        self._seconds = stepping + self._measure(self._model.finalize(self._step))

    def _take_step(self, inputs: Values) -> Slices[None]:
        outputs = yield from self._model.step(self._step, inputs)
        if "frames" in outputs:  # The first transfer pins memory for the later ones.
            self._frames = prepare_for_transport(outputs["frames"]).tensor.shape[1]

    def _measure(self, work: Slices[None]) -> float:
        """Notes the process's peak during the work, without the session's own bytes. Returns the work's seconds."""
        device = self._device
        session = self._step.manager.get_or_create_session(self._step.session_id)
        before = session.nbytes_by_device().get(str(device), 0)
        undo = session.copy_items()  # A worker keeps the old state until the operation commits.
        devices.forget_peak(device)
        started = time.perf_counter()
        finish(work)
        devices.wait(device)
        seconds = time.perf_counter() - started
        peak = devices.peak(device)
        del undo
        after = session.nbytes_by_device().get(str(device), 0)
        self._needs.working_bytes = max(self._needs.working_bytes, peak - max(before, after) - self._idle_bytes)
        return seconds


def _run_job(loaded: LoadedModel) -> None:
    try:
        for _ in loaded.model.warm_up_job():
            pass
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        log.warning("%s ran out of memory while warming up, so only smaller jobs will fit", loaded.description.name)
