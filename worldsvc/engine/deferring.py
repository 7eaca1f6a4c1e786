"""A stream's chunk whose step has been answered, and whose frames the worker has yet to decode."""

from dataclasses import replace
from functools import partial

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Session
from worldsvc.engine.stepping import Answered, Step, announce, run
from worldsvc.ipc.sessions import Deadline, RecallStep
from worldsvc.media.payload import Payload


class DeferredChunk:
    """The stream holds the session's turn until the chunk has been announced, so no other request ever meets one."""

    def __init__(self, engine: Engine, session: Session) -> None:
        self._engine = engine
        self._session = session
        self._waiting: Answered | None = None

    def __bool__(self) -> bool:
        return self._waiting is not None

    async def advance(self, step: Step) -> Answered:
        """The waiting chunk is announced in the course of this step. The step's own may then wait in its place."""
        if self._waiting is not None:
            step.on_deferred_frames = partial(self._announce, self._waiting)
        answered = await run(self._engine, self._session, step)
        if (
            self._waiting is not None
        ):  # Its frames were on their way when the worker died. Later ones keep their numbers.
            self._session.frames += self._waiting.frames
        self._waiting = answered if answered.is_deferred else None
        if self._waiting is None:
            announce(self._engine, self._session, answered)
        return answered

    async def collect(self) -> None:
        """Announce the waiting chunk, since no step follows at once."""
        if (waiting := self._waiting) is None:
            return
        deadline = Deadline(0, is_promised=True) if self._engine.time_budget.is_promised(self._session) else None
        try:
            output = await self._engine.call(self._session, RecallStep(self._session.metadata, deadline))
            self._announce(waiting, output.outputs["frames"])
        finally:
            self._waiting = None

    def _announce(self, answered: Answered, frames: Payload) -> None:
        if self._waiting is not answered:  # A step that began again has sent them again.
            return
        self._waiting = None
        outputs = {name: each for name, each in answered.output.outputs.items() if name != "deferred_frames"}
        output = replace(answered.output, outputs=outputs | {"frames": frames})
        announce(self._engine, self._session, replace(answered, output=output))
