"""Running the decoding of one chunk on a second CUDA stream, while the first stream runs the next step.

One thread launches both, a slice of each in turn. Both belong to one transaction, and end before it does. So no tensor
is freed, stored or read by another task while the second stream still works on it.
"""

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TypeAlias

import torch

from worldsvc.media.video import Video
from worldsvc.slices import Slices, T
from worldsvc.worker.models.second_device import SecondDevice
from worldsvc.worker.sessions.second_work import RoomForSecondWork

Deliver: TypeAlias = Callable[[Video], None]


def in_turn(decoding: Slices[Video], deliver: Deliver, stepping: Slices[T]) -> Slices[T]:
    """The same work with no overlap, which needs no more memory than a plain step."""
    deliver((yield from decoding))
    return (yield from stepping)


class Overlap:
    def __init__(self, device: torch.device, second_device: SecondDevice | None, room: RoomForSecondWork) -> None:
        self._device = device
        self._second_device = second_device
        self._room = room
        self._stream = torch.cuda.Stream(device, priority=-1)  # A viewer waits for these frames, so they go first.
        self._is_busy = False

    def run(self, model: str, decoding: Slices[Video], deliver: Deliver, stepping: Slices[T]) -> Slices[T]:
        """The step's result. The frames are delivered as soon as they are ready, and always before it returns."""
        has_room = not self._is_busy and (self._second_device is not None or self._room.reserve(model))
        if not has_room:
            return (yield from in_turn(decoding, deliver, stepping))
        self._is_busy = True
        try:
            with closing(decoding), closing(stepping):
                return (yield from self._interleave(_Decoding(decoding, deliver, self._stream), stepping))
        finally:
            self._is_busy = False
            self._room.release(model)
            self._stream.synchronize()

    def _interleave(self, decoding: "_Decoding", stepping: Slices[T]) -> Slices[T]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        while True:
            self._advance(decoding, waits=False)
            try:
                pause = next(stepping)
            except StopIteration as stop:
                result: T = stop.value
                break
            yield pause
        while not decoding.is_delivered:
            self._advance(decoding, waits=True)
            yield
        return result

    def _advance(self, decoding: "_Decoding", waits: bool) -> None:
        elsewhere = nullcontext() if self._second_device is None else self._second_device.in_use()
        with torch.cuda.stream(self._stream), elsewhere:
            decoding.advance(waits)


class _Decoding:
    def __init__(self, work: Slices[Video], deliver: Deliver, stream: torch.cuda.Stream) -> None:
        self._work = work
        self._deliver = deliver
        self._stream = stream
        self._video: Video | None = None  # Once all its kernels have been launched.
        self.is_delivered = False

    def advance(self, waits: bool) -> None:
        """Launch its next slice, or deliver the frames if the device has made them."""
        if self.is_delivered:
            return
        if self._video is None:
            try:
                next(self._work)
            except StopIteration as stop:
                self._video = stop.value
        elif waits or self._stream.query():
            self._deliver(self._video)
            self._video = None
            self.is_delivered = True
