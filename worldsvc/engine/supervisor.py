"""Keeping a worker running."""

import asyncio
import logging
from collections.abc import Callable

from worldsvc.engine.worker_process import WorkerGoneError, WorkerProcess
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 5


class Supervisor:
    """Starts a worker, and starts another whenever it ends."""

    def __init__(self, settings: Settings, on_loss: Callable[[], None]) -> None:
        self._settings, self._on_loss = settings, on_loss
        self._up = asyncio.Event()
        self.current: WorkerProcess | None = None
        self.restarts = 0
        self.stopping = False

    @property
    def ready(self) -> bool:
        return self.current is not None and self.current.alive

    async def worker(self) -> WorkerProcess:
        """Waits while there is none."""
        while self.current is None or not self.current.alive:
            if self.stopping:
                raise WorkerGoneError
            self._up.clear()
            await self._up.wait()
        return self.current

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `StartupError` if the first worker cannot load."""
        try:
            await self._keep(await WorkerProcess.start(self._settings))
        finally:
            self.stopping = True
            self._up.set()

    async def _keep(self, worker: WorkerProcess) -> None:
        while True:
            self.current = worker
            self._up.set()
            try:
                await worker.ended()
                self._on_loss()
            except asyncio.CancelledError:
                self.stopping = True
                raise
            finally:
                self.current = None
                self._up.clear()
                await worker.stop()
            log.error("worker %d has stopped; starting another", worker.pid)
            self.restarts += 1
            worker = await self._restart()

    async def _restart(self) -> WorkerProcess:
        while True:
            try:
                return await WorkerProcess.start(self._settings)
            except StartupError as error:
                log.error("%s; trying again in %d s", error, _RETRY_AFTER_S)
                await asyncio.sleep(_RETRY_AFTER_S)
