"""Running a stream's steps, when each may leave its frames to be decoded beside the next."""

import time
from dataclasses import replace
from functools import partial

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Session
from worldsvc.engine.stepping import Answered, Step, announce, run
from worldsvc.ipc.sessions import Deadline, RecallStep
from worldsvc.media.payload import Payload


class StreamChunks:
    """The stream holds the session's turn while a chunk waits for its frames, so no other request ever meets one."""

    def __init__(self, engine: Engine, session: Session) -> None:
        self._engine = engine
        self._session = session
        self._waiting: Answered | None = None

    @property
    def is_one_waiting(self) -> bool:
        return self._waiting is not None

    async def advance(self, step: Step) -> Answered:
        """The waiting chunk is announced in the course of this step. The step's own may then wait in its place."""
        if self._waiting is not None:
            step.on_deferred_frames = partial(self._announce, self._waiting)
        answered = await run(self._engine, self._session, step)
        self._give_up_waiting()  # Its frames are lost only if they were on their way when the worker died.
        if answered.is_deferred:
            self._waiting = answered
        else:
            announce(self._engine, self._session, answered)
        return answered

    async def collect(self) -> float | None:
        """Announce the waiting chunk, since no step follows at once. Returns the seconds since its step began."""
        if (waiting := self._waiting) is None:
            return None
        deadline = Deadline(0, is_promised=True) if self._engine.time_budget.is_promised(self._session) else None
        try:
            recalled = await self._engine.call(self._session, RecallStep(self._session.metadata, deadline))
            self._announce(waiting, recalled.outputs["frames"], recalled.device_seconds or 0)
        finally:
            self._give_up_waiting()
        return time.perf_counter() - waiting.started

    def _announce(self, answered: Answered, frames: Payload, decoding_seconds: float = 0) -> None:
        """Decoding that ran beside a step is part of that step's cost."""
        if self._waiting is not answered:  # A step that began again has sent them again.
            return
        self._waiting = None
        output = answered.output
        outputs = {name: each for name, each in output.outputs.items() if name != "deferred_frame_count"}
        seconds = None if output.device_seconds is None else output.device_seconds + decoding_seconds
        whole = replace(output, outputs=outputs | {"frames": frames}, device_seconds=seconds)
        announce(self._engine, self._session, replace(answered, output=whole))

    def _give_up_waiting(self) -> None:
        """Later frames keep their numbers."""
        if self._waiting is not None:
            self._session.frames += self._waiting.frames
            self._waiting = None
