"""Stepping a session at the model's own pace, from the newest inputs."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldsvc.engine import actions
from worldsvc.engine.conditions import Signal
from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result, Session
from worldsvc.protocol.errors import Code, ServiceError, as_service_error

_MERGED_INPUTS = 4  # How many pushes of camera frames one step takes.


@dataclass(frozen=True)
class _Input:
    number: int | None
    epoch: int
    values: dict[str, Any]


class Stream:
    """Controls are held until newer ones come. Camera frames are used once, so a policy waits for the next."""

    def __init__(self, engine: Engine, session: Session, fps: float | None, token: str | None) -> None:
        """An `fps` of 0 is as fast as the model can."""
        session.check_alive()
        if session.stream is not None:
            raise ServiceError(Code.STREAMING, "the session is streaming already")
        self._engine = engine
        self._session = session
        self._fps = session.model.fps if fps is None else fps
        self._cameras = [name for name, field in session.mode.inputs.items() if field.kind == "frames"]
        self._waiting: deque[_Input] = deque()
        self._held: _Input | None = None
        self._pushed = 0  # How many inputs it has been given.
        self._used = 0  # How many of those it has stepped with or dropped.
        self._progress = Signal()
        self._woken = asyncio.Event()  # By an input, or by a stop.
        self._stopping = asyncio.Event()
        self.token = token
        session.stream = self
        session.listeners.add(self._notice_end)
        self._task = asyncio.create_task(self._run())

    def push(self, number: int, values: dict[str, Any]) -> None:
        self._waiting.append(_Input(number, self._session.metadata.epoch, values))
        self._pushed += 1
        max_waiting = _MERGED_INPUTS if self._cameras else 1
        while len(self._waiting) > max_waiting or not self._can_merge():
            dropped = self._waiting.popleft()
            self._session.dropped_inputs += 1
            self._engine.metrics.drops.labels("inputs").inc()
            if "prompt" in dropped.values and dropped.epoch == self._session.metadata.epoch:
                self._waiting[0].values.setdefault("prompt", dropped.values["prompt"])  # Unlike controls, it stays.
        self._woken.set()

    async def wait_until_used(self) -> None:
        """Until it needs none of the inputs that have been pushed so far."""
        pushed = self._pushed
        await self._progress.until(lambda: self._used >= pushed)

    async def stop(self) -> None:
        """The step in progress is finished first."""
        self._ask_to_stop()
        await asyncio.shield(self._task)

    def _ask_to_stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def _notice_end(self, event: Result | ServiceError) -> None:
        if self._session.ended:
            self._ask_to_stop()

    async def _run(self) -> None:
        due = time.monotonic()
        try:
            while not self._stopping.is_set():
                self._woken.clear()
                result = await self._step()
                if result is None:
                    await self._woken.wait()
                    due = time.monotonic()
                elif self._fps and not self._cameras:
                    frames = len(result.outputs["frames"]) if "frames" in result.outputs else 1
                    due = max(due + frames / self._fps, time.monotonic())  # A late chunk is not made up for by a burst.
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(due - time.monotonic()):
                            await self._stopping.wait()
        finally:
            self._session.stream = None
            self._session.listeners.discard(self._notice_end)
            self._mark_used(self._pushed)

    def _mark_used(self, count: int) -> None:
        self._used = count
        self._progress.announce()

    async def _step(self) -> Result | None:
        async with self._session.turn:
            pushed = self._pushed
            taken = self._take()
            if taken is None:
                self._mark_used(pushed)
                return None
            prompt = taken.values.get("prompt")
            try:
                return await actions.advance(self._engine, self._session, taken.values, prompt, taken.number)
            except Exception as error:  # Listeners are told, and the stream goes on with the next input.
                if self._session.ended is None:
                    self._session.announce(as_service_error(error))
                return None
            finally:
                self._mark_used(pushed)

    def _take(self) -> _Input | None:
        """Inputs from before a reset belong to another episode."""
        epoch = self._session.metadata.epoch
        fresh = [each for each in self._waiting if each.epoch == epoch]
        self._waiting.clear()
        if self._cameras:
            return self._merge(fresh) if fresh else None
        if fresh:
            newest = fresh[-1]
            self._held = _Input(newest.number, epoch, self._controls_to_hold(newest.values))
            return newest
        if self._held is not None and self._held.epoch == epoch:
            return self._held
        needs_input = any(field.required for field in self._session.mode.inputs.values())
        return None if needs_input else _Input(None, epoch, {})

    def _controls_to_hold(self, values: dict[str, Any]) -> dict[str, Any]:
        """Of a control that was given for each frame, the last value. The prompt may change apart from them."""
        fields = self._session.mode.inputs
        return {
            name: value[-1] if fields[name].per_frame and value.shape != fields[name].shape else value
            for name, value in values.items()
            if name != "prompt"
        }

    def _can_merge(self) -> bool:
        """Not if a camera has changed its size."""
        return all(
            len({each.values[camera].shape[1:] for each in self._waiting if camera in each.values}) < 2
            for camera in self._cameras
        )

    def _merge(self, fresh: list[_Input]) -> _Input:
        """Each camera's frames in order, and the newest of everything else."""
        values = {name: value for each in fresh for name, value in each.values.items()}
        for camera in values.keys() & self._cameras:
            clips = [each.values[camera] for each in fresh if camera in each.values]
            values[camera] = np.concatenate(clips) if len(clips) > 1 else clips[0]
        return _Input(fresh[-1].number, fresh[-1].epoch, values)
