"""Sessions that wait on disk for their model."""

import contextlib
import logging

from worldsvc.engine.engine import Engine
from worldsvc.engine.registry import Tombstone
from worldsvc.engine.session import Session
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.sessions import ReleaseSession
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, brief

log = logging.getLogger(__name__)


class WaitingSessions:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = engine.registry

    async def suspend(self, model: Description) -> int:
        """Move each of its sessions to disk, between two steps. Returns how many wait."""
        waiting = 0
        while sessions := self._registry.of_model(model.name):  # They may fork meanwhile, so it looks again.
            for session in sessions:
                async with session.turn:
                    if session.model.name == model.name:  # An import learns its model only as it ends.
                        waiting += await self._suspend(session)
        return waiting

    async def resume(self, model: Description, replicas: list[Replica]) -> int:
        """Give it the stored sessions that were made with its weights, under any name. Returns how many go on."""
        fingerprint = replicas[0].info.fingerprints[model.name]
        keys = [key for key, each in self._registry.tombstones.items() if each.fingerprint == fingerprint]
        resumed = 0
        for key in keys:
            resumed += await self._resume(key, model, replicas[resumed % len(replicas)])
        return resumed

    async def _suspend(self, session: Session) -> bool:
        replica = session.replica
        if replica is None or session.ended or session.metadata.transient or not self._engine.settings.persist:
            await self._engine.close(session, "ended, because its model was unloaded")
            return False
        if session.worker is not None:
            with contextlib.suppress(ServiceError):  # Its journal is whole without this. A snapshot is only faster.
                await session.worker.call(ReleaseSession(session.metadata))
        problem = f"session {brief(session.id)} waits on disk until the model {session.model.name} is loaded again"
        error = ServiceError(Code.MODEL_MISMATCH, problem)
        if not self._registry.remove(session):  # It has been closed meanwhile.
            return False
        fingerprint = replica.info.fingerprints[session.model.name]
        self._registry.tombstones[session.key] = Tombstone(error, session.metadata, replica, fingerprint, waits=True)
        session.end(error)
        self._engine.time_budget.release(session)
        log.info("%s", problem, extra=session.metadata.log_fields("moved", "its model was unloaded"))
        return True

    async def _resume(self, key: str, model: Description, target: Replica) -> bool:
        tombstone = self._registry.tombstones.get(key)
        if tombstone is None or tombstone.metadata is None or tombstone.stored_in is None:
            return False
        source = tombstone.stored_in
        metadata = tombstone.metadata.model_copy(update={"model": model.name})
        session = Session(metadata, model, metadata.frames, source)
        try:
            await self._engine.pool.until(lambda: target.worker)
            await self._engine.placement.move(session, target, "its model was loaded")
        except ServiceError as error:
            log.warning("session %r cannot go on: %s", session.id, error.message)
        if session.replica is not target:
            return False
        is_still_wanted = self._registry.tombstones.get(key) is tombstone
        if is_still_wanted:
            del self._registry.tombstones[key]
            self._registry.sessions[key] = session
        else:
            await self._engine.placement.discard(key, target)
        await self._engine.placement.clear_if_unused(source)
        return is_still_wanted
