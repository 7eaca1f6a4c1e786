"""Stepping a session at the model's own pace, from the newest inputs."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import Any

from worldsvc.engine.conditions import Signal
from worldsvc.engine.deferring import StreamChunks
from worldsvc.engine.engine import Engine
from worldsvc.engine.pacing import Pace
from worldsvc.engine.session import Event, Session, StreamStopped
from worldsvc.engine.stepping import Answered, Step
from worldsvc.engine.stream_inputs import StreamInputs
from worldsvc.ipc.sessions import ReplaceInput
from worldsvc.protocol.errors import Code, ServiceError, as_service_error, bad_input

log = logging.getLogger(__name__)

_LOOKS_FOR_TIME_EVERY_S = 5
_CHUNKS_TO_DECODE = 0.5  # About the longest that decoding takes, in a stream that overlapping can save.


async def start_stream(
    engine: Engine, session: Session, fps: float | None, token: str | None, require_realtime: bool
) -> "Stream":
    """An `fps` of 0 is as fast as the model can. With the token of the session's stream, it takes that one's place."""
    fps = session.model.fps if fps is None else fps
    if session.mode.cameras:
        if require_realtime:
            raise bad_input("require_realtime", "this mode steps when frames come, so it has no rate; use a controller")
        fps = 0
    elif require_realtime and not fps:
        raise ServiceError(Code.OVER_CAPACITY, "a stream that runs as fast as it can cannot be promised its rate")

    old = session.stream
    if isinstance(old, Stream) and token is not None and token == old.token:
        await old.hand_over()  # Its client is back, before its old socket has been found dead.
    _check_not_streaming(session)
    if not engine.time_budget.resume(session, fps):
        await _claim_time(engine, session, fps, require_realtime)
    return Stream(engine, session, fps, token)


async def _claim_time(engine: Engine, session: Session, fps: float, is_required: bool) -> None:
    budget = engine.time_budget
    budget.release(session)
    if not fps:
        return
    await engine.placement.find_time_for(session, fps)
    _check_not_streaming(session)
    budget.claim_for_stream(session, fps)
    if budget.is_promised(session):
        return
    shortage = budget.shortage(session)
    if is_required:
        budget.release(session)
        raise ServiceError(Code.OVER_CAPACITY, f"the stream does not fit: {shortage}; lower fps, or try again later")
    log.warning("session %r streams on the time that is left: %s", session.id, shortage)


def _check_not_streaming(session: Session) -> None:
    session.check_alive()
    if session.stream is not None:
        raise ServiceError(Code.STREAMING, "the session is streaming already")


class Stream:
    def __init__(self, engine: Engine, session: Session, fps: float, token: str | None) -> None:
        self._engine = engine
        self._session = session
        self._inputs = StreamInputs(session, engine.metrics)
        self._pace = Pace(fps, engine.time_budget.chunk_seconds(session, fps)) if fps else None
        self._worker = session.worker  # That made its last chunk.
        self._running: Step | None = None
        self._chunks = StreamChunks(engine, session)
        self._needs_speed = not fps  # It runs as fast as it can, or its steps take longer than they play.
        self._pushed = 0  # How many inputs it has been given.
        self._used = 0  # How many of those it has stepped with or dropped.
        self._progress = Signal()
        self._woken = asyncio.Event()  # By an input, or by a stop.
        self._stopping = asyncio.Event()
        self._is_handed_over = False
        self._keeps_time = False
        self._looked_at = time.monotonic()
        self.fps = fps
        self.token = token
        session.stream = self
        session.listeners.add(self._notice_end)
        self._task = asyncio.create_task(self._run())

    def push(self, number: int, values: dict[str, Any]) -> None:
        self._inputs.push(number, values)
        self._pushed += 1
        self._woken.set()
        # The step that has left may still be waiting for the device.
        newer = self._inputs.newer_controls
        worker = self._session.worker
        if newer and worker and self._running and not self._running.has_begun:
            worker.tell(ReplaceInput(self._session.key, newer))

    async def wait_until_used(self) -> None:
        """Until it needs none of the inputs that have been pushed so far."""
        pushed = self._pushed
        await self._progress.until(lambda: self._used >= pushed)

    async def stop(self, keeps_time: bool = False) -> None:
        """The step in progress is finished first. With `keeps_time`, its promise waits a little for its client."""
        self._keeps_time |= keeps_time
        self._ask_to_stop()
        await asyncio.shield(self._task)

    async def hand_over(self) -> None:
        """Stop for a stream that takes its place at once. Watchers are not told."""
        self._is_handed_over = True
        await self.stop(keeps_time=True)

    def _ask_to_stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def _notice_end(self, event: Event) -> None:
        if self._session.ended:
            self._ask_to_stop()

    async def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                self._woken.clear()
                if await self._take_a_turn():
                    await self._wait_for_the_next_chunks_time()
                    await self._look_for_time()
                else:
                    await self._wait_for_an_input()
        finally:
            self._end()

    async def _wait_for_an_input(self) -> None:
        await self._woken.wait()
        if self._pace is not None:
            self._pace.restart()

    async def _wait_for_the_next_chunks_time(self) -> None:
        if self._pace is None:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pace.begins_at - time.monotonic()):
                await self._stopping.wait()

    @property
    def _should_look_for_time(self) -> bool:
        is_due = time.monotonic() - self._looked_at > _LOOKS_FOR_TIME_EVERY_S
        return is_due and bool(self.fps) and not self._engine.time_budget.is_promised(self._session)

    async def _look_for_time(self) -> None:
        """Without a promise, it moves to a worker that has come to have time for it."""
        engine = self._engine
        if self._should_look_for_time and not self._stopping.is_set():
            await engine.placement.find_time_for(self._session, self.fps)
            engine.time_budget.review(self._session)
            self._looked_at = time.monotonic()

    def _end(self) -> None:
        session = self._session
        session.stream = None
        session.listeners.discard(self._notice_end)
        self._mark_used(self._pushed)
        if self._keeps_time:
            self._engine.time_budget.suspend(session)
        else:
            self._engine.time_budget.release(session)
        if not self._is_handed_over and not session.ended:
            session.announce(StreamStopped())

    def _mark_used(self, count: int) -> None:
        self._used = count
        self._progress.announce()

    async def _take_a_turn(self) -> bool:
        """One step, or several whose decoding overlaps. Says whether the last was made."""
        async with self._session.turn:
            has_stepped = await self._step()
            while has_stepped and self._chunks.is_one_waiting and self._goes_straight_on:
                has_stepped = await self._step()
            await self._collect()
        return has_stepped

    @property
    def _may_defer_frames(self) -> bool:
        """Deferred frames come a little later. So only a stream that needs the speed defers them."""
        return self._engine.settings.decode_on is not None and self._needs_speed and not self._session.early_readers

    @property
    def _goes_straight_on(self) -> bool:
        """Else the waiting chunk is decoded by itself, while the stream waits for its next step's time."""
        has_time = self._pace is not None and self._pace.spare_chunks > _CHUNKS_TO_DECODE
        is_interrupted = self._stopping.is_set() or self._session.turn.waiting or self._should_look_for_time
        return self._may_defer_frames and not has_time and not is_interrupted

    async def _step(self) -> bool:
        pushed = self._pushed
        try:
            self._running = self._next_step()
            if self._running is None:
                return False
            self._keep_pace(await self._chunks.advance(self._running))
            return True
        except Exception as error:
            await self._collect()  # The chunk before goes out ahead of the error.
            self._announce_error(error)
            return False
        finally:
            self._running = None
            self._mark_used(pushed)

    async def _collect(self) -> None:
        try:
            seconds = await self._chunks.collect()
        except Exception as error:
            self._announce_error(error)
        else:
            if seconds is not None and self._pace is not None:
                self._needs_speed = not self._pace.fits(seconds)

    def _announce_error(self, error: Exception) -> None:
        """Listeners are told, and the stream goes on with the next input."""
        if self._session.ended is None:
            self._session.announce(as_service_error(error))

    def _keep_pace(self, answered: Answered) -> None:
        if self._pace is None:
            return
        if self._session.worker is not self._worker:
            self._worker = self._session.worker
            self._pace.restart()
        is_promised = self._engine.time_budget.is_promised(self._session)
        seconds = time.perf_counter() - answered.started
        self._pace.note_chunk(answered.frames or 1, seconds, is_promised)
        if not answered.is_deferred:
            self._needs_speed = not self._pace.fits(seconds)

    def _next_step(self) -> Step | None:
        taken = self._inputs.take()
        if taken is None:
            return None
        return Step(
            taken.values,
            taken.values.get("prompt"),
            input=taken.number,
            is_streamed=True,
            deadline=None if self._pace is None else self._pace.deadline,
            input_arrived_at=taken.arrived_at,
            on_replaced=partial(self._inputs.note_replaced, taken),
            may_defer_frames=self._may_defer_frames,
        )
