"""Trying many plans from a session's present, on branches that are thrown away."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, TypeAlias

from numpy.typing import NDArray

from worldsvc.ipc.sessions import RunRollout
from worldsvc.protocol.arrays import stack_padded
from worldsvc.protocol.errors import Code, ServiceError, bad_input
from worldsvc.slices import Slices, Turn
from worldsvc.state import SessionStateManager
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
        kind = session.metadata.model, session.metadata.mode
        model = session.loaded.model
        branch_bytes = max(model.session_bytes(kind[1], inputs) for inputs in _unlike(request.plans))
        lock_step: LockStep[Arrays] = LockStep()
        futures: list[Arrays] = []
        while left := len(request.plans) - len(futures):
            most = min(left, self._max_batch) if kind in self._batching and rollout.tries == 1 else 1
            size = yield from self._reserve(session, branch_bytes, most, timing)
            futures += yield from _run_group(session, request, range(len(futures), len(futures) + size), lock_step)
            if lock_step.has_met_an_offer:
                self._batching.add(kind)
            self._room.release(session.key)
        return _stack(futures, axis=1)

    def _reserve(self, session: WorkerSession, branch_bytes: int, most: int, timing: Timing) -> Slices[int]:
        """Returns how many branches have room. Only the first may move other sessions out, as a fork's step would."""
        manager = self._manager
        while True:
            yield from self._restorer.restore(session, timing)
            yield from self._room.reserve(session.key, lambda: branch_bytes)
            if session.tier == "device":  # Else it was moved away while it waited for room.
                break
        spare = int(_SHARE_OF_FREE * max(manager.free(manager.device), 0))
        size = min(most, 1 + spare // max(branch_bytes, 1))
        yield from self._room.reserve(session.key, lambda: size * branch_bytes)
        timing.enter("rollout")
        return size


def _run_group(
    session: WorkerSession, request: RunRollout, candidates: range, lock_step: LockStep[Arrays]
) -> Slices[list[Arrays]]:
    """Each candidate's outputs, as [steps, ...]."""
    branches = {
        number: Branch(session.loaded.model, session.metadata.mode, session.state.items()) for number in candidates
    }
    if request.seeds is not None:
        for number, branch in branches.items():
            branch.reseed(request.seeds[number])
    steps = len(request.plans[0])
    kept = []
    for step in range(steps):
        yield Turn.GIVE_WAY  # So a live step waits for one step of the group, and not for the whole rollout.
        is_kept = step == steps - 1 or not request.last_only
        outputs = request.outputs if is_kept else []
        stepping = [branch.step(request.plans[number][step], outputs) for number, branch in branches.items()]
        results = yield from lock_step.run(stepping)
        if is_kept:
            kept.append(results)
    return [_stack(of_candidate, axis=0) for of_candidate in zip(*kept, strict=True)]


def _unlike(plans: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """One step's inputs for each set of texts, flags and shapes. Others like it need as many bytes."""
    forms = {}
    for plan in plans:
        for inputs in plan:
            forms[tuple((name, getattr(value, "shape", value)) for name, value in inputs.items())] = inputs
    return list(forms.values())


def _stack(results: Sequence[Arrays], axis: int) -> Arrays:
    """`axis` is that of a chunk's frames or rows, whose number may vary."""
    stacked = {}
    for name in {name: None for each in results for name in each}:
        try:
            stacked[name] = stack_padded([each[name] for each in results], axis)
        except (LookupError, ValueError) as error:
            raise bad_input("outputs", f"the model does not give {name} in the same form at every step") from error
    return stacked
