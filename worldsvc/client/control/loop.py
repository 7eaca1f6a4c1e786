"""What a robot gets at each tick: an action, or an error if it has had none for too long."""

import asyncio
import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

from worldsvc.client.compat import time_limit
from worldsvc.client.control.episode import Action, Episode
from worldsvc.client.control.policy import read_policy
from worldsvc.client.control.steps import StepPipeline
from worldsvc.client.handle import SessionHandle
from worldsvc.protocol.actions import ActionKinds

_DOUBTS_SOCKET_AFTER = 1 / 3  # Of the timeout.
_UNKNOWN_KIND = (
    "{} does not say whether its actions are positions or velocities, so none is known to be safe; "
    "give the controller an action_kind"
)


@dataclass(frozen=True)
class Report:
    ticks: int  # Calls of `act`.
    held: int  # Those on which no action was ready, so that the robot got the safe one.
    delay: int  # How many ticks an answer is expected to take.
    realtime: bool  # Whether the server has set aside the device time that this robot needs.


class ControlLoop:
    """`start` runs on the client's event loop. `tick` may run on any one thread, and never waits."""

    _episode: Episode

    def __init__(self, session: SessionHandle, hz: float, timeout: float, action_kind: ActionKinds | None) -> None:
        if not 0 < hz < math.inf:
            raise ValueError(f"hz must be a positive number; got {hz}")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout}")
        self._session = session
        self._policy = read_policy(session, action_kind)
        if self._policy.action_kind is None:
            warnings.warn(_UNKNOWN_KIND.format(session.model), stacklevel=3)
        self._hz = hz
        self._timeout = timeout
        self._steps = StepPipeline(session._connection, session.id, session._position)
        self._epoch: int | None = None  # The episode's, while there is one.
        self._held_since: float | None = None
        self._has_dropped_socket = False
        self.report = Report(ticks=0, held=0, delay=0, realtime=False)

    @property
    def has_started(self) -> bool:
        """After a reset or a rewind it starts again, because its plan and its frames are of another episode."""
        return self._epoch == self._session._position.epoch

    async def start(self, inputs: dict[str, Any], prompt: str | None) -> Action:
        self.stop()
        self._event_loop = asyncio.get_running_loop()
        self._episode = Episode(self._policy, self._steps, self._hz)
        async with time_limit(self._timeout, "the first actions have not come"):
            await self._episode.begin(inputs, prompt)
        self._epoch = self._session._position.epoch
        return self._act()

    def tick(self, inputs: dict[str, Any], prompt: str | None) -> Action:
        try:
            self._episode.advance(inputs, prompt)
        except Exception:  # The robot gets the error in place of this tick's action.
            self._episode.next_action()
            self._count_tick(is_held=True)
            raise
        return self._act()

    def stop(self) -> None:
        if self._epoch is not None:
            self._episode.end()
        self._epoch = None

    def _act(self) -> Action:
        action, is_held = self._episode.next_action()
        self._count_tick(is_held)
        if not is_held:
            self._held_since = None
            self._has_dropped_socket = False
            return action
        if self._policy.action_kind is None:
            raise TimeoutError(f"no action is ready, and {_UNKNOWN_KIND.format(self._session.model)}")
        self._held_since = self._held_since or time.perf_counter()
        waited = time.perf_counter() - self._held_since
        if waited > self._timeout:
            raise TimeoutError(f"no action has been ready for {self._timeout:g} s: {self._why_held()}")
        if waited > _DOUBTS_SOCKET_AFTER * self._timeout:
            self._drop_a_silent_socket()
        return action

    def _count_tick(self, is_held: bool) -> None:
        episode = self._episode
        ticks = self.report.ticks + 1
        held = self.report.held + is_held
        self.report = Report(ticks, held, episode.delay.expected, episode.is_realtime and not is_held)

    def _drop_a_silent_socket(self) -> None:
        """A link can die without a word, and TCP takes minutes to notice."""
        if self._episode.is_answer_overdue and not self._has_dropped_socket:
            self._has_dropped_socket = True
            self._event_loop.call_soon_threadsafe(self._session._connection.drop_socket)

    def _why_held(self) -> str:
        episode = self._episode
        if episode.is_answer_overdue:
            return "the server does not answer"
        return f"answers take {episode.delay.expected} ticks, and their actions have passed by then; tick more slowly"
