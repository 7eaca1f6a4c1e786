"""A robot's clock."""

import itertools
import time
from collections.abc import Iterator

HZ = 15


def ticks(hz: float = HZ) -> Iterator[int]:
    """The clock starts when the first tick has been dealt with, because a robot waits for that one."""
    yield 0
    started = time.monotonic()
    for tick in itertools.count(1):
        time.sleep(max(started + tick / hz - time.monotonic(), 0))
        yield tick
