"""When a stream's next step begins."""

import statistics
import time
from collections import deque

_REMEMBERED_STEPS = 5
_PROMISED_CATCH_UP_S = 1  # A promised stream makes up for so much lateness, and for its waits for the device.


class Pace:
    """A step begins as late as lets its chunk arrive when the last has been played, so it has the newest controls."""

    def __init__(self, fps: float, chunk_seconds: float) -> None:
        self._fps = fps
        self._chunk_seconds = chunk_seconds
        self._step_seconds: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self.restart()

    @property
    def deadline(self) -> float:
        """A chunk that takes longer than it plays is late."""
        return self.begins_at + self._chunk_seconds

    @property
    def spare_chunks(self) -> float:
        """The time until the next step begins, in chunks."""
        return (self.begins_at - time.monotonic()) / self._chunk_seconds

    def fits(self, seconds: float) -> bool:
        """Whether a step that takes so long keeps the rate."""
        return seconds < self._chunk_seconds

    def restart(self) -> None:
        """After a pause or an outage, which is not made up for."""
        self.begins_at = time.monotonic()
        self._played_until: float | None = None
        self._longest_step = 0.0  # With its wait for the device, and since it was last on time.

    def note_chunk(self, frames: int, step_seconds: float, is_promised: bool) -> None:
        """It has just been made. If it is too late to be made up for, the schedule starts from now, with no burst."""
        now = time.monotonic()
        self._chunk_seconds = frames / self._fps
        self._step_seconds.append(step_seconds)
        is_late = self._played_until is not None and now > self._played_until
        self._longest_step = max(self._longest_step, step_seconds) if is_late else 0
        catch_up = max(self._chunk_seconds, _PROMISED_CATCH_UP_S + self._longest_step if is_promised else 0)
        if self._played_until is None or now - self._played_until > catch_up:
            self._played_until = now
        self._played_until += self._chunk_seconds
        lead = min(statistics.median_low(self._step_seconds), self._chunk_seconds)
        self.begins_at = self._played_until - lead
