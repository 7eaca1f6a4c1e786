"""How many chunks may be on their way to a reader. More would only wait in buffers, where none can be skipped."""

import math
import time
from collections import deque

_GRACE_S = 0.25  # A reader that has kept up may pause so long before anything is held back.
_REMEMBERED_RECEIPTS = 8
_MOST_REMEMBERED_CHUNKS = 1024


class Window:
    """It is one chunk on a short link. On a long one it grows with what the link delivers in a round trip."""

    def __init__(self) -> None:
        self.sent = 0
        self._received = 0
        self._sent_at: deque[float] = deque(maxlen=_MOST_REMEMBERED_CHUNKS)  # Of those that are on their way.
        self._received_at: deque[float] = deque(maxlen=_REMEMBERED_RECEIPTS)
        self._opened_at = time.monotonic()
        self._round_trip = math.inf  # The shortest that has been seen.

    def note_sent(self) -> None:
        self.sent += 1
        self._sent_at.append(time.monotonic())

    def note_round_trip(self) -> None:
        """The reader has answered a ping that left when this window opened."""
        self._round_trip = min(self._round_trip, time.monotonic() - self._opened_at)

    def note_received(self, count: int) -> None:
        """The reader has the first `count` chunks."""
        now = time.monotonic()
        self._received = max(self._received, min(count, self.sent))
        while len(self._sent_at) > self.sent - self._received:
            self._round_trip = min(self._round_trip, now - self._sent_at.popleft())
            self._received_at.append(now)

    def has_room(self, is_behind: bool) -> bool:
        """A reader that has never answered is not held back, because it may never do so."""
        if self.sent == self._received or not self._has_heard:
            return True
        if is_behind:
            return len(self._sent_at) < self._size
        return len(self._sent_at) <= self._size or time.monotonic() - self._sent_at[0] < _GRACE_S

    @property
    def _has_heard(self) -> bool:
        return self._round_trip < math.inf

    @property
    def _size(self) -> int:
        """Twice what fills the link, so that it can grow if the link would carry more."""
        receipts = self._received_at
        if len(receipts) < 2:
            return 1
        chunks_a_second = (len(receipts) - 1) / max(receipts[-1] - receipts[0], self._round_trip, 1e-6)
        return 1 + round(2 * self._round_trip * chunks_a_second)
