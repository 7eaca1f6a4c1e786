"""Taking a request to a session's worker, and to the next worker if that one dies."""

import asyncio

from worldsvc.engine.placement import Placement
from worldsvc.engine.session import Session
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.ipc.messages import Reply, Request
from worldsvc.protocol.errors import Code, ServiceError, brief

_SHARED_TRIES = 2  # One more follows, for which the request has the worker to itself.


class Dispatcher:
    """A request that keeps killing workers ends its session. The care here is to blame no other session for that."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._retrying = asyncio.Lock()  # Last tries come one at a time.
        self._on_last_try: Session | None = None

    async def send(self, session: Session, request: Request[Reply]) -> Reply:
        """The next worker has the session from its journal."""
        for _ in range(_SHARED_TRIES):
            try:
                return await self._send_once(session, request)
            except WorkerGoneError:
                if self._placement.pool.stopping:
                    raise
        return await self._try_alone(session, request)

    def is_held_for_a_last_try(self, worker: WorkerProcess | None) -> bool:
        """If so, no other step or job may start there, so that a crash can only be that request's own."""
        return self._on_last_try is not None and self._on_last_try.worker in (None, worker)

    async def _send_once(self, session: Session, request: Request[Reply]) -> Reply:
        session.check_alive()
        worker = await self._placement.worker_for(session)
        while session is not self._on_last_try and self.is_held_for_a_last_try(worker):
            await self._wait_for_retries()
            session.check_alive()
            worker = await self._placement.worker_for(session)
        session.check_alive()
        return await worker.call(request)

    async def _wait_for_retries(self) -> None:
        async with self._retrying:
            pass

    async def _try_alone(self, session: Session, request: Request[Reply]) -> Reply:
        async with self._retrying:
            self._on_last_try = session
            try:
                return await self._send_once(session, request)
            except WorkerGoneError as error:
                if self._placement.pool.stopping:
                    raise
                problem = f"session {brief(session.id)} has ended, because its step killed {_SHARED_TRIES + 1} workers"
                raise ServiceError(Code.SESSION_LOST, problem) from error
            finally:
                self._on_last_try = None
                self._placement.pool.announce()
