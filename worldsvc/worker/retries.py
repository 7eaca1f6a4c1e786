"""Making room and trying again, when work runs out of memory in spite of the budgets."""

import gc
import logging
from collections.abc import Callable

import torch

from worldsvc.media.out_of_memory import exhausted_device, is_out_of_memory, return_cached_memory
from worldsvc.protocol.errors import one_line
from worldsvc.slices import Slices, T, Turn
from worldsvc.timing import Timing
from worldsvc.worker.memory.failures import clear_frames
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.sessions.room import MayMove, Room

log = logging.getLogger(__name__)

_TRYING_AGAIN = "%s ran out of memory on %s, and is tried again %s: %s"


class OutOfMemoryRetries:
    def __init__(self, device: torch.device, room: Room, lender: Lender) -> None:
        self.errors = 0
        self.displace_jobs: Callable[[], bool] = lambda: False  # Frees what jobs hold, and says whether any ran.
        self._device = device
        self._room = room
        self._lender = lender

    def run(
        self, attempt: Callable[[], Slices[T]], what: str, may_move: MayMove, timing: Timing, is_job: bool = False
    ) -> Slices[T]:
        """If `attempt` runs out of memory, move the idle sessions out and try once more. It must undo its changes.

        If attention has borrowed memory, the work is first tried without that loan, so that a loan never moves a
        session out. Nor does a job. `what` names the work in the log, and `may_move` says which idle sessions may go.
        """
        device = self._device
        is_last_try = False
        try:
            while True:
                try:
                    return (yield from attempt())
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    self.errors += 1
                    if is_last_try:
                        raise
                    exhausted = exhausted_device(error, device)
                    cause = one_line(error, 120)
                    clear_frames(error)
                gc.collect()  # An adapter may have cycles of its own.
                if self._lender.lent_bytes and exhausted == device:
                    log.warning(_TRYING_AGAIN, what, exhausted, "without attention's borrowed memory", cause)
                    self._lender.back_off()
                    self._lender.suspend_for(attempt)
                elif not is_job and self.displace_jobs():
                    log.warning(_TRYING_AGAIN, what, exhausted, "without the job, which waits and starts over", cause)
                else:
                    log.warning(_TRYING_AGAIN, what, exhausted, "with idle sessions moved out", cause)
                    self._lender.suspend_for(attempt)
                    yield from self._room.evict_all(str(exhausted), may_move)
                    yield Turn.TAKE
                    is_last_try = True
                return_cached_memory(device)
                timing.start_over()
        finally:
            self._lender.resume_after(attempt)
