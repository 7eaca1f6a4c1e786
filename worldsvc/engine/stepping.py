"""Running one step, for a client, a robot or a stream."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from worldsvc.engine.engine import Engine
from worldsvc.engine.performance import performance_record
from worldsvc.engine.session import InputTaken, Result, Session
from worldsvc.ipc.messages import Interim
from worldsvc.ipc.sessions import (
    ActionPlan,
    Deadline,
    DeferredFrames,
    EarlyFrames,
    InputsChosen,
    RecallStep,
    RunStep,
    StepOutput,
    StreamInput,
)
from worldsvc.media.payload import Payload, as_uint8, count_frames
from worldsvc.metadata import SessionMetadata


@dataclass
class Step:
    inputs: dict[str, Any]
    prompt: str | None  # None leaves the session's in force.
    input: int | None  # The number by which the client knows these inputs.
    token: str | None = None
    repeatable: bool = False
    deadline: float | None = None  # On the monotonic clock.
    plan: ActionPlan | None = None
    outputs: list[str] | None = None
    robot_asked_at: float | None = None  # For a controller's step.
    is_streamed: bool = False
    input_arrived_at: float | None = None  # In a stream, if this is the first step to use the input.
    on_replaced: Callable[[StreamInput], None] | None = None  # In a stream: the worker has taken newer controls.
    has_begun: bool = False  # The worker has been heard from, so it has chosen its inputs.
    may_defer_frames: bool = False
    on_deferred_frames: Callable[[Payload], None] | None = None  # If the last step deferred its frames.


@dataclass(frozen=True)
class Answered:
    """A step that the worker has committed."""

    step: Step
    metadata: SessionMetadata  # As the step left it.
    output: StepOutput
    started: float

    @property
    def frames(self) -> int:
        return count_frames(self.output.outputs)

    @property
    def is_deferred(self) -> bool:
        return "deferred_frame_count" in self.output.outputs


async def advance(engine: Engine, session: Session, step: Step) -> Result:
    """The caller holds the session's turn."""
    return announce(engine, session, await run(engine, session, step))


async def run(engine: Engine, session: Session, step: Step) -> Answered:
    started = time.perf_counter()
    request = _request(engine, session, step)

    def hear(news: Interim) -> None:
        step.has_begun = True
        if isinstance(news, StreamInput):
            _replace_input(step, request, news)
        elif isinstance(news, InputsChosen):
            session.announce(InputTaken(step.input))
        elif isinstance(news, EarlyFrames):
            early = _result(engine, session, request.after, step, {"frames": as_uint8(news.frames)})
            session.announce(replace(early, early_offset=news.offset))
        elif isinstance(news, DeferredFrames) and step.on_deferred_frames is not None:
            step.on_deferred_frames(news.frames)

    output = await engine.call(session, request, hear)
    return Answered(step, session.metadata, output, started)


def announce(engine: Engine, session: Session, answered: Answered) -> Result:
    engine.time_budget.note_step(session, answered.output.device_seconds, answered.frames)
    if answered.step.deadline is not None and time.monotonic() > answered.step.deadline:
        session.late_chunks += 1
        engine.metrics.late_chunks.labels(session.model.name).inc()
    result = _whole_result(engine, session, answered)
    session.frames += answered.frames
    engine.performance_log.add(result.performance)
    engine.metrics.observe("step", result.performance)
    session.announce(result)
    return result


async def recall(engine: Engine, session: Session) -> Result:
    """The last step's result. The caller holds the session's turn."""
    started = time.perf_counter()
    output = await engine.call(session, RecallStep(session.metadata))
    answered = Answered(Step({}, None, input=session.metadata.steps - 1), session.metadata, output, started)
    return replace(_whole_result(engine, session, answered), first_frame=max(session.frames - answered.frames, 0))


def _request(engine: Engine, session: Session, step: Step) -> RunStep:
    before = session.metadata
    prompt = before.prompt if step.prompt is None else step.prompt
    after = session.next_metadata(steps=before.steps + 1, prompt=prompt, token=step.token, repeatable=step.repeatable)
    deadline = None
    is_promised = engine.time_budget.is_promised(session)
    # A stream without a promise is always late. With its deadlines, it would get ahead of every client in lock-step.
    if step.deadline is not None and (is_promised or not step.is_streamed):
        deadline = Deadline(step.deadline - time.monotonic(), is_promised)
    return RunStep(
        session=before,
        after=after,
        inputs={**step.inputs, "prompt": prompt},
        deadline=deadline,
        plan=step.plan,
        outputs=step.outputs,
        is_streamed=step.is_streamed,
        sends_early_frames=session.early_readers > 0,
        may_defer_frames=step.may_defer_frames,
        tells_inputs_chosen=step.is_streamed and session.input_readers > 0,
        sends_deferred_frames=step.on_deferred_frames is not None,
    )


def _replace_input(step: Step, request: RunStep, newer: StreamInput) -> None:
    """The request changes too, because it goes to the next worker if this one dies."""
    assert step.on_replaced is not None
    step.on_replaced(newer)
    step.input = newer.number
    step.input_arrived_at = newer.arrived_at
    request.inputs.clear()
    request.inputs.update(newer.values, prompt=request.after.prompt)


def _whole_result(engine: Engine, session: Session, answered: Answered) -> Result:
    metadata = answered.metadata
    outputs = answered.output.outputs
    transport_dtype = None
    if "frames" in outputs:
        transport_dtype = outputs["frames"]["dtype"]
        outputs = outputs | {"frames": as_uint8(outputs["frames"])}
    total_ms = 1000 * (time.perf_counter() - answered.started)
    name = f"{metadata.id}/{metadata.steps - 1}"
    measurements = answered.output.measurements
    performance = performance_record(name, metadata.model, measurements, total_ms, answered.frames, transport_dtype)
    return replace(_result(engine, session, metadata, answered.step, outputs), performance=performance)


def _result(engine: Engine, session: Session, after: SessionMetadata, step: Step, outputs: dict[str, Any]) -> Result:
    return Result(
        change=after.change,
        index=after.steps - 1,
        epoch=after.epoch,
        prompt=after.prompt,
        input=step.input,
        input_arrived_at=step.input_arrived_at,
        dropped_inputs=session.dropped_inputs,
        first_frame=session.frames,
        outputs=outputs,
        is_streamed=step.is_streamed,
        realtime=engine.time_budget.is_promised(session),
    )
