"""A step between its arrival and its reply."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from worldsvc.ipc.messages import Interim
from worldsvc.ipc.sessions import DeferredFrames, EarlyFrames, InputsChosen, RunStep, StreamInput
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.media.video import Video
from worldsvc.sdk.adapter import Step, Values
from worldsvc.slices import Slices
from worldsvc.worker.sessions.action_plans import plan_as_inputs
from worldsvc.worker.sessions.overlap import Overlap, in_turn
from worldsvc.worker.sessions.records import WorkerSession

_PROMISE_OUTLASTS_DEADLINE_S = 2


class PendingStep:
    """It chooses its inputs only when the device is ready for it, and may `tell` the server of its progress."""

    def __init__(
        self, request: RunStep, tell: Callable[[Interim], None], reduces_on_device: bool, overlap: Overlap | None = None
    ) -> None:
        self._overlap = overlap
        self._request = request
        self._tell = tell
        self._reduces_on_device = reduces_on_device
        self._newer: StreamInput | None = None
        self._inputs: dict[str, Any] | None = None
        self._sent_frames = 0
        self._has_run = False

    def offer(self, newer: StreamInput) -> None:
        """Once it has begun, this has no effect."""
        self._newer = newer

    def begin(self, session: WorkerSession) -> dict[str, Any]:
        """Its inputs. If it runs out of memory and begins again, they stay the same, and so do its frames."""
        request = self._request
        deadline = request.deadline
        session.is_timed = request.is_streamed or deadline is not None
        session.promised_until = 0
        if deadline is not None and deadline.is_promised:
            session.promised_until = time.monotonic() + deadline.seconds + _PROMISE_OUTLASTS_DEADLINE_S
        self._sent_frames = 0
        if self._inputs is None:
            self._inputs = self._choose_inputs(session)
            if request.tells_inputs_chosen:
                self._tell(InputsChosen())
        return self._inputs

    def run(self, session: WorkerSession, step: Step, inputs: Values) -> Slices[Values]:
        """The model's step, with all that a waiting client has asked for besides."""
        request = self._request
        model = session.loaded.model
        on_frames = self._send_early_frames if request.sends_early_frames else None
        stepping = model.step(replace(step, on_frames=on_frames, may_defer_frames=request.may_defer_frames), inputs)
        if not request.sends_deferred_frames:
            return stepping
        assert session.last_outputs is not None and self._overlap is not None
        if "frames" in session.last_outputs:  # The last step has been replayed since, and a replay defers nothing.
            self._tell(DeferredFrames(session.last_outputs["frames"]))
            return stepping
        decoding = model.decode_deferred(Step(step.session_id, step.manager, step.mode))
        if self._has_run:  # It ran out of memory, perhaps on the second device.
            return in_turn(decoding, self._send_deferred_frames, stepping)
        self._has_run = True
        return self._overlap.run(session.loaded.description.name, decoding, self._send_deferred_frames, stepping)

    def _choose_inputs(self, session: WorkerSession) -> dict[str, Any]:
        request = self._request
        if self._newer is not None:
            self._tell(self._newer)
            return self._newer.values | {"prompt": request.after.prompt}
        if request.plan is not None:
            mode = session.loaded.description.modes[request.after.mode]
            return request.inputs | plan_as_inputs(request.plan, mode, session.last_outputs)
        return request.inputs

    def _send_early_frames(self, video: Tensor) -> None:
        frames = as_payload(prepare_for_transport(Video(video), self._reduces_on_device))
        self._tell(EarlyFrames(self._sent_frames, frames))
        self._sent_frames += len(frames["data"])

    def _send_deferred_frames(self, video: Video) -> None:
        self._tell(DeferredFrames(as_payload(prepare_for_transport(video, self._reduces_on_device))))
