"""Keeping one worker running."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from worldsvc.engine.workers.launching import Launcher
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 2
_PULSE_EVERY_S = 0.5
_LATE_AFTER_S = 3
_SILENT_AT_MOST_S = 20


class Replica:
    """A place for a worker, with a folder of its own. It starts another whenever its worker ends or hangs."""

    def __init__(self, number: int, folder: Path, settings: Settings, on_change: Callable[["Replica"], None]) -> None:
        self.number, self.folder, self._settings, self._on_change = number, folder, settings, on_change
        self._asked_at: float | None = None
        self.current: WorkerProcess | None = None
        self.starts = 0
        self.draining = False

    @property
    def worker(self) -> WorkerProcess | None:
        return self.current if self.current is not None and self.current.alive else None

    @property
    def ready(self) -> bool:
        is_late = self._asked_at is not None and time.monotonic() - self._asked_at > _LATE_AFTER_S
        return self.worker is not None and not is_late

    async def run(self, launcher: Launcher, is_required: bool) -> None:
        """Runs until it is cancelled. If it is required, it raises `StartupError` if its first worker cannot load."""
        while True:
            try:
                links = await launcher.launch(self.number)
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                worker = await WorkerProcess.start(links, self._settings, self.folder)
            except StartupError as error:
                if is_required and not self.starts:
                    raise
                log.error("%s; trying again in %d s", error, _RETRY_AFTER_S)
                await asyncio.sleep(_RETRY_AFTER_S)
            else:
                await self._keep(worker)

    async def _keep(self, worker: WorkerProcess) -> None:
        self.current, self._asked_at, self.starts = worker, None, self.starts + 1
        try:
            self._on_change(self)
            log.error("worker %d %s; starting another", worker.pid, await self._watch(worker))
            self.current = None
            self._on_change(self)
        finally:
            self.current = None
            await worker.stop()

    async def _watch(self, worker: WorkerProcess) -> str:
        """Returns what went wrong. A listening thread answers even in the middle of a slice."""
        limit = self._settings.hang_timeout
        try:
            while True:
                self._asked_at = time.monotonic()
                for rank in worker.ranks:
                    async with asyncio.timeout(min(limit, _SILENT_AT_MOST_S)):
                        pulse = await rank.call("pulse")
                    if pulse["slice_seconds"] > limit:
                        return f"has been in one slice of work for more than {limit:g} s"
                self._asked_at = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PULSE_EVERY_S):
                        await worker.ended()
        except TimeoutError:
            return "does not answer"
        except WorkerGoneError:
            return "has stopped"
