"""Making one session from another: by forking it, or through a file."""

import secrets
from pathlib import Path

from worldsvc.media.out_of_memory import is_out_of_memory
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.slices import Slices, Turn, wait_for
from worldsvc.state import SessionStateManager
from worldsvc.state.flights import AbandonedError
from worldsvc.storage.archive import read_history, unpack_tensors, write_archive
from worldsvc.storage.journal import DamagedError
from worldsvc.storage.records import Change, Snapshot, newest
from worldsvc.timing import Timing
from worldsvc.worker.memory.limits import available_memory
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.scheduling.scheduler import CancelledError
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.branches import Branch
from worldsvc.worker.sessions.files import SessionFiles
from worldsvc.worker.sessions.records import WorkerSession, model_of
from worldsvc.worker.sessions.restoring import Restorer
from worldsvc.worker.sessions.room import Room
from worldsvc.worker.sessions.snapshots import Snapshots
from worldsvc.worker.sessions.tiers import Tiers

_COPIES_IN_READING = 4  # Of a journal: the file, its records, their values, and the journal that is written.


class Copier:
    def __init__(
        self,
        manager: SessionStateManager,
        room: Room,
        tiers: Tiers,
        files: SessionFiles,
        background: Background,
        snapshots: Snapshots,
        restorer: Restorer,
        persists: bool,
    ) -> None:
        self._manager = manager
        self._room = room
        self._tiers = tiers
        self._files = files
        self._store = files.store
        self._background = background
        self._snapshots = snapshots
        self._restorer = restorer
        self._persists = persists

    def fork(self, parent: WorkerSession, metadata: SessionMetadata) -> Slices[None]:
        """The child shares all of its parent's tensors, in whichever tier they are. Only the journal is copied."""
        if self._manager.find(metadata.key, WorkerSession):  # The request has been sent again.
            return
        metadata = metadata.model_copy(update={"frames": parent.metadata.frames})
        if self._persists or parent.tier == "disk":
            with self._files.drafting(metadata.key) as draft:
                note = Change(metadata=metadata, op="note")
                yield from self._background.run(self._store.finish_as_copy, draft, parent.key, note)
            if metadata.key in self._manager:  # The child was closed meanwhile, and its id used again.
                raise AbandonedError
        child = parent.fork(metadata)
        self._manager.add(child)
        if child.tier == "disk":
            return
        child.state.replace(parent.state.items())
        self._manager.commit(child.key)
        if self._persists and not parent.loaded.model.replays_cheaply and not metadata.transient:
            # After a restart, two snapshots still share their tensors. Two replayed journals do not.
            for session in (parent, child) if self._store.journal_length(parent.key) else ():
                self._snapshots.start(session)

    def export(self, session: WorkerSession, file: Path) -> Slices[None]:
        key = session.key
        yield from self._room.wait_for_move(session)
        is_stored = self._persists or session.tier == "disk"
        try:
            if not is_stored:
                self._manager.pin(key)
                yield from self._snapshots.write(session)
            yield from wait_for(session.snapshot_ended)  # Its importer then has less to replay.
            with self._background.ending(self._background.begin_flight(f"exporting {key}")) as flight:
                yield from self._background.run(write_archive, self._store, key, file, flight.check)
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the export cannot be written: {error.strerror}") from error
        finally:
            if not is_stored:
                self._store.remove(key)
            self._files.tidy_soon()

    def import_(
        self, file: Path, identity: SessionMetadata, models: dict[str, LoadedModel], timing: Timing
    ) -> Slices[WorkerSession]:
        """The session is restored and tried at once, so that a file that cannot be used is refused now."""
        snapshot, changes = yield from self._background.run(
            read_history, file, available_memory() // _COPIES_IN_READING
        )
        loaded = model_of(models, snapshot, changes)
        for record in (snapshot, *changes):
            record.metadata = record.metadata.model_copy(update={"id": identity.id, "owner": identity.owner})
        last = newest(snapshot, changes)
        last.metadata = last.metadata.model_copy(update={"model": loaded.description.name, "transient": False})
        self._tiers.drop(identity.key)  # A worker that died in this import may have left its part.
        yield from self._unpack(file, snapshot, changes)
        session = WorkerSession(key=identity.key, metadata=last.metadata, loaded=loaded, tier="disk")
        self._manager.add(session)
        try:
            yield from self._restorer.restore(session, timing)
            yield from self._try_a_step(session)
        except Exception as error:
            if isinstance(error, ServiceError) or is_out_of_memory(error):
                raise
            raise DamagedError("what it holds does not fit the model") from error
        return session

    def _unpack(self, file: Path, snapshot: Snapshot, changes: list[Change]) -> Slices[None]:
        """From the file into the state folder."""
        sizes = {secrets.token_hex(16): blob.nbytes for blob in snapshot.blobs}
        with self._files.drafting(snapshot.metadata.key, sizes) as draft:
            blobs = yield from self._background.run(
                unpack_tensors, file, snapshot.blobs, list(sizes), self._store.tensors
            )
            yield from self._background.run(
                self._store.finish, draft, snapshot.model_copy(update={"blobs": blobs}), changes
            )

    def _try_a_step(self, session: WorkerSession) -> Slices[None]:
        """Only the model knows what its state must look like, and a replay leaves parts of that unread."""
        loaded = session.loaded
        mode = session.metadata.mode
        prompt = session.metadata.prompt
        try:
            peak_bytes = loaded.model.session_bytes(mode, loaded.blank_inputs(mode, prompt))
            own = self._manager.held_only_by(session.key, self._manager.device)
            yield from self._room.reserve(session.key, lambda: peak_bytes - own)
            if session.tier == "device":  # It may have been moved away while it waited for room.
                yield Turn.TAKE
                yield from Branch(loaded.model, mode, session.state.items()).rehearse(loaded.blank_inputs(mode, prompt))
        except CancelledError:
            raise
        except ServiceError:  # Too little room, or refused blank inputs, is not the file's fault.
            pass
