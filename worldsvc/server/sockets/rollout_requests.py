"""A connection's rollouts: their checks, their replies in parts, and their cancelling."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from worldsvc.engine.engine import Engine
from worldsvc.engine.image_threads import run_on_image_thread
from worldsvc.engine.rollouts import Rollout
from worldsvc.engine.session import Session
from worldsvc.ipc.sessions import Futures
from worldsvc.media.images import MAX_PIXELS
from worldsvc.protocol import messages
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.server.plans import Plans

Send = Callable[[dict[str, Any]], Awaitable[None]]


class RolloutRequests:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[Session, Rollout] = {}  # A session's requests come one at a time.
        self._cancelled_at: WeakKeyDictionary[Session, float] = WeakKeyDictionary()
        self._is_connected = True

    async def run(self, session: Session, request: messages.Rollout, arrived_at: float, send: Send) -> None:
        plans = await self._validate(Plans(request, session.mode))
        rollout = Rollout(session, plans, request.seeds, request.outputs, request.last_only)
        if not self._is_connected or arrived_at <= self._cancelled_at.get(session, -math.inf):
            rollout.cancel()
        self._running[session] = rollout
        try:
            await rollout.run(self._engine, partial(_send_part, send, len(plans)))
        finally:
            del self._running[session]

    def cancel(self, session: Session, arrived_at: float) -> None:
        """Also those that came earlier and still wait for their turn."""
        self._cancelled_at[session] = arrived_at
        if rollout := self._running.get(session):
            rollout.cancel()

    def disconnect(self) -> None:
        self._is_connected = False
        for rollout in self._running.values():
            rollout.cancel()

    async def _validate(self, plans: Plans) -> list[list[dict[str, Any]]]:
        pixels = await asyncio.to_thread(sum, plans.pixels())
        if pixels > MAX_PIXELS:
            raise ServiceError(
                Code.TOO_LARGE, f"its pictures have {pixels} pixels to convert, and the limit is {MAX_PIXELS}"
            )
        return await run_on_image_thread(plans.validate, pixels, is_wanted=lambda: self._is_connected)


async def _send_part(send: Send, candidates: int, first: int, part: Futures) -> None:
    timing = {f"{stage}_ms": milliseconds for stage, milliseconds in part.measurements.stages.items()}
    more = first + part.candidates < candidates
    await send({"type": "futures", "first": first, "more": more, "outputs": part.outputs, "timing": timing})
