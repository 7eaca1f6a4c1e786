"""Sending a rollout to the worker in parts, so that neither process ever holds all of its outputs."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from worldsvc.engine.actions import check_lockstep
from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Session
from worldsvc.ipc.sessions import CancelRollout, Futures, RunRollout
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.sizes import format_bytes

MAX_CANDIDATE_BYTES = 256 << 20  # Of outputs. A part has at least one candidate's.
MAX_BYTES = 4 << 30
_PART_BYTES = 16 << 20
_PART_CANDIDATES = 64
_FRAMES_IN_A_LATENT = 4


@dataclass
class Rollout:
    session: Session
    plans: list[list[dict[str, Any]]]  # Each candidate's inputs for each step.
    seeds: list[int] | None
    outputs: list[str] | None
    last_only: bool
    _is_cancelled = False
    _has_turn = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._has_turn and (worker := self.session.worker):
            worker.tell(CancelRollout(self.session.key))

    async def run(self, engine: Engine, send: Callable[[int, Futures], Awaitable[None]]) -> None:
        """`send` is given each part, with the number of its first candidate. The next waits until it returns."""
        async with self.session.turn:
            check_lockstep(self.session)
            size = self._part_size(engine)
            self._has_turn = True
            try:
                for first in range(0, len(self.plans), size):
                    await send(first, await self._run_part(engine, slice(first, first + size)))
            finally:
                self._has_turn = False

    async def _run_part(self, engine: Engine, part: slice) -> Futures:
        if self._is_cancelled:
            raise ServiceError(Code.CANCELLED, "the rollout was cancelled")
        metadata = self.session.metadata
        plans = [[{"prompt": metadata.prompt} | inputs for inputs in plan] for plan in self.plans[part]]
        request = RunRollout(metadata, plans, self.seeds and self.seeds[part], self.outputs, self.last_only)
        try:  # Not through `engine.call`, which ends a session whose requests keep failing.
            return await engine.dispatcher.send(self.session, request)
        except ServiceError as error:
            self.session.check_alive()
            if error.code == Code.SESSION_LOST:
                raise ServiceError(
                    Code.INTERNAL, "the rollout kept killing workers; the session is as it was"
                ) from error
            raise

    def _part_size(self, engine: Engine) -> int:
        candidate_bytes = self._step_bytes(engine) * (1 if self.last_only else len(self.plans[0]))
        sizes = {
            "one candidate's outputs": (candidate_bytes, MAX_CANDIDATE_BYTES),
            "the outputs": (candidate_bytes * len(self.plans), MAX_BYTES),
        }
        for what, (nbytes, limit) in sizes.items():
            if nbytes > limit:
                problem = f"{what} would take {format_bytes(nbytes)}, and the limit is {format_bytes(limit)}"
                raise ServiceError(Code.TOO_LARGE, f"{problem}; ask for latents, or for the last step only", "outputs")
        return min(max(_PART_BYTES // max(candidate_bytes, 1), 1), _PART_CANDIDATES)

    def _step_bytes(self, engine: Engine) -> int:
        fields = self.session.mode.outputs
        names = self.outputs
        if names is None:
            asks_for_frames = self.plans[0][0].get("return_frames", False)
            names = [name for name, field in fields.items() if field.required or (name == "frames" and asks_for_frames)]
        frames = engine.time_budget.costs.frames(self.session)
        if "latents" in fields and len(fields["latents"].shape) == 4:  # A policy's usual steps have no frames to count.
            frames = max(frames, _FRAMES_IN_A_LATENT * fields["latents"].shape[1])
        return sum(math.prod(fields[name].shape) * (frames if name == "frames" else 4) for name in names)
