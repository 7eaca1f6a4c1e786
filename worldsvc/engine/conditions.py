"""Waiting for a condition, where whoever changes it cannot wait for a lock as `asyncio.Condition` would have them."""

import asyncio
from collections.abc import Callable

from worldsvc.slices import T


class Changes:
    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(self, condition: Callable[[], T | None]) -> T:
        while not (value := condition()):
            await self._next.wait()
        return value
