"""Moving a session's state between the device, the host and the disk. Other threads copy the bytes."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldsvc import allocator
from worldsvc.slices import Slices, Turn
from worldsvc.state import SessionStateManager, copies, trees
from worldsvc.state.flights import AbandonedError, Flight
from worldsvc.state.ledger import Holding
from worldsvc.storage.records import Blob, Snapshot
from worldsvc.storage.sessions import SessionStore
from worldsvc.worker.memory.failures import clear_frames
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.scheduling.scheduler import CancelledError
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.flat_state import HOST, PARKED, FlatState, Home
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.snapshots import Snapshots
from worldsvc.worker.sessions.staging import Staging

log = logging.getLogger(__name__)

Divide = Callable[[Tensor, int], Tensor]  # Gives a team of ranks their parts of a tensor, and returns this rank's.


class Tiers:
    """The caller has reserved the room that a move needs. A move that fails, or is cancelled, changes nothing."""

    def __init__(
        self,
        manager: SessionStateManager,
        store: SessionStore,
        names: copies.Copies,
        background: Background,
        snapshots: Snapshots,
        lender: Lender,
        persists: bool,
        divide: Divide | None = None,
    ) -> None:
        self.device = torch.device(manager.device)
        self.moves: Counter[str] = Counter()  # By the tier that a session went to.
        self._manager = manager
        self._store = store
        self._names = names
        self._background = background
        self._snapshots = snapshots
        self._lender = lender
        self._persists = persists
        self._divide = divide

    def park(self, session: WorkerSession) -> Slices[bool]:
        """Move it to the host. Says whether that could be done."""
        try:
            flat = FlatState.of(session.state.items(), self.device)
        except trees.UnstorableError:  # A journal from before such items were refused has put one there.
            return False
        names = [self._names.name(tensor) for tensor in flat.tensors]
        tree = flat.tree
        homes = flat.homes
        found = self._find(dict.fromkeys(names, Home(on_device=False)))
        flight = self._begin_flight(session.key, names, flat.tensors, found)
        del flat  # It would keep the tensors on the device, even if the session were closed.
        with self._background.ending(flight):
            copied = yield from self._background.read(flight, _copy_to_host)
        found |= {name: self._names.keep(name, tensor) for name, tensor in copied.items()}
        on_host = [found[name] for name in names]
        session.state.replace({PARKED: FlatState(tree, on_host, homes)})
        self._manager.commit(session.key)
        session.tier = "host"
        self.lend_spare_room()
        return True

    def unpark(self, session: WorkerSession) -> Slices[dict[str, Any]]:
        """The items of a session that is on the host, as they are on the device."""
        parked: FlatState = session.state.get(PARKED)
        names = [self._names.name(tensor) for tensor in parked.tensors]
        homes = dict(zip(names, parked.homes, strict=True))
        found = self._find(homes)
        with self._background.ending(self._begin_flight(session.key, names, parked.tensors, found)) as flight:
            uploaded = yield from self._background.run(self._upload, flight)
        found |= yield from self._place(uploaded, homes)
        items: dict[str, Any] = trees.unflatten(parked.tree, [found[name] for name in names])
        return items

    def spill(self, session: WorkerSession) -> Slices[bool]:
        """Move it to disk. Says whether that could be done.

        A journal alone can bring a session back. A snapshot is often faster, and only a snapshot keeps tensors shared.
        """
        journal_suffices = self._persists and session.loaded.model.replays_cheaply and not session.forked
        if not journal_suffices:
            try:
                yield from self._snapshots.write(session)
            except (AbandonedError, CancelledError):
                raise
            except Exception as error:  # It must not fail the step of the session that needs the room.
                clear_frames(error)
                if not self._persists:
                    return False
        if self._manager.find(session.key, WorkerSession) is not session:
            raise AbandonedError
        self.unload(session)
        return True

    def load(self, key: str, snapshot: Snapshot) -> Slices[dict[str, Any]]:
        """A snapshot's items. Tensors that another session has brought in are shared with it."""
        homes = {blob.name: Home(blob.on_device, blob.team) for blob in snapshot.blobs}
        found = self._find(homes)
        missing = [blob for blob in snapshot.blobs if blob.name not in found]
        with self._background.ending(self._background.begin_flight(key)) as flight:
            loaded = yield from self._background.run(self._read_blobs, flight, missing)
        found |= yield from self._place(loaded, homes)
        return trees.unflatten(snapshot.tree, [found[blob.name] for blob in snapshot.blobs]) or {}

    def unload(self, session: WorkerSession) -> None:
        """Free all that it holds in memory. Only the disk has it afterwards."""
        self._background.abandon(session.key)
        self._store.abandon(session.key)
        with self._background.freeing(session.key, Holding()):
            self._manager.unload(session.key)
        session.tier = "disk"
        session.start_inputs = {}
        session.last_outputs = None
        self.lend_spare_room()
        self.return_freed_memory()

    def drop(self, key: str) -> None:
        """Remove a session from every tier. Its files are deleted by the store's next `tidy`."""
        self._background.abandon(key)
        if session := self._manager.find(key, WorkerSession):
            self._manager.end_reservation(key)
            self.unload(session)
        self._manager.drop_session(key)
        self._store.remove(key)
        self._background.announce_change()

    def note_move(self, session: WorkerSession, reason: str) -> None:
        self.moves[session.tier] += 1
        fields = session.metadata.log_fields("moved", reason)
        log.info("session %r moved to the %s, because %s", session.metadata.id, session.tier, reason, extra=fields)

    def lend_spare_room(self) -> None:
        """Call this when a session may have let go of device memory for good."""
        self._lender.reset_claim(self._manager.claimed(self._manager.device))

    def return_freed_memory(self) -> None:
        """If sessions have let go of much host memory, give it to the kernel. malloc would keep it."""
        if self._manager.below_peak("cpu") >= allocator.WORTH_RETURNING_BYTES:
            allocator.release_freed_memory()
            self._manager.reset_peak("cpu")

    def _find(self, homes: dict[str, Home]) -> dict[str, Tensor]:
        """The tensors that are at their homes already, because another session shares them."""
        found = {name: self._names.find(name, self._device_of(home)) for name, home in homes.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _begin_flight(self, key: str, names: list[str], tensors: list[Tensor], found: dict[str, Tensor]) -> Flight:
        missing = {name: tensor for name, tensor in zip(names, tensors, strict=True) if name not in found}
        return self._background.begin_flight(key, missing)

    def _upload(self, flight: Flight) -> dict[str, Tensor]:
        tensors = {name: torch.empty_like(flight.tensor(name), device=self.device) for name in flight.names()}
        staging = Staging(self.device, flight.check)
        for name, tensor in tensors.items():
            staging.copy(flight.tensor(name), tensor)
        return tensors

    def _read_blobs(self, flight: Flight, blobs: list[Blob]) -> dict[str, Tensor]:
        """Straight into their storages, so that they are never in memory twice."""
        tensors = {blob.name: self._allocate(blob) for blob in blobs}
        staging = Staging(self.device, flight.check)
        for blob in blobs:
            self._store.tensors.read_into(blob, staging.fill(tensors[blob.name]))
        return tensors

    def _allocate(self, blob: Blob) -> Tensor:
        flat = torch.empty(blob.nbytes, dtype=torch.uint8, device=self._device_of(Home(blob.on_device)))
        return copies.view_as(flat, blob.dtype, blob.shape)

    def _place(self, arrived: dict[str, Tensor], homes: dict[str, Home]) -> Slices[dict[str, Tensor]]:
        """Name new copies, and give the ranks of a group their parts again, one tensor in a slice."""
        placed = {}
        for name in list(arrived):
            tensor = arrived.pop(name)
            team = homes[name].team
            if self._divide is not None and team is not None:
                yield Turn.GIVE_WAY
                tensor = self._divide(tensor, team)
            placed[name] = self._names.keep(name, tensor)
        return placed

    def _device_of(self, home: Home) -> torch.device:
        return self.device if home.on_device else HOST


def _copy_to_host(staging: Staging, name: str, tensor: Tensor) -> Tensor:
    copy = torch.empty_like(tensor, device=HOST)
    staging.copy(tensor, copy)
    return copy
