"""Checking which outputs a client chooses, and a rollout's plans, before any work is done."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from worldsvc.protocol import messages
from worldsvc.protocol.description import Mode
from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief
from worldsvc.server.validation import pixels_to_convert, refuse_unknown, validate

_AXES = ("candidates", "steps")


def inputs_for_outputs(outputs: list[str] | None, mode: Mode) -> dict[str, Any]:
    """Refuses an unknown output. A policy predicts video only with `return_frames`, which naming it implies."""
    for name in outputs or ():
        if name not in mode.outputs:
            raise bad_input("outputs", f"there is no output {brief(name)}; the outputs are {', '.join(mode.outputs)}")
    wants_video = not {"frames", "latents"}.isdisjoint(outputs or ())
    return {"return_frames": True} if wants_video and "return_frames" in mode.inputs else {}


class Plans:
    """Constructing it checks only the axes and the limits. A text, a flag or an integer holds for all steps."""

    def __init__(self, request: messages.Rollout, mode: Mode) -> None:
        refuse_unknown(request.inputs, [*mode.inputs, *mode.ignored])
        given = {name: value for name, value in request.inputs.items() if name in mode.inputs and value is not None}
        self._fields = mode.inputs
        self._shared = {name: value for name, value in given.items() if isinstance(value, str | int)}
        self._varying = {name: value for name, value in given.items() if name not in self._shared}
        self._shared |= inputs_for_outputs(request.outputs, mode)
        self._prompt = {} if request.prompt is None else {"prompt": request.prompt}
        self._candidates, self._steps = _agreed_axes(request, self._varying)

    def pixels(self) -> Iterator[int]:
        for _, _, inputs in self._each_step():
            yield from pixels_to_convert(inputs, self._fields)

    def validate(self) -> list[list[dict[str, Any]]]:
        plans: list[list[dict[str, Any]]] = [[] for _ in range(self._candidates)]
        for candidate, step, inputs in self._each_step():
            try:
                plans[candidate].append(self._prompt | validate(inputs, self._fields))
            except ServiceError as error:
                where = f"inputs are [candidates, steps, ...], and this is candidate {candidate}'s step {step}"
                raise ServiceError(error.code, f"{error.message} ({where})", error.field) from error
        return plans

    def _each_step(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        for candidate, step in np.ndindex(self._candidates, self._steps):
            yield candidate, step, self._shared | {name: each[candidate][step] for name, each in self._varying.items()}


def _agreed_axes(request: messages.Rollout, varying: Mapping[str, Any]) -> tuple[int, int]:
    """How many candidates and steps there are. All that says so must agree."""
    claims: tuple[dict[str, int], ...] = ({}, {})
    for name, value in varying.items():
        claims[0][name], claims[1][name] = _axes_of(name, value)
    if request.seeds is not None:
        claims[0]["seeds"] = len(request.seeds)
    if request.steps is not None:
        claims[1]["steps"] = request.steps
    if not claims[1]:
        raise bad_input("steps", "give it, or an input of the shape [candidates, steps, ...]")
    limits = messages.MAX_CANDIDATES, messages.MAX_ROLLOUT_STEPS
    candidates, steps = map(_agreed, _AXES, claims, limits)
    if candidates * steps > messages.MAX_STEPS_IN_ALL:
        problem = (
            f"{candidates} candidates of {steps} steps are more than the limit of {messages.MAX_STEPS_IN_ALL} steps"
        )
        raise ServiceError(Code.TOO_LARGE, f"{problem} in all")
    return candidates, steps


def _agreed(axis: str, claims: Mapping[str, int], limit: int) -> int:
    (first, length), *others = claims.items() or [("", 1)]
    for name, other in others:
        if other != length:
            raise bad_input(name, f"it has {other} {axis}, and {first} has {length}")
    if not length:
        raise bad_input(first, f"it has no {axis}")
    if length > limit:
        raise ServiceError(Code.TOO_LARGE, f"{first}: it has {length} {axis}, and the limit is {limit}", first)
    return length


def _axes_of(name: str, value: Any) -> tuple[int, int]:
    if isinstance(value, np.ndarray) and value.ndim >= len(_AXES):
        return value.shape[0], value.shape[1]
    if not isinstance(value, list) or not all(isinstance(each, list) or np.ndim(each) for each in value):
        raise bad_input(name, "expected the axes [candidates, steps, ...]")
    lengths = set(map(len, value))
    if len(lengths) > 1:
        raise bad_input(name, f"its candidates have from {min(lengths)} to {max(lengths)} steps, and need as many each")
    return len(value), max(lengths, default=0)
