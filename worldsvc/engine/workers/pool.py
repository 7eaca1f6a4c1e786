"""The server's workers, and the choice among them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from worldsvc.engine.conditions import Signal
from worldsvc.engine.workers.launching import Launcher, LocalLauncher
from worldsvc.engine.workers.process import WorkerGoneError, WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import Described, Interim
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings
from worldsvc.slices import T
from worldsvc.storage.worker_folders import folder_of, gather_strays


class Pool:
    """`on_change` hears of each worker that has come or gone, before anything is sent to it."""

    def __init__(self, settings: Settings, folder: Path, on_change: Callable[[Replica], None]) -> None:
        self._settings = settings
        self._folder = folder
        self._on_change = on_change
        self._launcher = _choose_launcher(settings)
        self._changed = Signal()
        self._running: list[asyncio.Task[None]] = []
        self.replicas: list[Replica] = []
        self.models: list[Description] = []  # Empty until the first workers are up, and the stored sessions known.
        self.described_models: list[Description] = []
        self.stopping = False

    @property
    def ready(self) -> bool:
        return bool(self.models) and any(replica.ready for replica in self.replicas)

    def available(self) -> list[Replica]:
        """Those that take new work."""
        return [each for each in self.replicas if self.models and each.worker and not each.draining]

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Waits until `condition` gives a value. It is asked again whenever a worker comes or goes."""

        def unless_stopping() -> T | None:
            value = condition()
            if not value and self.stopping:
                raise WorkerGoneError
            return value

        return await self._changed.until(unless_stopping)

    async def worker(self) -> WorkerProcess:
        """Any. Waits while there is none."""
        return await self.until(
            lambda: next((each.worker for each in self.replicas if self.models and each.worker), None)
        )

    def free_bytes(self, placed: Iterable[tuple[Replica | None, str]]) -> dict[Replica, int]:
        """How much of its budget each available replica has left.

        `placed` has each session's replica and model. A session counts at its peak, which a new one has yet to reach.
        """
        workers = {replica: replica.worker for replica in self.available() if replica.worker}
        counts = Counter(placed)
        free = {}
        for replica, worker in workers.items():
            # Workers on one device measure its memory at different moments, so the smallest budget counts for all.
            budget = min(other.info.budget for other in workers.values() if _share_a_device(worker, other))
            held = sum(counts[replica, model] * nbytes for model, nbytes in worker.info.session_bytes.items())
            free[replica] = budget - held
        return free

    def announce(self) -> None:
        self._changed.announce()

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `StartupError` if one of the first workers cannot load."""
        gather_strays(self._folder, self._launcher.replicas)
        try:
            for _ in range(self._launcher.replicas):
                self._add(is_required=True)
            await asyncio.gather(*self._running)
        finally:
            self.stopping = True
            self.announce()
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _add(self, is_required: bool) -> None:
        number = len(self.replicas)
        replica = Replica(number, folder_of(self._folder, number), self._settings, self._on_worker_change)
        replica.on_news = self._on_news
        self.replicas.append(replica)
        self._running.append(asyncio.create_task(replica.run(self._launcher, is_required)))

    def _on_news(self, news: Interim) -> None:
        if isinstance(news, Described):
            self.described_models = news.models
            self.announce()

    def _on_worker_change(self, replica: Replica) -> None:
        self._on_change(replica)
        if replica.current is not None and all(each.starts for each in self.replicas):
            self.models = self.models or replica.current.info.models
            if len(self.replicas) < self._launcher.max_replicas:  # On a cluster, one always waits for a node to join.
                self._add(is_required=False)
        self.announce()


def _share_a_device(one: WorkerProcess, other: WorkerProcess) -> bool:
    return one.link.node == other.link.node and one.info.device == other.info.device


def _choose_launcher(settings: Settings) -> Launcher:
    if settings.ray_address is None:
        return LocalLauncher(settings)
    with contextlib.suppress(ModuleNotFoundError):
        from worldsvc.engine.workers.on_ray import RayLauncher

        return RayLauncher(settings)
    raise StartupError("--ray-address needs Ray: pip install 'worldsvc[ray]'")
