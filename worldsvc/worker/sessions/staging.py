"""A tensor's bytes on their way between a device and the host, for a thread that does not drive the device."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from worldsvc.state.copies import flat_bytes
from worldsvc.storage.pieces import PIECE_BYTES


class Staging:
    """A GPU's tensors pass through one pinned piece on a stream of their own, so the device goes on computing.

    Make it after the tensors: it waits for the work that the device had then, which may still write to their memory.
    `check` is called between pieces, and may raise to stop the work.
    """

    def __init__(self, device: torch.device, check: Callable[[], None]) -> None:
        self._check = check
        self._stream = None
        if device.type == "cuda":
            self._pinned = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
            self._stream = _stream_of(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def read(self, tensor: Tensor) -> Iterator[memoryview]:
        """Its bytes in pieces. Each is valid until the next is asked for."""
        if tensor.is_cpu:
            for piece in self._pieces(tensor):
                yield piece.numpy().data
            return
        for piece in self._pieces(tensor):
            window = self._pinned[: len(piece)]
            self._copy(piece, window)
            yield window.numpy().data

    def fill(self, tensor: Tensor) -> Iterator[memoryview]:
        """For a new, contiguous tensor: a window for each piece. Fill one before asking for the next."""
        if tensor.is_cpu:
            yield from self.read(tensor)
            return
        for piece in self._pieces(tensor):
            window = self._pinned[: len(piece)]
            yield window.numpy().data
            self._copy(window, piece)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """`target` comes from `torch.empty_like`, and so keeps the order of the source's axes in memory."""
        order = sorted(range(target.ndim), key=target.stride, reverse=True)
        pieces = self.read(source.permute(order))
        for window in self.fill(target.permute(order)):
            np.copyto(np.asarray(window), next(pieces))  # Unlike a memoryview's copy, it releases the GIL.

    def _pieces(self, tensor: Tensor) -> Iterator[Tensor]:
        if self._stream is None:
            flat = flat_bytes(tensor)
        else:
            with torch.cuda.stream(self._stream):  # Making it contiguous must come before the copies.
                flat = flat_bytes(tensor)
        for start in range(0, len(flat), PIECE_BYTES):
            self._check()
            yield flat[start : start + PIECE_BYTES]

    def _copy(self, source: Tensor, target: Tensor) -> None:
        assert self._stream is not None
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._stream.synchronize()


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
