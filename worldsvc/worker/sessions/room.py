"""Keeping session state within its budgets: who moves out, and who waits."""

import math
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.slices import Slices, wait_for
from worldsvc.state import SessionStateManager
from worldsvc.state.flights import AbandonedError
from worldsvc.state.ledger import Holding
from worldsvc.worker.memory.failures import clear_frames
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.tiers import Tiers

Need = Callable[[], int]  # Bytes. It is asked again after every move, because sessions share tensors.
MayMove = Callable[[WorkerSession], bool]

_JOB_LOOKS_EVERY_S = 0.2


class Room:
    """The manager says how many bytes are free, and `Tiers` moves them. A task may lose its turn in any method."""

    def __init__(self, manager: SessionStateManager, tiers: Tiers, background: Background, lender: Lender) -> None:
        self._manager = manager
        self._tiers = tiers
        self._background = background
        self._lender = lender
        self._stalled: set[str] = set()  # Operations that have run, and wait for others to make room for the result.
        self._jobs: set[str] = set()  # Those that have a reservation.
        self.displace_jobs: Callable[[], bool] = lambda: False  # Frees what jobs hold, and says whether any ran.

    def reserve(self, key: str, need: Need, may_move: MayMove = lambda _: True) -> Slices[None]:
        """Make room on the device. If other operations are in the way, wait for them, and be movable meanwhile."""
        manager = self._manager
        device = manager.device
        session = manager.find(key, WorkerSession)
        asked_at = math.inf if session is None else session.used_at

        def is_behind(other: WorkerSession) -> bool:  # Moving out an earlier request's session would gain nothing.
            return not other.is_busy or other.used_at >= asked_at

        while True:
            if session is not None:
                yield from self.wait_for_move(session)
            if (yield from self._reserve_or_release(key, need, lambda other: is_behind(other) and may_move(other))):
                break
            can_ever_fit = need() <= manager.budgets[device] + manager.held_by(key, device)
            if can_ever_fit and self._displace_if_only_jobs_block(key):
                continue
            is_anyone_ahead = manager.reservations or not all(map(is_behind, manager.records(WorkerSession)))
            if not is_anyone_ahead or not can_ever_fit:
                raise self._over_budget(device, need())
            yield from wait_for(self._background.next_change())
        self._lender.claim(manager.claimed(device))

    def reserve_beside_flights(self, key: str, dropped: int) -> Slices[None]:
        """An operation is about to drop so many bytes. Those that a snapshot has yet to write will not be freed."""
        manager = self._manager
        reserved = manager.reserved(manager.device, key)
        kept = partial(manager.kept_by_flights, key, manager.device)
        yield from self._wait_for_flights(key, manager.device, lambda: reserved + min(dropped, kept()))
        self._lender.claim(manager.claimed(manager.device))

    def admit(self, key: str) -> Slices[Holding]:
        """Make room for what a session really holds now, whatever was reserved for it. Returns that, for `commit`."""
        manager = self._manager
        holding = manager.measure(key)
        for device in sorted(manager.budgets, key=lambda device: device == "cpu"):  # Clearing a GPU fills the host.
            yield from self._admit_on(device, key, holding)
        self._lender.claim(manager.claimed(manager.device))
        return holding

    def hand_over(self, key: str, holding: Holding) -> None:
        """The bytes that were reserved are the session's now. It stays where it is until `release`."""
        with self._background.freeing(key, holding):
            self._manager.commit(key, holding)
        for device in self._manager.budgets:
            self._manager.reserve(key, 0, device)

    def reserve_for_job(self, key: str, nbytes: int) -> Slices[None]:
        """A job moves no live session, and leaves each the room that it will grow into. So it may wait long."""
        manager = self._manager
        device = manager.device

        def need() -> int:
            live = [each for each in manager.records(WorkerSession) if each.is_live]
            own = min(nbytes, manager.budgets[device])  # The budget may shrink while it waits.
            return own + sum(max(each.peak_bytes - manager.held_by(each.key, device), 0) for each in live)

        while not (yield from self._reserve_or_release(key, need, lambda each: not each.is_live)):
            yield from wait_for(_after(_JOB_LOOKS_EVERY_S))
        manager.reserve(key, min(nbytes, manager.budgets[device]))
        self._jobs.add(key)

    def reserve_if_free(self, key: str, nbytes: int) -> bool:
        """It moves nobody, and does not wait."""
        manager = self._manager
        is_free = nbytes <= manager.free(manager.device)
        if is_free:
            manager.reserve(key, nbytes)
            self._lender.claim(manager.claimed(manager.device))
        return is_free

    def release(self, key: str) -> None:
        """An operation has ended, or gives up what it had reserved."""
        self._jobs.discard(key)
        self._manager.end_reservation(key)
        self._background.announce_change()

    def settle(self) -> Slices[None]:
        """The device's budget may have shrunk. Move sessions out until the rest fit, waiting for steps and jobs."""
        manager = self._manager
        key = "a new budget"
        try:
            while manager.free(manager.device) < 0 and not (yield from self._reserve_or_release(key, lambda: 1, bool)):
                if not manager.reservations:
                    return
                yield from wait_for(self._background.next_change())
        finally:
            self.release(key)

    def evict_all(self, device: str, may_move: MayMove) -> Slices[None]:
        """Move every session that is idle off a device."""
        for session in self._movable(device, may_move):
            if session in self._movable(device, may_move):  # Others have run since the list was made.
                yield from self.evict(session, device != "cpu", f"{device} ran out of memory")
        for session in self._manager.records(WorkerSession):
            yield from self.wait_for_move(session)

    def evict(self, session: WorkerSession, to_host: bool, reason: str = "it was asked to") -> Slices[bool]:
        """If the host has no room it goes to disk, and if the disk has none it stays. Says whether it has gone."""
        mover = f"moving {session.key}"  # Its reservation tells others that room is on its way.
        self._manager.pin(mover)
        change = self._background.next_change()
        session.is_moving = True
        try:
            has_moved = to_host and (yield from self._park(session, mover))
            has_moved = has_moved or (yield from self._tiers.spill(session))
        except AbandonedError as error:  # It has been closed.
            clear_frames(error)
            return True
        finally:
            session.is_moving = False
            self._manager.end_reservation(mover)
            if change.done():  # Else it failed at once, and two that wait for room would wake each other for ever.
                self._background.announce_change()
        if has_moved:
            self._tiers.note_move(session, reason)
        return has_moved

    def wait_for_move(self, session: WorkerSession) -> Slices[None]:
        while session.is_moving:
            yield from wait_for(self._background.next_change())

    def _park(self, session: WorkerSession, mover: str) -> Slices[bool]:
        manager = self._manager
        nbytes = manager.held_in_all(session.key) - manager.held_by(session.key, "cpu")
        has_room = yield from self._make_room(mover, "cpu", lambda: nbytes, lambda _: True)
        if manager.find(session.key, WorkerSession) is not session:
            raise AbandonedError
        return has_room and (yield from self._tiers.park(session))

    def _admit_on(self, device: str, key: str, holding: Holding) -> Slices[None]:
        manager = self._manager

        def growth() -> int:
            return manager.growth(key, holding)[device]

        while not (yield from self._make_room(key, device, growth, lambda _: True)):
            can_ever_fit = growth() <= manager.budgets[device]
            if can_ever_fit and device == manager.device and self._displace_if_only_jobs_block(key):
                continue
            if not manager.reservations - self._stalled - {key} or not can_ever_fit:
                raise self._over_budget(device, growth())
            self._stalled.add(key)
            try:
                yield from wait_for(self._background.next_change())
            finally:
                self._stalled.discard(key)
        if manager.flights:
            kept = partial(manager.kept_by_flights, key, device, holding)
            yield from self._wait_for_flights(key, device, lambda: growth() + kept())

    def _displace_if_only_jobs_block(self, key: str) -> bool:
        """A step ends soon, and a job may take minutes."""
        others = self._manager.reservations - self._stalled - {key}
        return bool(others) and others <= self._jobs and self.displace_jobs()

    def _wait_for_flights(self, key: str, device: str, need: Need) -> Slices[None]:
        """Enlarge a reservation by what flights keep. It waits and moves nobody, because they only shrink."""
        manager = self._manager
        while True:
            change = self._background.next_change()
            nbytes = max(need(), 0)
            fits = nbytes <= manager.reserved(device, key) + max(manager.free(device), 0)
            if fits or not manager.kept_by_flights(key, device):
                manager.reserve(key, nbytes, device)
                return
            yield from wait_for(change)

    def _reserve_or_release(self, key: str, need: Need, may_move: MayMove) -> Slices[bool]:
        """Others are told only if they may have seen the reservation. Else two that wait would wake each other."""
        was_reserved = self._manager.is_reserved(key)
        change = self._background.next_change()
        if (yield from self._make_room(key, self._manager.device, need, may_move)):
            return True
        self._manager.end_reservation(key)
        if was_reserved or change.done():
            self._background.announce_change()
        return False

    def _make_room(self, key: str, device: str, need: Need, may_move: MayMove) -> Slices[bool]:
        """Move sessions off a device, and reserve the bytes. False if those that may move hold too few."""
        manager = self._manager
        stuck: set[WorkerSession] = set()
        while True:
            change = self._background.next_change()
            manager.reserve(key, 0, device)
            nbytes = max(need(), 0)
            free = manager.free(device)
            if nbytes <= max(free, 0):
                manager.reserve(key, nbytes, device)
                return True
            shortage = nbytes - free
            if shortage <= manager.in_flight(device):
                yield from wait_for(change)
                continue
            movable = [each for each in self._movable(device, may_move) if each not in stuck]
            leaving = self._fewest(movable, device, shortage - manager.in_flight(device))
            if not leaving:
                return False
            # It claims only what they will not free, so that others can use the rest meanwhile.
            freed = sum(manager.held_by(each.key, device) for each in leaving)
            manager.reserve(key, min(max(nbytes - freed, 0), max(free, 0)), device)
            if not (yield from self.evict(leaving[0], device != "cpu", f"the budget on {device} is full")):
                stuck.add(leaving[0])

    def _movable(self, device: str, may_move: MayMove) -> list[WorkerSession]:
        """In the order in which they move: disconnected ones first, then those idle longest, and promised ones last."""
        manager = self._manager
        idle = [each for each in manager.records(WorkerSession) if not manager.is_reserved(each.key)]
        movable = [each for each in idle if not each.is_moving and manager.held_by(each.key, device) and may_move(each)]
        return sorted(movable, key=lambda each: (each.connected, each.is_promised, each.used_at))

    def _fewest(self, sessions: Collection[WorkerSession], device: str, nbytes: int) -> list[WorkerSession]:
        """The first that together hold so many bytes, less any that a later and larger one makes needless."""
        held = {each: self._manager.held_by(each.key, device) for each in sessions}
        chosen = []
        surplus = -nbytes
        for session in sessions:
            if surplus < 0:
                chosen.append(session)
                surplus += held[session]
        for session in reversed(chosen.copy()):
            if held[session] <= surplus:
                chosen.remove(session)
                surplus -= held[session]
        return chosen if surplus >= 0 else []

    def _over_budget(self, device: str, needed: int) -> ServiceError:
        free = max(self._manager.free(device), 0)
        budget = self._manager.budgets[device]
        problem = f"the session needs {needed} more bytes on {device}, and {free} of {budget} are free"
        return ServiceError(Code.OVER_BUDGET, f"{problem}; no other session can move (see --memory-budget)")


def _after(seconds: float) -> Future[None]:
    future: Future[None] = Future()
    threading.Timer(seconds, future.set_result, [None]).start()
    return future
