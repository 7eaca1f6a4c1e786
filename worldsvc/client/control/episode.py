"""The actions that a robot has, and the requests for its next ones, between two resets."""

import asyncio
import copy
import itertools
import math
import statistics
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
from worldsvc.client.control.policy import DrivenPolicy
from worldsvc.client.control.steps import StepPipeline
from worldsvc.protocol.actions import MAX_HORIZON, safe_action
from worldsvc.protocol.errors import Code, ServiceError

Action: TypeAlias = NDArray[np.float32]

_MOST_IN_FLIGHT = 6
_GUESSED_STEP_S = 0.15  # Until the first answer has come.
_TIMED_TICKS = 10
_REMEMBERED_TICKS = 64  # Or a chunk. After a longer silence, the model's history has a gap.


@dataclass(frozen=True)
class _Request:
    tick: int
    ends_at: int  # The first tick that its answer will have no row for.
    prompt: str | None
    answer: Future[Message | None]


class Episode:
    """It is made and begun on the client's event loop. The rest may run on any one thread, and never waits."""

    def __init__(self, policy: DrivenPolicy, steps: StepPipeline, hz: float) -> None:
        self._policy = policy
        self._steps = steps
        self._event_loop = asyncio.get_running_loop()
        self._cameras = policy.cameras
        self.chunk_rows = policy.chunk_rows
        most_ticks = max(self.chunk_rows, _REMEMBERED_TICKS)
        self._frames = FrameHistory(policy, most_ticks)
        self.is_realtime = False

        self.now = 0
        self._hz = hz
        self._tick_times: deque[float] = deque(maxlen=_TIMED_TICKS)
        self.delay = Delay(0)
        self._stalled_until = 0  # When the last answer came that was later than feared,
        self._stall_ticks = 0  # and how long it took.

        self._plan: deque[Action] = deque()  # From this tick on.
        self._idle_ticks: set[int] = set()  # Those on which it has promised to stand still.
        self._last: Action = np.zeros(0, np.float32)
        self._executed: deque[Action] = deque(maxlen=most_ticks)  # Since the last request.
        self.requests: deque[_Request] = deque()  # Those that are not answered yet.
        self._asked_at = 0

        self._prompt: str | None = None  # Until an answer shows that it is in force.
        self._prompted_at = 0
        self._sent_prompt: str | None = None

    async def begin(self, inputs: dict[str, Any], prompt: str | None) -> None:
        """The first tick, which waits for its answer."""
        self._frames.add(inputs)
        self._prompt = self._sent_prompt = prompt
        chunk = None
        while chunk is None:
            pinged = time.perf_counter()
            await self._steps.find_position()
            asked = time.perf_counter()
            self.delay = Delay(self._in_ticks(asked - pinged + _GUESSED_STEP_S))
            chunk = await self._steps.step(self._fields(inputs, self._control(self._rows_to_ask())))
        self._note_delay(chunk, self._in_ticks(time.perf_counter() - asked))
        self._take(chunk)

    def advance(self, inputs: dict[str, Any], prompt: str | None) -> None:
        """A later tick. It raises the error of a request that has failed."""
        self.now += 1
        self._time_a_tick()
        self._frames.add(inputs)
        if prompt is not None:
            self._prompt = prompt
            self._prompted_at = self.now
        self._take_answers()
        if self._is_time_to_ask():
            self._ask(inputs)

    def next_action(self) -> tuple[Action, bool]:
        """This tick's action, and whether it only keeps the robot still. Call it once a tick."""
        is_held = not self._plan or self.now in self._idle_ticks
        self._idle_ticks.discard(self.now)
        self._last = self._plan.popleft() if self._plan else safe_action(self._policy.action_kind, self._last)
        self._executed.append(self._last)
        return self._last.copy(), is_held

    def end(self) -> None:
        """Requests that have left are still carried out. Their answers are dropped."""
        while self.requests:
            self.requests.pop().answer.cancel()

    @property
    def is_answer_overdue(self) -> bool:
        return bool(self.requests) and self.now - self.requests[0].tick > 2 * self.delay.expected

    # Asking.

    def _is_time_to_ask(self) -> bool:
        most_in_flight = 1 if self._steps.is_in_doubt else _MOST_IN_FLIGHT
        if len(self.requests) >= most_in_flight:
            return False
        waited = self.now - self._asked_at
        has_new_prompt = self._prompt not in (None, self._sent_prompt)
        return waited % self._unit == 0 and (has_new_prompt or waited >= self._interval)

    @property
    def _unit(self) -> int:
        """Requests lie a multiple of so many ticks apart, which keeps the frames in the history evenly spaced."""
        policy = self._policy
        return self.chunk_rows if policy.promises == "imagined" else math.lcm(policy.frame_stride, policy.step_multiple)

    @property
    def _interval(self) -> int:
        """A model that imagines is asked for each chunk, and its plan grows with the delay. Others are asked late."""
        unit = self._unit
        shortest = unit * math.ceil(self.delay.shortest_interval / unit)
        if self._policy.promises == "imagined":
            return shortest
        return max(self.delay.longest_interval(self.chunk_rows) // unit * unit, shortest)

    def _rows_to_ask(self) -> int:
        rows = self.chunk_rows
        if self._policy.promises != "imagined":
            return rows
        return rows * min(math.ceil(self.delay.horizon(self._interval, rows) / rows), MAX_HORIZON // rows)

    def _ask(self, inputs: dict[str, Any]) -> None:
        rows = self._rows_to_ask()
        # For so many ticks it has actions, or will have when the answers that are under way have come.
        planned = max([len(self._plan), *(request.ends_at - self.now for request in self.requests)])
        control = self._control(rows)
        control["deadline"] = max(planned - self.delay.on_the_link, 0) / self._hz
        if self._policy.promises != "ignored":
            control |= self._promise(planned, min(self.delay.ticks_to_promise(planned), rows - 1))
        answer = asyncio.run_coroutine_threadsafe(self._steps.step(self._fields(inputs, control)), self._event_loop)
        self.requests.append(_Request(self.now, self.now + rows, self._prompt, answer))
        self._asked_at = self.now
        self._executed.clear()
        if self._prompt is not None:
            self._sent_prompt = self._prompt

    def _control(self, rows: int) -> dict[str, Any]:
        return {"tick": self.now, "horizon": rows if self._policy.promises == "imagined" else 0}

    def _promise(self, planned: int, promised: int) -> dict[str, Any]:
        """What the robot will do until the answer comes."""
        self._idle_ticks.update(range(self.now + planned, self.now + promised))
        return {
            "plan": np.stack(self._plan or [safe_action(self._policy.action_kind, self._last)]),
            "promised": promised,
            "pending": self.requests[-1].tick if self.requests else None,
        }

    def _fields(self, inputs: dict[str, Any], control: dict[str, Any]) -> dict[str, Any]:
        others = {name: copy.deepcopy(value) for name, value in inputs.items() if name not in self._cameras}
        if self._policy.reads_executed and self._executed:
            others["executed"] = np.stack(self._executed)
        frames = self._frames.for_step(self.now - self._asked_at)
        return {"inputs": others | frames, "prompt": self._prompt, "control": control}

    # Answers.

    def _take_answers(self) -> None:
        while self.requests and self.requests[0].answer.done():
            request = self.requests.popleft()
            if _has_refused_prompt(request) and self._prompt == request.prompt:
                self._prompt = None
            if (chunk := request.answer.result()) is not None:
                self._note_delay(chunk, self.now - request.tick)
                self._take(chunk)

    def _take(self, chunk: Message) -> None:
        actions = np.array(chunk["outputs"]["actions"], np.float32, ndmin=2)
        if len(actions) == 1:  # Its own tick has always passed, so a single row serves for the next.
            actions = actions.repeat(2, axis=0)
        if self._policy.promises != "imagined":
            self.chunk_rows = len(actions)
        self._plan = deque(actions[self.now - chunk["tick"] :])
        self.is_realtime = chunk["realtime"]
        if chunk["tick"] >= self._prompted_at:
            self._prompt = None

    # Time.

    def _note_delay(self, chunk: Message, delay: int) -> None:
        """An outage holds up every request that is under way. It counts once, or it would pass for the usual delay."""
        if chunk["tick"] < self._stalled_until and delay < self._stall_ticks:
            return
        if delay > self.delay.feared:
            self._stalled_until = self.now
            self._stall_ticks = delay
        in_server = self._in_ticks(chunk["timing"]["total_ms"] / 1000)
        self.delay.note(delay, min(in_server, delay))

    def _time_a_tick(self) -> None:
        """A simulator may run faster or slower than the rate that was stated."""
        self._tick_times.append(time.perf_counter())
        if len(self._tick_times) == _TIMED_TICKS:
            seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(self._tick_times))
            self._hz = 1 / max(seconds, 1e-6)

    def _in_ticks(self, seconds: float) -> int:
        return max(math.ceil(seconds * self._hz), 1)


def _has_refused_prompt(request: _Request) -> bool:
    error = request.answer.exception()
    return isinstance(error, ServiceError) and (error.field == "prompt" or error.code == Code.BAD_MESSAGE)
