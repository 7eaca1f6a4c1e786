"""Keeping a worker running."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from worldsvc.engine.worker_process import WorkerGoneError, WorkerProcess
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 2
_PULSE_EVERY_S = 0.5
_LATE_AFTER_S = 3
_SILENT_AT_MOST_S = 20


class Supervisor:
    """Starts a worker, and starts another whenever it ends or hangs."""

    def __init__(
        self, settings: Settings, folder: Path, on_first: Callable[[WorkerProcess], None], on_loss: Callable[[], None]
    ) -> None:
        self._settings, self._folder, self._on_first, self._on_loss = settings, folder, on_first, on_loss
        self._up = asyncio.Event()
        self._asked_at: float | None = None
        self.current: WorkerProcess | None = None
        self.models: list[Description] = []
        self.restarts = 0
        self.stopping = False

    @property
    def ready(self) -> bool:
        is_late = self._asked_at is not None and time.monotonic() - self._asked_at > _LATE_AFTER_S
        return self.current is not None and self.current.alive and not is_late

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
            worker = await WorkerProcess.start(self._settings, self._folder)
            self.models = worker.models
            self._on_first(worker)
            while True:
                await self._keep(worker)
                self.restarts += 1
                worker = await self._restart()
        finally:
            self.stopping = True
            self._up.set()

    async def _keep(self, worker: WorkerProcess) -> None:
        self.current, self._asked_at = worker, None
        self._up.set()
        try:
            log.error("worker %d %s; starting another", worker.pid, await self._watch(worker))
            self._on_loss()
        except asyncio.CancelledError:
            self.stopping = True
            raise
        finally:
            self.current = None
            await worker.stop()

    async def _watch(self, worker: WorkerProcess) -> str:
        """Returns what went wrong. The worker's listening thread answers even in the middle of a slice."""
        limit = self._settings.hang_timeout
        try:
            while True:
                self._asked_at = time.monotonic()
                pulse = await asyncio.wait_for(worker.call("pulse"), min(limit, _SILENT_AT_MOST_S))
                self._asked_at = None
                if pulse["slice_seconds"] > limit:
                    return f"has been in one slice of work for more than {limit:g} s"
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(worker.ended(), _PULSE_EVERY_S)
        except TimeoutError:
            return "does not answer"
        except WorkerGoneError:
            return "has stopped"

    async def _restart(self) -> WorkerProcess:
        while True:
            try:
                return await WorkerProcess.start(self._settings, self._folder)
            except StartupError as error:
                log.error("%s; trying again in %d s", error, _RETRY_AFTER_S)
                await asyncio.sleep(_RETRY_AFTER_S)
