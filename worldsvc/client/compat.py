"""What the client needs of Python 3.11, also on 3.10."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator

if sys.version_info >= (3, 11):
    from asyncio import timeout
    from typing import Self
else:
    from typing import Any as Self

    from websockets.asyncio.async_timeout import timeout

__all__ = ["Self", "time_limit"]


@contextlib.asynccontextmanager
async def time_limit(seconds: float | None, problem: str) -> AsyncIterator[None]:
    """Raises the built-in `TimeoutError`, which in Python 3.10 is not asyncio's."""
    try:
        async with timeout(seconds):
            yield
    except asyncio.TimeoutError as error:
        if error.args:  # It is not this timer's, which has no message.
            raise
        raise TimeoutError(f"{problem} within {seconds:g} s") from None
