"""Which worker has each session, and moving sessions when a worker dies or is drained."""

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

log = logging.getLogger(__name__)


class Placement:
    def __init__(self, settings: Settings, folder: Path, registry: Registry, time_budget: TimeBudget) -> None:
        self._settings = settings
        self._registry = registry
        self._time_budget = time_budget
        self.pool = Pool(settings, folder, self._on_worker_change)

    async def worker_for(self, session: Session) -> WorkerProcess:
        """The session's worker. If it has none that is up, it is given one. The caller holds the session's turn."""
        while not (worker := session.worker):
            await self.pool.until(lambda: session.worker or session.ended or self.pool.available())
            session.check_alive()
            if not session.worker:
                await self._move(session, self._best_for(session))
        return worker

    async def find_time_for(self, session: Session, fps: float) -> None:
        """If its worker cannot promise it a stream, move it to one that has the time and the memory."""
        if self._with_time_for(session, fps) is None:
            return
        async with session.turn:
            if not session.ended and (target := self._with_time_for(session, fps)):
                # If the move fails, it streams where it is, on the time that is left.
                with contextlib.suppress(ServiceError), self._time_budget.set_aside(session, target, fps):
                    await self._move(session, target)

    async def drain(self, replica: Replica) -> int:
        """Move its sessions to other workers, each between two of its steps. Returns how many moved."""
        if not set(self.pool.available()) - {replica}:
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

    async def _move_off(self, replica: Replica, session: Session) -> None:
        while session.replica is replica and not session.ended:
            await self.pool.until(self.pool.available)
            if not replica.draining:
                return
            try:
                await self._move(session, self._best_for(session))
            except ServiceError as error:
                if not isinstance(error, WorkerGoneError) and not session.ended:
                    raise

    def _best_for(self, session: Session) -> Replica:
        """Of those with memory for it, the one with the most time to spare. Then memory decides, and then sessions."""
        available = self.pool.available()
        if len(available) == 1:
            return available[0]
        free = self._free_bytes()

        def merit(replica: Replica) -> tuple[bool, float, int, int]:
            fits = free[replica] >= replica.info.session_bytes[session.model.name]
            wanted_time = round(self._time_budget.wanted(replica), 1) if fits else 0
            return fits, -wanted_time, free[replica], -len(self._registry.on(replica))

        return max(available, key=merit)

    def _with_time_for(self, session: Session, fps: float) -> Replica | None:
        """None if it need not move, or no other worker would do."""
        budget = self._time_budget
        available = self.pool.available()
        with_time = [each for each in available if budget.stream_load(session, each, fps) <= budget.spare(each)]
        if not with_time or session.replica in with_time:
            return None
        free = self._free_bytes()
        with_room = [each for each in with_time if free[each] >= each.info.session_bytes[session.model.name]]
        return max(with_room, key=budget.spare, default=None)

    def _free_bytes(self) -> dict[Replica, int]:
        return self.pool.free_bytes((each.replica, each.metadata.model) for each in self._registry.sessions.values())

    async def _move(self, session: Session, target: Replica) -> None:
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
                log.info("session %r moved to worker %d", session.id, target.number)
                if source.worker is not None and source is not target:
                    source.worker.tell(CloseSession(session.key))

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
            self._registry.tombstones[file.key] = Tombstone(file.failure.as_error(), file.metadata, stored_in=replica)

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
