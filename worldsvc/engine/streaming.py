"""Stepping a session at the model's own pace, from the newest inputs."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldsvc.engine import actions
from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result, Session
from worldsvc.protocol.errors import Code, ServiceError

_MERGED_INPUTS = 4  # How many pushes of camera frames one step takes.


@dataclass(frozen=True)
class _Pushed:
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
        self._engine, self._session, self._fps = engine, session, session.model.fps if fps is None else fps
        self._cameras = [name for name, field in session.mode.inputs.items() if field.kind == "frames"]
        self._waiting: deque[_Pushed] = deque()
        self._held: _Pushed | None = None
        self._pushed, self._stopping = asyncio.Event(), asyncio.Event()
        self.token = token
        session.stream = self
        session.listeners.add(self._notice_end)
        self._task = asyncio.create_task(self._run())

    def push(self, number: int, values: dict[str, Any]) -> None:
        self._waiting.append(_Pushed(number, self._session.facts.epoch, values))
        while len(self._waiting) > (_MERGED_INPUTS if self._cameras else 1) or not self._can_merge():
            dropped = self._waiting.popleft()
            self._session.dropped_inputs += 1
            self._engine.metrics.drops.labels("inputs").inc()
            if "prompt" in dropped.values and dropped.epoch == self._session.facts.epoch:
                self._waiting[0].values.setdefault("prompt", dropped.values["prompt"])  # Unlike controls, it stays.
        self._pushed.set()

    async def stop(self) -> None:
        """The step in progress is finished first."""
        self._wind_up()
        await asyncio.shield(self._task)

    def _wind_up(self) -> None:
        self._stopping.set()
        self._pushed.set()

    def _notice_end(self, event: Result | ServiceError) -> None:
        if self._session.ended:
            self._wind_up()

    async def _run(self) -> None:
        due = time.monotonic()
        try:
            while not self._stopping.is_set():
                self._pushed.clear()
                if (result := await self._step()) is None:
                    await self._pushed.wait()
                    due = time.monotonic()
                elif self._fps and not self._cameras:
                    # A late chunk is not made up for by a burst.
                    due = max(due + len(result.outputs.get("frames", [None])) / self._fps, time.monotonic())
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(due - time.monotonic()):
                            await self._stopping.wait()
        finally:
            self._session.stream = None
            self._session.listeners.discard(self._notice_end)

    async def _step(self) -> Result | None:
        async with self._session.turn:
            if (pushed := self._take()) is None:
                return None
            try:
                return await actions.advance(
                    self._engine, self._session, pushed.values, pushed.values.get("prompt"), pushed.number
                )
            except ServiceError as error:  # Listeners are told, and the stream goes on with the next input.
                if self._session.ended is None:
                    self._session.announce(error)
                return None

    def _take(self) -> _Pushed | None:
        """Inputs from before a reset belong to another episode."""
        epoch = self._session.facts.epoch
        fresh = [pushed for pushed in self._waiting if pushed.epoch == epoch]
        self._waiting.clear()
        if self._cameras:
            return self._merge(fresh) if fresh else None
        if fresh:  # The prompt is not held with the controls: it may be changed apart from them.
            fields = self._session.mode.inputs
            controls = {
                name: value[-1] if fields[name].per_frame and value.shape != fields[name].shape else value
                for name, value in fresh[-1].values.items()
                if name != "prompt"
            }
            self._held = _Pushed(fresh[-1].number, epoch, controls)
            return fresh[-1]
        if self._held is not None and self._held.epoch == epoch:
            return self._held
        needs_input = any(field.required for field in self._session.mode.inputs.values())
        return None if needs_input else _Pushed(None, epoch, {})

    def _can_merge(self) -> bool:
        """Not if a camera has changed its size."""
        return all(
            len({pushed.values[camera].shape[1:] for pushed in self._waiting if camera in pushed.values}) < 2
            for camera in self._cameras
        )

    def _merge(self, fresh: list[_Pushed]) -> _Pushed:
        """Each camera's frames in order, and the newest of everything else."""
        values = {name: value for pushed in fresh for name, value in pushed.values.items()}
        for camera in values.keys() & self._cameras:
            values[camera] = np.concatenate([pushed.values[camera] for pushed in fresh if camera in pushed.values])
        return _Pushed(fresh[-1].number, fresh[-1].epoch, values)
