"""How late the answers come, and so when to ask and how far ahead."""

import math
import statistics
from collections import deque

_SAMPLES = 9
_TRUSTED_SAMPLES = 4  # Fewer do not show how much the delay varies.
_JITTER = 0.5  # The share of the link's delay by which an answer may be late.
_SPARE_TICKS = 2
_USUALLY_IN_FLIGHT = 4
_MOST_SLOWDOWN = 3


class Delay:
    """From the latest answers, in ticks."""

    def __init__(self, guess: int) -> None:
        self._delays = deque([guess], maxlen=_SAMPLES)
        self._server_times = deque([0], maxlen=_SAMPLES)
        self._shortest_server_time = 0
        self._is_guess = True

    def note(self, delay: int, in_server: int) -> None:
        """An answer came `delay` ticks after its observation. The server had it for `in_server` of those."""
        if self._is_guess:
            self._delays.clear()
            self._server_times.clear()
            self._shortest_server_time = in_server
            self._is_guess = False
        self._delays.append(delay)
        self._server_times.append(in_server)
        self._shortest_server_time = min(self._shortest_server_time, in_server)

    @property
    def expected(self) -> int:
        """By then the next answer should have come. One answer that was much later than usual says nothing."""
        return min(max(self._delays), math.ceil((1 + _JITTER) * _usual(self._delays)))

    @property
    def feared(self) -> int:
        """A later answer than this has met a mishap."""
        return self._expected_if_slowed + self._jitter + _SPARE_TICKS

    @property
    def on_the_link(self) -> int:
        return max(self.expected - self._in_server, 0)

    @property
    def shortest_interval(self) -> int:
        """Requests that came more often would only queue behind each other."""
        in_server = min(self._in_server, self._server_times[-1])
        return max(in_server, math.ceil(self.expected / _USUALLY_IN_FLIGHT), 1)

    def longest_interval(self, rows: int) -> int:
        """After so many ticks the next request must leave, or a chunk of `rows` will run out before it is answered.

        Asking more often takes more of the device, so this allows only for the jitter that has been seen.
        """
        seen = self.expected - min(self._delays)
        jitter = self._jitter if len(self._delays) < _TRUSTED_SAMPLES else min(seen, self._jitter)
        return rows - self._expected_if_slowed - jitter - _SPARE_TICKS

    def horizon(self, interval: int, chunk_rows: int) -> int:
        """How many rows last until the answer to the next request, which leaves `interval` ticks after this one.

        A longer horizon takes longer to imagine. If the server cannot keep up, the two would grow without end, and
        the robot would drive blind. So only a bounded part of the server's time counts.
        """
        excess = max(self._in_server - _MOST_SLOWDOWN * self._shortest_server_time - chunk_rows, 0)
        return max(interval - excess, chunk_rows) + self.feared - excess

    def ticks_to_promise(self, planned: int) -> int:
        """A promise beyond the plan is one to stand still. So it goes only as far as no answer can have come."""
        return max(min(self.expected, planned), min(self._delays))

    @property
    def _expected_if_slowed(self) -> int:
        """One late answer may be the first of many. It may also have met an outage, so it counts only in part."""
        return max(self.expected, min(self._delays[-1], _MOST_SLOWDOWN * (self.expected + _SPARE_TICKS)))

    @property
    def _jitter(self) -> int:
        return math.ceil(_JITTER * self.on_the_link)

    @property
    def _in_server(self) -> int:
        return _usual(self._server_times)


def _usual(samples: deque[int]) -> int:
    """The median, unless the last two lie on one side of it, as when a link has changed for good."""
    return statistics.median_low([statistics.median_low(samples), *list(samples)[-2:]])
