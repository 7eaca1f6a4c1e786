"""Keeping one worker running."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from worldsvc.engine.workers.launching import Launcher
from worldsvc.engine.workers.process import OnInterim, WorkerConfig, WorkerGoneError, WorkerProcess
from worldsvc.ipc.messages import Ping, SetBudgets, SyncJournals, UnloadModel, WorkerInfo
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import ServiceError, StartupError, one_line

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 2
_PING_EVERY_S = 0.5
_NOT_READY_AFTER_S = 3  # Without an answer to a ping.
_DEAD_AFTER_S = 20
_LAST_SYNC_S = 3


class Replica:
    """A place for a worker, with a folder of its own. It starts another whenever its worker ends or hangs.

    Its `slot` is the launcher's number for its devices. Replicas of different models may share one.
    """

    info: WorkerInfo  # Of its latest worker, once one has started.

    def __init__(self, number: int, slot: int, config: WorkerConfig, on_change: Callable[["Replica"], None]) -> None:
        self.number = number
        self.slot = slot
        self.config = config
        self.folder = config.folder
        self.models: list[Description] = []  # In the order of `config.settings.models`, once a worker has started.
        self._on_change = on_change
        self.before_first_load: Callable[[WorkerProcess], Awaitable[None]] | None = None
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

    def serves(self, model: str) -> bool:
        return any(each.name == model for each in self.models)

    def location_of(self, model: str) -> str:
        return self.config.settings.models[[each.name for each in self.models].index(model)]

    def use_offload(self, mode: str) -> None:
        self._change_settings(offload=mode)

    async def set_budgets(self, budgets: dict[str, int]) -> None:
        self.config = replace(self.config, budgets=budgets)
        await self._update_worker()

    async def unload(self, model: str) -> None:
        """Unload one of several models. Later workers start without it, and without the options that only it knew."""
        settings = self.config.settings
        kept = [pair for pair in zip(self.models, settings.models, strict=True) if pair[0].name != model]
        self.models = [description for description, _ in kept]
        known = {name for each in self.models for name in self.info.options[each.name]}
        options = {name: value for name, value in settings.option.items() if name in known}
        self.config = replace(self.config, taken_names=[*self.config.taken_names, model.partition("@")[0]])
        self._change_settings(models=[location for _, location in kept], option=options)
        await self._update_worker()

    async def run(self, launcher: Launcher, is_required: bool) -> None:
        """Runs until it is cancelled. If it is required, it raises `StartupError` if its first worker cannot load."""
        while True:
            try:
                worker = await self._start(launcher)
            except (StartupError, ServiceError) as error:
                if is_required and not self.starts:
                    raise
                log.error("%s; trying again in %d s", error, _RETRY_AFTER_S)
                await asyncio.sleep(_RETRY_AFTER_S)
            else:
                await self._supervise(worker)

    async def _start(self, launcher: Launcher) -> WorkerProcess:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            links = await launcher.launch(self.slot)
            async with WorkerProcess.starting(links, self.config.pins) as worker:
                if self.before_first_load is not None and not self.starts:
                    await self.before_first_load(worker)
                await worker.load(self.config, self.on_news)
                self.models = self.models or worker.info.models
                await self._apply_config(worker)
                return worker
        except (StartupError, ServiceError):
            raise
        except Exception as error:  # Such as too few descriptors or processes. It must not end the other workers.
            raise StartupError(f"worker {self.number} cannot be started: {one_line(error)}") from error

    def _change_settings(self, **changes: object) -> None:
        self.config = replace(self.config, settings=self.config.settings.model_copy(update=changes))

    async def _update_worker(self) -> None:
        if (worker := self.worker) is not None:
            with contextlib.suppress(WorkerGoneError):  # The next one starts as the config says.
                await self._apply_config(worker)
            self.info = worker.info

    async def _apply_config(self, worker: WorkerProcess) -> None:
        """Tell a running worker what has changed since it was told what to load."""
        for model in worker.info.models:
            if not self.serves(model.name):
                worker.info = await worker.call(UnloadModel(model.name))
        if self.config.budgets is not None:
            worker.info = await worker.call(SetBudgets(self.config.budgets))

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
        limit = self.config.settings.hang_timeout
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
