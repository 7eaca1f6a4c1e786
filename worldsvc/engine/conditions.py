"""Waiting for a condition. Unlike `asyncio.Condition` it has no lock, so a plain function can announce a change."""

import asyncio
from collections.abc import Callable

from worldsvc.slices import T


class Signal:
    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def next(self) -> None:
        await self._next.wait()

    async def until(self, condition: Callable[[], T | None]) -> T:
        while not (value := condition()):
            await self.next()
        return value
