"""Taking a request to a session's worker, and to the next worker if that one dies."""

import asyncio
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from worldsvc.engine.placement import Placement
from worldsvc.engine.session import Session
from worldsvc.engine.workers.process import OnInterim, WorkerGoneError, WorkerProcess
from worldsvc.ipc.messages import Reply, Request
from worldsvc.protocol.errors import Code, ServiceError, brief

_SHARED_TRIES = 2  # For later ones the request has the worker to itself.
_LONE_DEATHS = 2  # One may be chance: restoring a large session takes long, and anything may kill a worker meanwhile.


@dataclass
class _Deaths:
    """Of the workers that had one request."""

    total: int = 0
    lone: int = 0  # Those that had no other session's request.


class Dispatcher:
    """A request that keeps killing workers ends its session. The care here is to blame no other session for that."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._retrying = asyncio.Lock()  # Last tries come one at a time.
        self._on_last_try: Session | None = None
        self._unanswered: WeakKeyDictionary[WorkerProcess, set[Session]] = WeakKeyDictionary()

    async def send(self, session: Session, request: Request[Reply], hear: OnInterim | None = None) -> Reply:
        """The next worker has the session from its journal."""
        deaths = _Deaths()
        for _ in range(_SHARED_TRIES):
            try:
                return await self._send_once(session, request, hear, deaths)
            except WorkerGoneError:
                if self._placement.pool.stopping:
                    raise
        return await self._try_alone(session, request, hear, deaths)

    def is_held_for_a_last_try(self, worker: WorkerProcess | None) -> bool:
        """If so, no other step or job may start there, so that a crash can only be that request's own."""
        return self._on_last_try is not None and self._on_last_try.worker in (None, worker)

    async def _send_once(
        self, session: Session, request: Request[Reply], hear: OnInterim | None, deaths: _Deaths
    ) -> Reply:
        session.check_alive()
        worker = await self._placement.worker_for(session)
        while session is not self._on_last_try and self.is_held_for_a_last_try(worker):
            await self._wait_for_retries()
            session.check_alive()
            worker = await self._placement.worker_for(session)
        session.check_alive()
        unanswered = self._unanswered.setdefault(worker, set())
        unanswered.add(session)
        try:
            return await worker.call(request, hear)
        except WorkerGoneError:
            deaths.total += 1
            deaths.lone += len(unanswered) == 1
            raise
        finally:
            if worker.alive:  # A dead worker's set stays as it was, for each of its requests to see.
                unanswered.discard(session)

    async def _wait_for_retries(self) -> None:
        async with self._retrying:
            pass

    async def _try_alone(
        self, session: Session, request: Request[Reply], hear: OnInterim | None, deaths: _Deaths
    ) -> Reply:
        async with self._retrying:
            self._on_last_try = session
            try:
                while True:
                    try:
                        return await self._send_once(session, request, hear, deaths)
                    except WorkerGoneError:
                        if self._placement.pool.stopping:
                            raise
                    if deaths.lone >= _LONE_DEATHS or deaths.total >= _SHARED_TRIES + _LONE_DEATHS:
                        problem = (
                            f"session {brief(session.id)} has ended, because its step killed {deaths.total} workers"
                        )
                        raise ServiceError(Code.SESSION_LOST, problem)
            finally:
                self._on_last_try = None
                self._placement.pool.announce()
