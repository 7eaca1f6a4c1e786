"""The controller in its two forms, sync and asyncio."""

import asyncio
from typing import Any

from worldsvc.client.asynchronous import AsyncSession
from worldsvc.client.blocking import Session
from worldsvc.client.compat import Self
from worldsvc.client.control.episode import Action
from worldsvc.client.control.loop import ControlLoop, Report
from worldsvc.protocol.actions import ActionKinds


class Controller:
    """Gives a robot an action at every tick, and asks the model for the next ones in the background.

    `hz` is the number of ticks a second. If no action is ready, the robot gets one that keeps it still. After `timeout`
    seconds of that, `act` raises `TimeoutError`. `action_kind` is for a model that does not say whether its actions
    are a `position` or a `velocity`.
    """

    def __init__(
        self, session: Session, hz: float, *, timeout: float = 10, action_kind: ActionKinds | None = None
    ) -> None:
        self._event_loop = session._loop
        self._control = ControlLoop(session._session, hz, timeout, action_kind)

    @property
    def report(self) -> Report:
        return self._control.report

    def act(self, *, prompt: str | None = None, **inputs: Any) -> Action:
        """Call it once a tick, with one frame for each camera. Only the first call waits.

        A `prompt` stays in force. If the server has refused an earlier tick's inputs, this raises `ServiceError`.
        """
        self._event_loop.check_open()
        if self._control.has_started:
            return self._control.tick(inputs, prompt)
        return self._event_loop.run(self._control.start(inputs, prompt))

    def close(self) -> None:
        """The session stays open."""
        if not self._event_loop.closed:
            self._control.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncController:
    """`Controller` for an `AsyncSession`. Its requests go out while the caller awaits its next tick."""

    def __init__(
        self, session: AsyncSession, hz: float, *, timeout: float = 10, action_kind: ActionKinds | None = None
    ) -> None:
        self._control = ControlLoop(session, hz, timeout, action_kind)

    @property
    def report(self) -> Report:
        return self._control.report

    async def act(self, *, prompt: str | None = None, **inputs: Any) -> Action:
        if not self._control.has_started:
            return await self._control.start(inputs, prompt)
        action = self._control.tick(inputs, prompt)
        await asyncio.sleep(0)  # Its caller may never await anything else.
        return action

    async def close(self) -> None:
        self._control.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
