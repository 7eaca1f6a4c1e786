"""Trying many plans from a session's present, on branches that are thrown away."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from typing import Any, TypeAlias

from numpy.typing import NDArray

from worldsvc.ipc.sessions import RunRollout
from worldsvc.protocol.arrays import stack_padded
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.slices import Slices, Turn
from worldsvc.state import SessionStateManager, device_bytes
from worldsvc.timing import Timing
from worldsvc.worker.scheduling.lock_step import LockStep
from worldsvc.worker.sessions.branches import Branch
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.restoring import Restorer
from worldsvc.worker.sessions.room import Room

Arrays: TypeAlias = dict[str, NDArray[Any]]

_SHARE_OF_FREE = 0.5  # The most that a group takes. The rest is for live sessions to grow into, and to overtake it.


class PendingRollout:
    """A rollout between its arrival and its reply."""

    def __init__(self, request: RunRollout) -> None:
        self.request = request
        self.is_cancelled = False
        self.tries = 0  # More than one if it has run out of memory.


class Rollouts:
    """Candidates run in groups, each with its own reservation. A group of several gains only if the model batches."""

    def __init__(self, manager: SessionStateManager, room: Room, restorer: Restorer, max_batch: int) -> None:
        self._manager = manager
        self._room = room
        self._restorer = restorer
        self._max_batch = max_batch
        self._batching: set[tuple[str, str]] = set()  # The models and modes that have been seen to offer a call.

    def run(self, session: WorkerSession, rollout: PendingRollout, timing: Timing) -> Slices[Arrays]:
        """Each output, as [candidates, steps, ...]."""
        rollout.tries += 1
        with closing(self._run_groups(session, rollout, timing)) as work:
            while not rollout.is_cancelled:
                try:
                    pause = next(work)
                except StopIteration as stop:
                    futures: Arrays = stop.value
                    return futures
                yield pause
        raise ServiceError(Code.CANCELLED, "the rollout was cancelled")

    def _run_groups(self, session: WorkerSession, rollout: PendingRollout, timing: Timing) -> Slices[Arrays]:
        request = rollout.request
        branch_bytes = _most_bytes(session, request.plans)
        futures: list[Arrays] = []
        while left := len(request.plans) - len(futures):
            may_batch = _kind(session) in self._batching and rollout.tries == 1
            size = yield from self._reserve(
                session, branch_bytes, min(left, self._max_batch) if may_batch else 1, timing
            )
            candidates = range(len(futures), len(futures) + size)
            futures += yield from self._run_group(session, request, candidates, branch_bytes)
            self._room.release(session.key)
        return _stack(futures, axis=1)

    def _reserve(self, session: WorkerSession, branch_bytes: int, most: int, timing: Timing) -> Slices[int]:
        """Returns how many branches have room. Only the first may move other sessions out, and never a stream.

        A short plan replaces only part of the state. So a branch that has no room for all of it gets what there is.
        """
        manager = self._manager
        device = manager.device

        def may_move(other: WorkerSession) -> bool:
            return not other.keeps_time

        def one_branch() -> int:
            streams = [each for each in manager.records(WorkerSession) if each.keeps_time and each is not session]
            for_streams = sum(max(each.peak_bytes, manager.held_by(each.key, device)) for each in streams)
            left = manager.budgets[device] - manager.held_by(session.key, device) - for_streams
            return min(branch_bytes, max(left, 0))

        while True:
            yield from self._restorer.restore(session, timing)
            yield from self._room.reserve(session.key, one_branch, may_move)
            if session.tier == "device":  # Else it was moved away while it waited for room.
                break
        spare = int(_SHARE_OF_FREE * max(manager.free(device), 0))
        size = min(most, 1 + spare // max(branch_bytes, 1))
        yield from self._room.reserve(session.key, lambda: size * one_branch(), may_move)
        timing.enter("rollout")
        return size

    def _run_group(
        self, session: WorkerSession, request: RunRollout, candidates: range, branch_bytes: int
    ) -> Slices[list[Arrays]]:
        """Each candidate's outputs, as [steps, ...]."""
        model = session.loaded.model
        branches = {number: Branch(model, session.metadata.mode, session.state.items()) for number in candidates}
        if request.seeds is not None:
            for number, branch in branches.items():
                branch.reseed(request.seeds[number])
        lock_step: LockStep[Arrays] = LockStep()
        steps = len(request.plans[0])
        kept = []
        for step in range(steps):
            self._check_growth(session, branches[candidates[0]], branch_bytes, step)
            yield Turn.GIVE_WAY  # So a live step waits for one step of the group, and not for the whole rollout.
            is_kept = step == steps - 1 or not request.last_only
            outputs = request.outputs if is_kept else []
            stepping = [branch.step(request.plans[number][step], outputs) for number, branch in branches.items()]
            results = yield from lock_step.run(stepping)
            if is_kept:
                kept.append(results)
        if lock_step.has_met_an_offer:
            self._batching.add(_kind(session))
        return [_stack(of_candidate, axis=0) for of_candidate in zip(*kept, strict=True)]

    def _check_growth(self, session: WorkerSession, branch: Branch, branch_bytes: int, steps: int) -> None:
        """Raises if a branch has outgrown a partial reservation. One step's new state is working memory."""
        device = self._manager.device
        reserved = self._manager.reserved(device, session.key)
        if reserved >= branch_bytes:
            return
        own = device_bytes([session.state, branch.items()]).get(device, 0) - self._manager.held_by(session.key, device)
        if own > reserved:
            problem = f"after {steps} steps a candidate holds {own} bytes on {device}, and {reserved} are left for it"
            raise ServiceError(Code.OVER_BUDGET, f"{problem}; plan fewer steps, or see --memory-budget")


def _kind(session: WorkerSession) -> tuple[str, str]:
    return session.metadata.model, session.metadata.mode


def _most_bytes(session: WorkerSession, plans: list[list[dict[str, Any]]]) -> int:
    """What a branch may come to hold. That is the same for inputs with the same texts, flags and shapes."""
    by_form = {}
    for inputs in itertools.chain(*plans):
        by_form[tuple((name, getattr(value, "shape", value)) for name, value in inputs.items())] = inputs
    return max(session.loaded.model.session_bytes(session.metadata.mode, inputs) for inputs in by_form.values())


def _stack(results: Sequence[Arrays], axis: int) -> Arrays:
    """`axis` is that of a chunk's frames or rows, whose number may vary."""
    stacked = {}
    for name in {name: None for each in results for name in each}:
        try:
            stacked[name] = stack_padded([each[name] for each in results], axis)
        except (LookupError, ValueError) as error:
            raise bad_input("outputs", f"the model does not give {name} in the same form at every step") from error
    return stacked
