"""The threads that copy, checksum, read and write beside the one that drives the device."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec

import torch
from torch import Tensor

from worldsvc import allocator
from worldsvc.slices import Slices, T, wait_for
from worldsvc.state import SessionStateManager, copies, device_bytes
from worldsvc.state.flights import Flight
from worldsvc.state.ledger import Holding
from worldsvc.worker.sessions.staging import Staging

P = ParamSpec("P")
Reader = Callable[[Staging, str, Tensor], T]  # It is given each tensor with its name.

_AWAITED_THREADS = 16
_PAUSE_S = 0.002  # malloc's lock is not fair.


class Background:
    """Its methods are for the thread that drives the device. The tasks that call them wait, and the device does not."""

    def __init__(self, manager: SessionStateManager) -> None:
        self._manager = manager
        self._device = torch.device(manager.device)
        self.awaited = self._pool(_AWAITED_THREADS, "storage")
        # Snapshots that no client waits for go one at a time. Small ones must not queue behind gigabytes.
        self.large_snapshots = self._pool(1, "large-snapshots")
        self.small_snapshots = self._pool(1, "small-snapshots")
        self._freeing = self._pool(1, "freeing")
        self.freed: Future[None] | None = None  # Done once all that sessions have let go of so far is freed.
        self._change_lock = threading.Lock()
        self._next_change: Future[None] = Future()

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Slices[T]:
        return wait_for(self.awaited.submit(work, *args, **kwargs))

    def next_change(self) -> Future[None]:
        """It is done when memory may have become free. Ask for it before looking, or a change could be missed."""
        return self._next_change

    def announce_change(self) -> None:
        """Any thread may call this."""
        with self._change_lock:
            change = self._next_change
            self._next_change = Future()
        change.set_result(None)

    def begin_flight(self, key: str, tensors: Mapping[str, Any] | None = None) -> Flight:
        """The tensors count against the budget until they have been read, even if the session drops them."""
        flight = Flight(key, tensors or {})
        self._manager.flights.add(flight)
        return flight

    @contextlib.contextmanager
    def ending(self, flight: Flight) -> Iterator[Flight]:
        """If the block is left early, the thread stops at its next piece."""
        try:
            yield flight
        finally:
            self._end(flight)

    def abandon(self, key: str) -> None:
        """Stop all that is being copied for a session."""
        for flight in [each for each in self._manager.flights.copy() if each.key == key]:
            self._end(flight)

    @contextlib.contextmanager
    def freeing(self, key: str, holding: Holding) -> Iterator[None]:
        """For a block that leaves a session with only `holding`. Much host memory is then freed by another thread.

        Giving gigabytes back to the kernel takes a tenth of a second or more.
        """
        released = [span for span in self._manager.released(key, holding) if span.device == "cpu"]
        if sum(span.nbytes for span in released) < allocator.WORTH_RETURNING_BYTES:
            yield
            return
        flight = self.begin_flight("", {str(number): span.owner for number, span in enumerate(released)})
        del released
        try:
            yield
        finally:
            self._manager.reset_peak("cpu")
            self.freed = self._freeing.submit(self._free, flight)

    def read(self, flight: Flight, reader: Reader[T], pool: ThreadPoolExecutor | None = None) -> Slices[dict[str, T]]:
        """Have another thread call `reader` with each of the flight's tensors, whole."""
        pool = pool or self.awaited
        names = flight.names()
        divided = [name for name in names if copies.is_divided(flight.tensor(name))]
        undivided = [name for name in names if name not in divided]
        results = yield from wait_for(pool.submit(self._read_all, flight, undivided, reader))
        for name in divided:  # Only this thread may talk to the other ranks. It gathers one tensor in a slice.
            with self.ending(self.begin_flight(flight.key, {name: copies.whole(flight.tensor(name))})) as gathered:
                results |= yield from wait_for(pool.submit(self._read_all, gathered, [name], reader))
            flight.release(name)
        flight.check()
        return results

    def _pool(self, threads: int, name: str) -> ThreadPoolExecutor:
        """CUDA's current device is a thread's own. Left at 0, it would take a context on that GPU too."""
        choose_device = partial(torch.cuda.set_device, self._device) if self._device.type == "cuda" else None
        return ThreadPoolExecutor(threads, name, choose_device)

    def _read_all(self, flight: Flight, names: list[str], reader: Reader[T]) -> dict[str, T]:
        staging = Staging(self._device, flight.check)
        results = {}
        for name in names:
            results[name] = reader(staging, name, flight.tensor(name))
            flight.release(name)
            self.announce_change()
        return results

    def _free(self, flight: Flight) -> None:
        """In portions, because every thread's malloc waits while memory is given back."""
        unreturned = 0
        for name in flight.names():
            unreturned += sum(device_bytes(flight.tensor(name)).values())
            flight.release(name)
            if unreturned >= allocator.WORTH_RETURNING_BYTES:
                allocator.release_freed_memory()
                unreturned = 0
                time.sleep(_PAUSE_S)
        allocator.release_freed_memory()
        self._end(flight)

    def _end(self, flight: Flight) -> None:
        flight.abandon()
        self._manager.flights.discard(flight)
        self.announce_change()
