"""Applying a change to a session's state. This is where the model is called, for new changes and replayed ones."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch

from worldsvc.ipc.channel import check_sendable
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.protocol.errors import Code, ServiceError, brief, one_line
from worldsvc.sdk.adapter import Step
from worldsvc.slices import Slices
from worldsvc.state import SessionState, SessionStateManager, trees
from worldsvc.state.session import MARKS
from worldsvc.storage.records import Change, freeze, thaw
from worldsvc.timing import Timing
from worldsvc.worker.sessions.action_plans import with_promised_rows
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.steps import PendingStep

log = logging.getLogger(__name__)


class ChangeRunner:
    """With `reduce_on_device`, frames become uint8 before they leave the device."""

    def __init__(self, manager: SessionStateManager, reduce_on_device: bool) -> None:
        self._manager = manager
        self._device = torch.device(manager.device)
        self._reduce_on_device = reduce_on_device

    def apply(
        self,
        session: WorkerSession,
        change: Change,
        timing: Timing,
        steps_to_follow: int = 0,
        pending: PendingStep | None = None,
    ) -> Slices[dict[str, Any] | None]:
        """Returns a step's outputs, unless others follow. What a new step samples is put into `change`."""
        state = session.state
        marks = state.get(MARKS, {})
        match change.op:
            case "step":
                return (yield from self._step(session, change, timing, steps_to_follow, pending))
            case "open":
                state.clear()
                step = Step(session.key, self._manager, change.metadata.mode, timing)
                yield from session.loaded.model.open(step, change.inputs, change.metadata.seed)
            case "mark":
                present = state.copy_items()
                present.pop(MARKS, None)
                marks = marks | {change.mark: present}
                state.put(MARKS, {name: marks[name] for name in change.metadata.marks})
            case "rewind":
                state.replace(marks[change.mark] | {MARKS: marks})
        return None

    def decode_deferred(self, session: WorkerSession, timing: Timing) -> Slices[dict[str, Any]]:
        """The last step's outputs, with the frames that it deferred."""
        outputs = dict(session.last_outputs or {})
        if (
            outputs.pop("deferred_frame_count", None) is None
        ):  # While it waited for room, it was moved out and replayed.
            return outputs
        timing.enter("decode")
        step = Step(session.key, self._manager, session.metadata.mode, timing)
        video = yield from session.loaded.model.decode_deferred(step)
        timing.enter("transfer")
        return outputs | {"frames": as_payload(prepare_for_transport(video, self._reduce_on_device))}

    def _step(
        self, session: WorkerSession, change: Change, timing: Timing, steps_to_follow: int, pending: PendingStep | None
    ) -> Slices[dict[str, Any] | None]:
        replaying = change.sampled is not None
        sampled = thaw(change.sampled, self._device) if replaying else {}
        mode = change.metadata.mode
        step = Step(session.key, self._manager, mode, timing, sampled, replaying, steps_to_follow)
        run = session.loaded.model.step if pending is None else partial(pending.run, session)
        outputs = dict((yield from run(step, change.inputs)))
        if steps_to_follow:
            return None
        if session.loaded.description.modes[mode].policy.promises != "ignored":
            outputs["actions"] = with_promised_rows(outputs["actions"], change.inputs)
        timing.enter("transfer")
        video = outputs.get("frames")
        if video is not None:
            outputs["frames"] = as_payload(prepare_for_transport(video, self._reduce_on_device))
        if not replaying:  # What has been answered must replay, whatever it holds.
            tree, tensors = trees.flatten(step.sampled)
            on_host = [tensor.cpu() for tensor in tensors]
            # Frames are checked only in place of latents, because that is another pass over them and another wait.
            _check_finite(outputs, on_host if tensors or video is None else [video.tensor])
            change.sampled = freeze(tree, on_host)
        return outputs


def _check_finite(outputs: dict[str, Any], sampled: list[torch.Tensor]) -> None:
    """No robot may be sent such actions, and such latents would spoil the session's caches for good."""
    for name in ("actions", "latents"):
        if name in outputs and not np.isfinite(outputs[name]).all():
            raise _adapter_fault(f"the model gave {name} that are not finite (try another --dtype)")
    if not all(tensor.float().isfinite().all() for tensor in sampled if tensor.is_floating_point()):
        raise _adapter_fault("the model gave latents that are not finite (try another --dtype)")


def check_outputs(outputs: dict[str, Any]) -> None:
    """Call this before a step is committed. Afterwards the session would be a step ahead of its client."""
    for name, value in outputs.items():
        try:
            check_sendable({name: value})
        except Exception as error:  # The value's own conversion to an array may raise anything.
            raise _adapter_fault(f"the model's output {brief(name)} cannot be sent: {one_line(error)}") from error


def check_state(state: SessionState) -> None:
    """Call this before a change is committed. Else the fault would show when another session needs the room."""
    for name, item in state.items().items():
        if name == MARKS:  # Each was checked while it was the present.
            continue
        try:
            trees.check_storable((name, item))
        except trees.UnstorableError as error:
            raise _adapter_fault(f"the model's item {brief(name)} cannot be stored: {error}") from error


def _adapter_fault(problem: str) -> ServiceError:
    """It is logged too, because the operator can mend it and the client cannot."""
    log.error("%s", problem)
    return ServiceError(Code.INTERNAL, f"{problem}; the session is as it was")
