"""Sessions as the server sees them: their beginning, their end, and their way to a worker. No torch, and no sockets."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from worldsvc.engine.dispatch import Dispatcher
from worldsvc.engine.keys import Keyring
from worldsvc.engine.loras import ServerLoras
from worldsvc.engine.metrics import Metrics
from worldsvc.engine.performance import PerformanceLog
from worldsvc.engine.placement import Placement
from worldsvc.engine.registry import Registry, Tombstone
from worldsvc.engine.session import Session
from worldsvc.engine.time_budget import TimeBudget
from worldsvc.engine.workers.process import OnInterim, WorkerGoneError
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import Reply
from worldsvc.ipc.sessions import (
    ChangeRequest,
    CloseSession,
    Disconnect,
    ExportSession,
    ForkSession,
    ImportSession,
    OpenSession,
    Reseed,
    SessionRequest,
)
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings
from worldsvc.storage.receipts import Receipts

log = logging.getLogger(__name__)

_MAX_FAILURES = 3


class Engine:
    """All inputs have been validated. An operation that raises leaves its session as it was."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings = settings
        self.folder = folder
        self.started_at = time.time()
        self.registry = Registry(settings)
        self.keys = Keyring(settings, folder / "keys.json")
        self.metrics = Metrics()
        self.performance_log = PerformanceLog(settings.perf_log)
        self.time_budget = TimeBudget()
        self.placement = Placement(settings, folder, self.registry, self.time_budget)
        self.pool = self.placement.pool
        self.loras = ServerLoras(settings, self.pool.worker)
        self.receipts = Receipts(folder / "receipts")
        self.dispatcher = Dispatcher(self.placement)

    async def run(self) -> None:
        """Keep the workers running, until it is cancelled or start-up fails."""
        tasks = [asyncio.create_task(self.pool.run()), asyncio.create_task(self._finish_starting())]
        try:
            for task in asyncio.as_completed(tasks):
                with contextlib.suppress(WorkerGoneError):  # The pool has the cause.
                    await task
        finally:
            for each in tasks:
                each.cancel()
            await asyncio.wait(tasks)
            self.release_pins(
                {model.name: each.location_of(model.name) for each in self.pool.replicas for model in each.models}
            )

    def release_pins(self, locations: dict[str, str]) -> None:
        """These models, by name, are no longer served. Those that no stored session needs may follow the hub again."""
        if not self.pool.is_started:  # The stored sessions are not known.
            return
        needed = {metadata.model for metadata in self.registry.stored()}
        for name in locations.keys() - needed:
            self.pool.pins.remove(locations[name])

    async def models(self) -> list[Description]:
        """Waits until they have been loaded once, and the stored sessions are known."""
        await self.pool.until(lambda: self.pool.is_started)
        return self.pool.models

    async def described_models(self) -> list[Description]:
        """Waits only until their configurations have been read, which is long before they are loaded."""
        await self.pool.until(lambda: self.pool.is_started or self.pool.described_models)
        return self.pool.models if self.pool.is_started else self.pool.described_models

    async def model(self, name: str | None, suits: Callable[[Description], object] = bool) -> Description:
        """If none is named, the first that suits, or else the first."""
        models = await self.models()
        for model in sorted(models, key=lambda each: not suits(each)):
            if name in (None, model.name):
                return model
        names = ", ".join(model.name for model in models) or "none"
        raise ServiceError(Code.UNKNOWN_MODEL, f"there is no model {brief(name)}; the models are {names}", "model")

    async def call(self, session: Session, request: SessionRequest[Reply], hear: OnInterim | None = None) -> Reply:
        """Have the session's worker carry out a request. The caller holds the session's turn."""
        try:
            reply = await self.dispatcher.send(session, request, hear)
        except ServiceError as error:
            session.failures += error.code == Code.INTERNAL
            if fatal := _ends_session(session, request, error):
                await self.close(session, fatal)
            session.check_alive()
            raise
        session.failures = 0
        if isinstance(request, ChangeRequest):
            session.metadata = request.after
        return reply

    async def open(self, metadata: SessionMetadata, model: Description, inputs: dict[str, Any]) -> Session:
        """The session is listed at once, and its steps wait until it is open."""
        session = Session(metadata, model)
        async with self._creating(session, "a request"):
            await self.call(session, OpenSession(metadata, session.next_metadata(), inputs))
        return session

    async def fork(self, parent: Session, session_id: str, seed: int | None = None, transient: bool = False) -> Session:
        """The caller holds the parent's turn. If the child is there already, the request has been sent again."""
        child = self.registry.lookup(parent.metadata.owner, session_id) or await self._copy(
            parent, session_id, transient
        )
        async with child.turn:
            child.check_alive()
            if seed is not None and seed != child.metadata.seed:
                await self.call(child, Reseed(child.metadata, child.next_metadata(seed=seed)))
        return child

    async def export(self, session: Session, file: Path) -> None:
        async with session.turn:
            await self.call(session, ExportSession(session.metadata, str(file)))

    async def import_session(self, owner: str, session_id: str, file: Path) -> Session:
        """Only a worker can tell which model the file needs, so one of each kind is asked."""
        await self.models()
        names = {replica.models[0].name for replica in self.pool.replicas if replica.models}
        *others, last = [model for model in self.pool.models if model.name in names] or [await self.model(None)]
        for model in others:
            try:
                return await self._import_beside(model, owner, session_id, file)
            except ServiceError as error:
                if error.code != Code.MODEL_MISMATCH:
                    raise
        return await self._import_beside(last, owner, session_id, file)

    async def close(self, session: Session, why: str | ServiceError = "was closed") -> None:
        """A step in progress stops at the end of its slice. If `why` is an error, it leaves a tombstone."""
        if isinstance(why, str):
            reason = ServiceError(Code.UNKNOWN_SESSION, f"session {brief(session.id)} {why}")
            failure = None
        else:
            reason = failure = why
        session.end(reason)
        self.time_budget.release(session)
        self.pool.announce()  # One of its requests may be waiting for a worker.
        if self.registry.remove(session, failure):
            fields = session.metadata.log_fields("ended", why if isinstance(why, str) else why.code)
            log.log(logging.WARNING if failure else logging.INFO, "%s", reason.message, extra=fields)
            if session.moving_to and session.moving_to.worker:
                session.moving_to.worker.tell(CloseSession(session.key))
            await self._discard(session.key, session.replica)

    async def dismiss(self, key: str) -> bool:
        """Remove a tombstone, and what is left of its session. Says whether there was one."""
        tombstone = self.registry.tombstones.pop(key, None)
        if tombstone is None:
            return False
        _log_removal(tombstone, "was closed")
        await self._discard(key, tombstone.stored_in)
        return True

    def leave(self, session: Session, user: object) -> None:
        """A connection that used the session has gone."""
        session.users.discard(user)
        if not session.users and not session.ended:
            session.unused_since = time.monotonic()
            self.time_budget.release_robot(session)
            if worker := session.worker:
                worker.tell(Disconnect(session.key))

    async def expire(self) -> None:
        ttl = self.settings.session_ttl
        while expired := self.registry.expired():
            problem = f"session {brief(expired[0].id)} expired after {ttl:g} s without a connection"
            await self.close(expired[0], ServiceError(Code.SESSION_EXPIRED, problem))
        while stale := self.registry.tombstone_with_expired_file():
            key, tombstone = stale
            self.registry.tombstones[key] = Tombstone(tombstone.error, tombstone.metadata)
            _log_removal(tombstone, "expired")
            await self._discard(key, tombstone.stored_in)

    @contextlib.asynccontextmanager
    async def _creating(self, session: Session, origin: str) -> AsyncIterator[None]:
        self.registry.add(session)
        try:
            async with session.turn:
                yield
        except BaseException:
            await self.close(session, "could not be opened")
            raise
        fields = session.metadata.log_fields("opened", origin)
        log.info("session %r opened on %s, by %s", session.id, session.model.name, origin, extra=fields)

    async def _import_beside(self, any_model: Description, owner: str, session_id: str, file: Path) -> Session:
        # A placeholder holds the id while the worker reads what the session really is.
        placeholder = SessionMetadata(id=session_id, owner=owner, model=any_model.name, mode="", created_at=time.time())
        session = Session(placeholder, any_model)
        if session.key in self.registry.sessions or session.key in self.registry.tombstones:
            raise ServiceError(Code.SESSION_EXISTS, f"there is a session {brief(session_id)} already", "id")
        async with self._creating(session, "an import"):
            imported = await self.call(session, ImportSession(placeholder, str(file)))
            session.metadata = imported.metadata
            session.frames = imported.metadata.frames
            session.model = await self.model(imported.metadata.model)
        return session

    async def _copy(self, parent: Session, session_id: str, transient: bool) -> Session:
        identity = {"id": session_id, "created_at": time.time(), "transient": transient}
        no_requests = {"token": None, "repeatable": False, "recent_requests": ()}
        child = Session(parent.metadata.model_copy(update=identity | no_requests), parent.model, parent.frames)
        async with self._creating(child, f"a fork of {parent.id!r}"):
            try:
                await self.call(parent, ForkSession(parent.metadata, child.metadata))
            finally:
                child.replica = parent.replica
            if child.ended and child.key not in self.registry.sessions and child.worker:
                child.worker.tell(CloseSession(child.key))  # It was closed before it had a worker to tell.
        return child

    async def _discard(self, key: str, replica: Replica | None) -> None:
        self.receipts.remove(key)
        if replica is not None:
            await self.placement.discard(key, replica)

    async def _finish_starting(self) -> None:
        await self.models()
        self.receipts.keep_only({*self.registry.sessions, *self.registry.tombstones})
        await self.loras.start()


def _log_removal(tombstone: Tombstone, what_happened: str) -> None:
    if tombstone.stored_in and (metadata := tombstone.metadata):
        fields = metadata.log_fields("ended", what_happened)
        log.info("session %r %s while it could not go on", metadata.id, what_happened, extra=fields)


def _ends_session(session: Session, request: SessionRequest[Any], error: ServiceError) -> ServiceError | None:
    """Why the session cannot go on after this error, if it cannot."""
    if error.code == Code.INTERNAL and session.failures >= _MAX_FAILURES:
        problem = f"session {brief(session.id)} has ended, because {session.failures} steps in a row failed"
        return ServiceError(Code.SESSION_LOST, problem)
    is_damaged = error.code == Code.SESSION_DAMAGED and not isinstance(request, ImportSession)
    return error if is_damaged or error.code == Code.SESSION_LOST else None
