"""How late the answers come, and so when to ask and how far ahead."""

import math
import statistics
from collections import deque

_SAMPLES = 9
_JITTER = 1.5  # An answer later than this many usual delays is a mishap, and says nothing of the next.
_SPARE_TICKS = 2
_USUALLY_IN_FLIGHT = 4


class Delay:
    """From the latest answers, in ticks."""

    def __init__(self, guess: int) -> None:
        self._delays = deque([guess], maxlen=_SAMPLES)
        self._server_times = deque([0], maxlen=_SAMPLES)
        self._is_guess = True

    def note(self, delay: int, in_server: int) -> None:
        """An answer came `delay` ticks after its observation. The server had it for `in_server` of those."""
        if self._is_guess:
            self._delays.clear()
            self._server_times.clear()
            self._is_guess = False
        self._delays.append(delay)
        self._server_times.append(in_server)

    @property
    def expected(self) -> int:
        """By then the next answer should have come."""
        return min(max(self._delays), math.ceil(_JITTER * statistics.median_low(self._delays)))

    @property
    def on_the_link(self) -> int:
        return max(self.expected - self._in_server, 0)

    @property
    def shortest_interval(self) -> int:
        """Requests that came more often would only queue behind each other."""
        return max(self._in_server, math.ceil(self.expected / _USUALLY_IN_FLIGHT), 1)

    def longest_interval(self, rows: int) -> int:
        """After so many ticks the next request must leave, or a chunk of `rows` will run out before it is answered."""
        return rows - self._feared - _SPARE_TICKS

    def horizon(self, interval: int) -> int:
        """How many rows last until the answer to the next request, which leaves `interval` ticks after this one."""
        return interval + self._feared + _SPARE_TICKS

    def ticks_to_promise(self, planned: int) -> int:
        """A promise beyond the plan is one to stand still. So it goes only as far as no answer can have come."""
        return max(min(self.expected, planned), min(self._delays))

    @property
    def _feared(self) -> int:
        """The newest sample counts too, because the link may have become slower for good."""
        return math.ceil(_JITTER * max(self.expected, self._delays[-1]))

    @property
    def _in_server(self) -> int:
        return statistics.median_low(self._server_times)
