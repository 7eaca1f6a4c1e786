"""The inputs that wait for a stream's next step."""

import time
from collections import deque
from typing import Any

import numpy as np

from worldsvc.engine.metrics import Metrics
from worldsvc.engine.session import Session
from worldsvc.ipc.sessions import StreamInput

_MERGED_INPUTS = 4  # How many pushes of camera frames one step takes.


class StreamInputs:
    """Controls are held until newer ones come. Camera frames are used once, so a policy waits for the next."""

    def __init__(self, session: Session, metrics: Metrics) -> None:
        self._session = session
        self._metrics = metrics
        self._cameras = session.mode.cameras
        self._waiting: deque[StreamInput] = deque()
        self._held: StreamInput | None = None

    @property
    def newer_controls(self) -> StreamInput | None:
        """Those that a step could still take in place of its own. It cannot take a prompt, which is in its metadata."""
        if self._cameras or not self._waiting or "prompt" in self._waiting[-1].values:
            return None
        return self._waiting[-1]

    def push(self, number: int, values: dict[str, Any]) -> None:
        epoch = self._session.metadata.epoch
        self._waiting.append(StreamInput(number, epoch, values, time.monotonic()))
        max_waiting = _MERGED_INPUTS if self._cameras else 1
        while len(self._waiting) > max_waiting or not self._can_merge():
            dropped = self._waiting.popleft()
            self._count_a_drop()
            if "prompt" in dropped.values and dropped.epoch == epoch:
                self._waiting[0].values.setdefault("prompt", dropped.values["prompt"])  # Unlike controls, it stays.

    def take(self) -> StreamInput | None:
        """For the next step. Inputs from before a reset belong to another episode."""
        epoch = self._session.metadata.epoch
        fresh = [each for each in self._waiting if each.epoch == epoch]
        self._waiting.clear()
        if self._cameras:
            return self._merge(fresh) if fresh else None
        if fresh:
            self._hold(fresh[-1])
            return fresh[-1]
        if self._held is not None and self._held.epoch == epoch:
            return self._held
        needs_input = any(field.required for field in self._session.mode.inputs.values())
        return None if needs_input else StreamInput(None, epoch, {})

    def note_replaced(self, taken: StreamInput, newer: StreamInput) -> None:
        """A step has begun with `newer`, and not with what it had `taken`."""
        self._hold(newer)
        if self._waiting and self._waiting[0].arrived_at == newer.arrived_at:
            self._waiting.clear()
            if taken.arrived_at is not None:
                self._count_a_drop()

    def _count_a_drop(self) -> None:
        self._session.dropped_inputs += 1
        self._metrics.drops.labels("inputs").inc()

    def _hold(self, newest: StreamInput) -> None:
        """Of a control that was given for each frame, the last value. The prompt may change apart from them."""
        fields = self._session.mode.inputs
        controls = {
            name: value[-1] if fields[name].per_frame and value.shape != fields[name].shape else value
            for name, value in newest.values.items()
            if name != "prompt"
        }
        self._held = StreamInput(newest.number, newest.epoch, controls)

    def _can_merge(self) -> bool:
        """Not if a camera has changed its size."""
        return all(
            len({each.values[camera].shape[1:] for each in self._waiting if camera in each.values}) < 2
            for camera in self._cameras
        )

    def _merge(self, fresh: list[StreamInput]) -> StreamInput:
        """Each camera's frames in order, and the newest of everything else."""
        values = {name: value for each in fresh for name, value in each.values.items()}
        for camera in values.keys() & self._cameras:
            clips = [each.values[camera] for each in fresh if camera in each.values]
            values[camera] = np.concatenate(clips) if len(clips) > 1 else clips[0]
        newest = fresh[-1]
        return StreamInput(newest.number, newest.epoch, values, newest.arrived_at)
