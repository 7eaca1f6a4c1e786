"""What happens at each tick."""

import asyncio
import copy
import math
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from worldsvc.client.connection import Message
from worldsvc.client.control.delay import Delay
from worldsvc.client.control.frames import FrameHistory
from worldsvc.client.control.steps import StepPipeline
from worldsvc.client.handle import SessionHandle
from worldsvc.protocol.description import Mode
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.policy import MAX_HORIZON, Policy

Action: TypeAlias = NDArray[np.float32]

_MOST_IN_FLIGHT = 6
_GUESSED_STEP_S = 0.15  # Until the first answer has come.
_DOUBTS_SOCKET_AFTER = 1 / 3  # Of the timeout.


@dataclass(frozen=True)
class Report:
    ticks: int  # Calls of `act`.
    held: int  # Those on which no action was ready, so that the robot got the safe one.
    delay: int  # How many ticks an answer is expected to take.
    realtime: bool  # Whether the server has set aside the device time that this robot needs.


@dataclass(frozen=True)
class _Request:
    tick: int
    promised_until: int  # The first tick that its answer decides.
    ends_at: int  # The first tick that its answer will have no row for.
    answer: Future[Message | None]


class ControlLoop:
    """`start` runs on the client's event loop. `tick` may run on any one thread, and never waits."""

    def __init__(self, session: SessionHandle, hz: float, timeout: float) -> None:
        if not 0 < hz < math.inf:
            raise ValueError(f"hz must be a positive number; got {hz}")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout}")
        mode = Mode.model_validate(session._described_mode)
        if "actions" not in mode.outputs:
            raise ServiceError(Code.UNSUPPORTED, f"the mode {session.mode} of {session.model} gives no actions")
        self._session = session
        self._hz = hz
        self._timeout = timeout
        self._policy = _with_action_kind(mode.policy, session._described_model)
        self._cameras = [name for name, field in mode.inputs.items() if field.kind == "frames"]
        self._chunk_rows = next(iter(mode.outputs["actions"].shape), 1)
        self._steps = StepPipeline(session._connection, session.id, session._position)
        self._requests: deque[_Request] = deque()  # Those that are not answered yet.
        self._epoch: int | None = None
        self._delay = Delay(0)
        self._ticks = 0
        self._held = 0
        self._is_realtime = False

    @property
    def report(self) -> Report:
        return Report(self._ticks, self._held, self._delay.expected, self._is_realtime)

    @property
    def has_started(self) -> bool:
        """After a reset or a rewind it starts again, because its plan and its frames are of another episode."""
        return self._epoch == self._session._position.epoch

    async def start(self, inputs: dict[str, Any], prompt: str | None) -> Action:
        """The first tick, which waits for its answer."""
        self.stop()
        self._event_loop = asyncio.get_running_loop()
        self._frames = FrameHistory(self._cameras, self._policy)
        self._frames.add(inputs)
        self._now = self._ticks
        self._asked_at = self._now
        self._plan: deque[Action] = deque()  # From this tick on.
        self._idle_ticks: set[int] = set()  # Those on which it has promised to stand still.
        self._held_since: float | None = None
        self._has_doubted_socket = False
        self._prompt = prompt  # Until an answer shows that it is in force.
        self._prompted_at = self._now
        self._sent_prompt = prompt
        try:
            async with asyncio.timeout(self._timeout):
                await self._ask_first(inputs)
        except TimeoutError:
            raise TimeoutError(f"the first actions have not come within {self._timeout:g} s") from None
        self._epoch = self._session._position.epoch
        self._ticks += 1
        return self._next_action()

    def tick(self, inputs: dict[str, Any], prompt: str | None) -> Action:
        self._now = self._ticks
        self._ticks += 1
        self._frames.add(inputs)
        if prompt is not None:
            self._prompt = prompt
            self._prompted_at = self._now
        try:
            self._take_answers()
        except Exception:
            self._pass_tick()
            raise
        if self._is_time_to_ask():
            self._ask(inputs)
        return self._next_action()

    def stop(self) -> None:
        """Requests that have left are still carried out. Their answers are dropped."""
        self._epoch = None
        while self._requests:
            self._requests.pop().answer.cancel()

    # Asking.

    async def _ask_first(self, inputs: dict[str, Any]) -> None:
        chunk = None
        while chunk is None:
            pinged = time.monotonic()
            await self._steps.find_position()
            asked = time.monotonic()
            self._delay = Delay(self._in_ticks(asked - pinged + _GUESSED_STEP_S))
            chunk = await self._steps.step(self._fields(inputs, self._control(self._rows_to_ask())))
        self._take(chunk, delay=self._in_ticks(time.monotonic() - asked))

    def _is_time_to_ask(self) -> bool:
        most_in_flight = 1 if self._steps.is_in_doubt else _MOST_IN_FLIGHT
        if len(self._requests) >= most_in_flight:
            return False
        waited = self._now - self._asked_at
        has_new_prompt = self._prompt not in (None, self._sent_prompt)
        return waited % self._unit == 0 and (has_new_prompt or waited >= self._interval)

    @property
    def _unit(self) -> int:
        """Requests lie a multiple of so many ticks apart, which keeps the frames in the history evenly spaced."""
        return self._chunk_rows if self._policy.promises == "imagined" else self._policy.frame_stride

    @property
    def _interval(self) -> int:
        """A model that imagines is asked for each chunk, and its plan grows with the delay. Others are asked late."""
        unit = self._unit
        shortest = unit * math.ceil(self._delay.shortest_interval / unit)
        if self._policy.promises == "imagined":
            return shortest
        return max(self._delay.longest_interval(self._chunk_rows) // unit * unit, shortest)

    def _rows_to_ask(self) -> int:
        rows = self._chunk_rows
        if self._policy.promises != "imagined":
            return rows
        return rows * min(math.ceil(self._delay.horizon(self._interval) / rows), MAX_HORIZON // rows)

    def _ask(self, inputs: dict[str, Any]) -> None:
        rows = self._rows_to_ask()
        # For so many ticks it has actions, or will have when the answers that are under way have come.
        planned = max([len(self._plan), *(request.ends_at - self._now for request in self._requests)])
        control = self._control(rows)
        control["deadline"] = max(planned - self._delay.on_the_link, 0) / self._hz
        promised = 0
        if self._policy.promises != "ignored":
            promised = min(self._delay.ticks_to_promise(planned), rows - 1)
            control |= self._promise(planned, promised)
        answer = asyncio.run_coroutine_threadsafe(self._steps.step(self._fields(inputs, control)), self._event_loop)
        self._requests.append(_Request(self._now, self._now + promised, self._now + rows, answer))
        self._asked_at = self._now
        self._sent_prompt = self._sent_prompt if self._prompt is None else self._prompt

    def _control(self, rows: int) -> dict[str, Any]:
        return {"tick": self._now, "horizon": rows if self._policy.promises == "imagined" else 0}

    def _promise(self, planned: int, promised: int) -> dict[str, Any]:
        """What the robot will do until the answer comes."""
        self._idle_ticks.update(range(self._now + planned, self._now + promised))
        return {
            "plan": np.stack(self._plan or [self._policy.safe_action(self._last)]),
            "promised": promised,
            "pending": self._requests[-1].tick if self._requests else None,
        }

    def _fields(self, inputs: dict[str, Any], control: dict[str, Any]) -> dict[str, Any]:
        others = {name: copy.deepcopy(value) for name, value in inputs.items() if name not in self._cameras}
        frames = self._frames.for_step(self._now - self._asked_at)
        return {"inputs": others | frames, "prompt": self._prompt, "control": control}

    # Answers.

    def _take_answers(self) -> None:
        while self._requests and self._requests[0].answer.done():
            request = self._requests.popleft()
            if (chunk := request.answer.result()) is not None:
                self._take(chunk, delay=self._now - request.tick)

    def _take(self, chunk: Message, delay: int) -> None:
        actions = np.array(chunk["outputs"]["actions"], np.float32, ndmin=2)
        if len(actions) == 1:  # Its own tick has always passed, so a single row serves for the next.
            actions = actions.repeat(2, axis=0)
        if self._policy.promises != "imagined":
            self._chunk_rows = len(actions)
        self._plan = deque(actions[self._now - chunk["tick"] :])
        self._delay.note(delay, in_server=self._in_ticks(chunk["timing"]["total_ms"] / 1000))
        self._is_realtime = chunk["realtime"]
        if chunk["tick"] >= self._prompted_at:
            self._prompt = None

    # Acting.

    def _next_action(self) -> Action:
        is_idle = self._now in self._idle_ticks
        self._idle_ticks.discard(self._now)
        if self._plan:
            self._last = self._plan.popleft()
            self._held += is_idle
            self._held_since = None
            self._has_doubted_socket = False
        else:
            self._held += 1
            self._check_patience()
            self._last = self._policy.safe_action(self._last)
        return self._last.copy()

    def _pass_tick(self) -> None:
        """The robot gets an error in place of this tick's action."""
        self._held += 1
        if self._plan:
            self._plan.popleft()

    def _check_patience(self) -> None:
        if self._policy.action_kind is None:
            raise TimeoutError(
                f"no action is ready, and {self._session.model} does not say whether its actions are positions or "
                "velocities, so none is known to be safe; its adapter should give Policy.action_kind"
            )
        self._held_since = self._held_since or time.monotonic()
        waited = time.monotonic() - self._held_since
        if waited > self._timeout:
            raise TimeoutError(f"no action has been ready for {self._timeout:g} s: {self._why_held()}")
        is_silent = bool(self._requests) and self._now - self._requests[0].tick > 2 * self._delay.expected
        if is_silent and waited > _DOUBTS_SOCKET_AFTER * self._timeout and not self._has_doubted_socket:
            self._has_doubted_socket = True  # A link can die without a word, and TCP takes minutes to notice.
            self._event_loop.call_soon_threadsafe(self._session._connection.drop_socket)

    def _why_held(self) -> str:
        if self._delay.expected < self._chunk_rows or self._policy.promises == "imagined":
            return "the server does not answer"
        return f"answers take {self._delay.expected} ticks, and a chunk lasts only {self._chunk_rows}; lower hz"

    def _in_ticks(self, seconds: float) -> int:
        return math.ceil(seconds * self._hz)


def _with_action_kind(policy: Policy, model: dict[str, Any]) -> Policy:
    """An adapter may state the kind only as robot clients read it, in an `action_space` such as `joint_position`."""
    action_space = str((model["robot_metadata"] or {}).get("action_space"))
    kind = action_space.rpartition("_")[2]
    if policy.action_kind is None and kind in ("position", "velocity"):
        return policy.model_copy(update={"action_kind": kind})
    return policy
