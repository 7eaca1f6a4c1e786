"""Applying a change to a session's state. This is where the model is called, for new changes and replayed ones."""

from functools import partial
from typing import Any

import torch

from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.sdk.adapter import Step
from worldsvc.slices import Slices
from worldsvc.state import SessionStateManager, trees
from worldsvc.state.session import MARKS
from worldsvc.storage.records import Change, freeze, thaw
from worldsvc.timing import Timing
from worldsvc.worker.sessions.action_plans import with_promised_rows
from worldsvc.worker.sessions.branches import Branch
from worldsvc.worker.sessions.checks import check_finite
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.steps import PendingStep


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
            case "seed":
                self._reseed(session, change)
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

    def _reseed(self, session: WorkerSession, change: Change) -> None:
        model = session.loaded.model
        mode = change.metadata.mode
        seed = change.metadata.seed or 0
        model.reseed(Step(session.key, self._manager, mode), seed)
        if marks := session.state.get(MARKS):
            session.state.put(
                MARKS, {name: Branch(model, mode, each).reseed(seed).items() for name, each in marks.items()}
            )

    def _step(
        self, session: WorkerSession, change: Change, timing: Timing, steps_to_follow: int, pending: PendingStep | None
    ) -> Slices[dict[str, Any] | None]:
        replaying = change.sampled is not None
        sampled = thaw(change.sampled, self._device) if replaying else {}
        mode = change.metadata.mode
        step = Step(
            session.key, self._manager, mode, timing, sampled, replaying, steps_to_follow, outputs=change.outputs
        )
        run = session.loaded.model.step if pending is None else partial(pending.run, session)
        outputs = dict((yield from run(step, change.inputs)))
        if steps_to_follow:
            return None
        if session.loaded.description.modes[mode].policy.promises != "ignored" and step.wants("actions"):
            outputs["actions"] = with_promised_rows(outputs["actions"], change.inputs)
        outputs = {name: each for name, each in outputs.items() if step.wants(name)}
        timing.enter("transfer")
        video = outputs.get("frames")
        if video is not None:
            outputs["frames"] = as_payload(prepare_for_transport(video, self._reduce_on_device))
        if not replaying:  # What has been answered must replay, whatever it holds.
            tree, tensors = trees.flatten(step.sampled)
            on_host = [tensor.cpu() for tensor in tensors]
            # Frames are checked only in place of latents, because that is another pass over them and another wait.
            check_finite(outputs, on_host if tensors or video is None else [video.tensor])
            change.sampled = freeze(tree, on_host)
        return outputs
