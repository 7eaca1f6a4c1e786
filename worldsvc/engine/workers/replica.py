"""Keeping one worker running."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from worldsvc.engine.workers.launching import Launcher
from worldsvc.engine.workers.process import OnInterim, WorkerGoneError, WorkerProcess
from worldsvc.ipc.messages import Ping, SyncJournals, WorkerInfo
from worldsvc.protocol.errors import StartupError, one_line
from worldsvc.settings import Settings

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 2
_PING_EVERY_S = 0.5
_NOT_READY_AFTER_S = 3  # Without an answer to a ping.
_DEAD_AFTER_S = 20
_LAST_SYNC_S = 3


class Replica:
    """A place for a worker, with a folder of its own. It starts another whenever its worker ends or hangs."""

    info: WorkerInfo  # Of its latest worker, once one has started.

    def __init__(self, number: int, folder: Path, settings: Settings, on_change: Callable[["Replica"], None]) -> None:
        self.number = number
        self.folder = folder
        self._settings = settings
        self._on_change = on_change
        self.on_news: OnInterim | None = None  # From a worker that is loading.
        self._pinged_at: float | None = None  # While a ping is unanswered.
        self.current: WorkerProcess | None = None
        self.starts = 0
        self.draining = False

    @property
    def worker(self) -> WorkerProcess | None:
        return self.current if self.current is not None and self.current.alive else None

    @property
    def ready(self) -> bool:
        is_late = self._pinged_at is not None and time.monotonic() - self._pinged_at > _NOT_READY_AFTER_S
        return self.worker is not None and not is_late

    async def run(self, launcher: Launcher, is_required: bool) -> None:
        """Runs until it is cancelled. If it is required, it raises `StartupError` if its first worker cannot load."""
        while True:
            try:
                worker = await self._start(launcher)
            except StartupError as error:
                if is_required and not self.starts:
                    raise
                log.error("%s; trying again in %d s", error, _RETRY_AFTER_S)
                await asyncio.sleep(_RETRY_AFTER_S)
            else:
                await self._supervise(worker)

    async def _start(self, launcher: Launcher) -> WorkerProcess:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            links = await launcher.launch(self.number)
            return await WorkerProcess.start(links, self._settings, self.folder, hear=self.on_news)
        except StartupError:
            raise
        except Exception as error:  # Such as too few descriptors or processes. It must not end the other workers.
            raise StartupError(f"worker {self.number} cannot be started: {one_line(error)}") from error

    async def _supervise(self, worker: WorkerProcess) -> None:
        self.current = worker
        self.info = worker.info
        self._pinged_at = None
        self.starts += 1
        try:
            self._on_change(self)
            problem = await self._watch(worker)
            log.error("worker %d %s; starting another", worker.pid, problem)
            self.current = None
            self._on_change(self)
        except asyncio.CancelledError:
            with contextlib.suppress(WorkerGoneError, TimeoutError):
                async with asyncio.timeout(_LAST_SYNC_S):
                    await worker.call(SyncJournals())
            raise
        finally:
            self.current = None
            await worker.stop()

    async def _watch(self, worker: WorkerProcess) -> str:
        """Returns what went wrong. A listening thread answers even in the middle of a slice."""
        limit = self._settings.hang_timeout
        try:
            while True:
                self._pinged_at = time.monotonic()
                for rank in worker.ranks:
                    async with asyncio.timeout(min(limit, _DEAD_AFTER_S)):
                        pong = await rank.call(Ping())
                    if pong.slice_seconds > limit:
                        return f"has been in one slice of work for more than {limit:g} s"
                self._pinged_at = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PING_EVERY_S):
                        await worker.ended()
        except TimeoutError:
            return "does not answer"
        except WorkerGoneError:
            return "has stopped"
