"""Which worker has each session, and moving sessions when a worker dies or is drained."""

import asyncio
import contextlib
import logging
from pathlib import Path

from worldsvc.engine.registry import Registry, Tombstone
from worldsvc.engine.session import Session
from worldsvc.engine.time_budget import TimeBudget
from worldsvc.engine.workers.pool import Pool
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.sessions import AdoptSession, CloseSession, ReleaseSession
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief
from worldsvc.settings import Settings
from worldsvc.storage.journal import journal_path
from worldsvc.storage.state_folder import delete
from worldsvc.storage.worker_folders import clear_folder, stored_bytes

log = logging.getLogger(__name__)


class Placement:
    def __init__(self, settings: Settings, folder: Path, registry: Registry, time_budget: TimeBudget) -> None:
        self._settings = settings
        self._folder = folder
        self._retired: set[Replica] = set()  # Sessions wait in their folders.
        self._registry = registry
        self._time_budget = time_budget
        self.pool = Pool(settings, folder, self._on_worker_change)

    async def worker_for(self, session: Session) -> WorkerProcess:
        """The session's worker. If it has none that is up, it is given one. The caller holds the session's turn."""
        pool = self.pool
        model = session.model.name
        while not (worker := session.worker):
            await pool.until(lambda: session.worker or session.ended or pool.available(model) or not pool.has(model))
            session.check_alive()
            if not session.worker:
                pool.check_loaded(model)
                await self.move(session, self._best_for(session), "its worker stopped")
        return worker

    async def find_time_for(self, session: Session, fps: float) -> None:
        """If its worker cannot promise it a stream, move it to one that has the time and the memory."""
        if self._with_time_for(session, fps) is None:
            return
        async with session.turn:
            if not session.ended and (target := self._with_time_for(session, fps)):
                # If the move fails, it streams where it is, on the time that is left.
                with contextlib.suppress(ServiceError), self._time_budget.set_aside(session, target, fps):
                    await self.move(session, target, "that one has time for its stream")

    async def move(self, session: Session, target: Replica, reason: str) -> None:
        """It has moved once its journal is in the target's folder."""
        source = session.replica
        assert target.worker is not None, "the caller has waited for one"
        adopter = target.worker
        if source is not None and source.worker is not None:
            await source.worker.call(ReleaseSession(session.metadata))
            session.check_alive()
        if source is None or not self._has_journal(source, session):  # It has yet to be opened.
            session.replica = target
            return
        session.moving_to = target
        try:
            await adopter.call(AdoptSession(session.metadata, str(self._store_of(source))))
        finally:
            session.moving_to = None
            # The journal has moved even if the target died before it could answer.
            if not session.ended and self._has_journal(target, session):
                session.replica = target
                fields = session.metadata.log_fields("moved", reason)
                log.info("session %r moved to worker %d, because %s", session.id, target.number, reason, extra=fields)
                if source.worker is not None and source is not target:
                    source.worker.tell(CloseSession(session.key))

    async def drain(self, replica: Replica) -> int:
        """Move its sessions to other workers, each between two of its steps. Returns how many moved."""
        if not all(set(self.pool.available(model.name)) - {replica} for model in replica.models):
            raise bad_input("worker", "no other worker could take its sessions")
        replica.draining = True
        moved = 0
        while sessions := self._registry.on(replica):  # They may fork meanwhile, so it looks again.
            for session in sessions:
                async with session.turn:
                    await self._move_off(replica, session)
                if session.replica is replica and not replica.draining:
                    return moved
                moved += not session.ended
        return moved

    def resume(self, replica: Replica) -> None:
        replica.draining = False
        self.pool.announce()

    async def discard(self, key: str, replica: Replica) -> None:
        """Remove a session from the one worker that has it.

        The request leaves before this first waits. So it cannot reach a new session that is opened under the same key.
        """
        if replica.worker is not None:
            with contextlib.suppress(WorkerGoneError):
                await replica.worker.call(CloseSession(key))
                return
        if not self.pool.stopping:  # The replacement clears away its tensors.
            delete(journal_path(self._store_of(replica), key))
            await self.clear_if_unused(replica)

    async def retire(self, replica: Replica) -> None:
        """End its worker for good. The files of sessions that wait in its folder stay."""
        if replica in self.pool.replicas:
            self.pool.replicas.remove(replica)
        self._retired.add(replica)
        await self.pool.stop(replica)
        await self.clear_if_unused(replica)

    async def retired_bytes(self, slot: int | None = None) -> int:
        """Of the sessions that wait in the folders of retired replicas, which no worker counts."""
        folders = [replica.folder for replica in self._retired if slot in (None, replica.slot)]
        return sum([await asyncio.to_thread(stored_bytes, folder) for folder in folders])

    async def clear_if_unused(self, replica: Replica) -> None:
        """A retired replica has no worker to clear away the tensors of sessions that have left."""
        tombstones = self._registry.tombstones.values()
        if replica in self._retired and not any(each.stored_in is replica for each in tombstones):
            self._retired.remove(replica)
            await asyncio.to_thread(clear_folder, self._folder, replica.number)

    async def _move_off(self, replica: Replica, session: Session) -> None:
        model = session.model.name
        while session.replica is replica and not session.ended:
            await self.pool.until(lambda: self.pool.available(model) or not self.pool.has(model))
            self.pool.check_loaded(model)
            if not replica.draining:
                return
            try:
                await self.move(session, self._best_for(session), "its worker is drained")
            except ServiceError as error:
                if not isinstance(error, WorkerGoneError) and not session.ended:
                    raise

    def _best_for(self, session: Session) -> Replica:
        """Of those with memory for it, the one with the most time to spare. Then memory decides, and then sessions."""
        available = self.pool.available(session.model.name)
        if len(available) == 1:
            return available[0]
        free = self._free_bytes(session.model.name)

        def merit(replica: Replica) -> tuple[bool, float, int, int]:
            fits = free[replica] >= replica.info.session_bytes[session.model.name]
            wanted_time = round(self._time_budget.wanted(replica), 1) if fits else 0
            return fits, -wanted_time, free[replica], -len(self._registry.on(replica))

        return max(available, key=merit)

    def _with_time_for(self, session: Session, fps: float) -> Replica | None:
        """None if it need not move, or no other worker would do."""
        budget = self._time_budget
        available = self.pool.available(session.model.name)
        with_time = [each for each in available if budget.stream_load(session, each, fps) <= budget.spare(each)]
        if not with_time or session.replica in with_time:
            return None
        free = self._free_bytes(session.model.name)
        with_room = [each for each in with_time if free[each] >= each.info.session_bytes[session.model.name]]
        return max(with_room, key=budget.spare, default=None)

    def _free_bytes(self, model: str) -> dict[Replica, int]:
        placed = [(each.replica, each.metadata.model) for each in self._registry.sessions.values()]
        return self.pool.free_bytes(model, placed)

    def _has_journal(self, replica: Replica, session: Session) -> bool:
        return journal_path(self._store_of(replica), session.key).exists()

    def _store_of(self, replica: Replica) -> Path:
        return replica.folder if self._settings.persist else replica.folder / "spilled"

    def _on_worker_change(self, replica: Replica) -> None:
        worker = replica.current
        if worker is None:
            if not self._settings.persist:
                self._end_sessions_of(replica)
        elif replica.starts == 1:
            self._register_stored(replica, worker)
        else:
            self._close_outdated(replica, worker)

    def _end_sessions_of(self, replica: Replica) -> None:
        for session in self._registry.on(replica):
            lost = ServiceError(Code.SESSION_LOST, f"session {brief(session.id)} was lost: its worker process stopped")
            session.end(lost)
            self._registry.remove(session, lost)
            log.warning("%s", lost.message, extra=session.metadata.log_fields("ended", lost.code))

    def _register_stored(self, replica: Replica, worker: WorkerProcess) -> None:
        """The sessions of the server's last run. If two folders have the same one, the later copy counts."""
        models = {model.name: model for model in worker.info.models}
        for metadata in worker.info.sessions:
            rival = self._registry.sessions.get(metadata.key)
            if metadata.transient or (rival and _recency(rival.metadata) >= _recency(metadata)):
                worker.tell(CloseSession(metadata.key))
                continue
            if rival and rival.worker:
                rival.worker.tell(CloseSession(rival.key))
            self._registry.sessions[metadata.key] = Session(metadata, models[metadata.model], metadata.frames, replica)
        for file in worker.info.unusable:
            error = file.failure.as_error()
            self._registry.tombstones[file.key] = Tombstone(error, file.metadata, replica, file.fingerprint)

    def _close_outdated(self, replica: Replica, worker: WorkerProcess) -> None:
        """While a replacement was starting, sessions that it found in its folder may have moved or ended."""
        found = [*(metadata.key for metadata in worker.info.sessions), *(file.key for file in worker.info.unusable)]
        for key in found:
            session = self._registry.sessions.get(key)
            tombstone = self._registry.tombstones.get(key)
            is_its_session = session is not None and (session.replica is replica or session.moving_to is not None)
            is_its_tombstone = tombstone is not None and tombstone.stored_in is not None
            if not is_its_session and not is_its_tombstone:
                worker.tell(CloseSession(key))


def _recency(metadata: SessionMetadata) -> tuple[float, int, int]:
    return metadata.created_at, metadata.epoch, metadata.steps
