"""The server's workers, and the choice among them."""

import asyncio
import contextlib
import contextvars
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

from worldsvc.engine.conditions import Signal
from worldsvc.engine.workers.launching import Launcher, LocalLauncher
from worldsvc.engine.workers.process import WorkerConfig, WorkerGoneError, WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.hub.pins import Pins
from worldsvc.ipc.messages import Described, Interim
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.settings import Settings
from worldsvc.slices import T
from worldsvc.storage.worker_folders import folder_of, gather_strays, has_sessions


class Pool:
    """`on_change` hears of each worker that has come or gone, before anything is sent to it."""

    def __init__(self, settings: Settings, folder: Path, on_change: Callable[[Replica], None]) -> None:
        self._settings = settings
        self._folder = folder
        self._on_change = on_change
        self._launcher = _choose_launcher(settings)
        self._changed = Signal()
        self._numbers = itertools.count()
        self._running: dict[Replica, asyncio.Task[None]] = {}
        self._failure: BaseException | None = None  # Of one of the first workers.
        self.pins = Pins(folder / "pins")
        self.replicas: list[Replica] = []
        self.is_started = False  # The first workers have been up, and the stored sessions are known.
        self.models: list[Description] = []
        self.described_models: list[Description] = []  # Until it has started.
        self.stopping = False

    @property
    def ready(self) -> bool:
        """Whether each model has a worker that answers."""
        return self.is_started and all(any(each.ready for each in self._serving(model.name)) for model in self.models)

    def has(self, model: str) -> bool:
        return any(each.name == model for each in self.models)

    def available(self, model: str | None = None) -> list[Replica]:
        """Those that take new work, for this model or for any."""
        if not self.is_started or (model is not None and not self.has(model)):
            return []
        return [each for each in self._serving(model) if each.worker and not each.draining]

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Waits until `condition` gives a value. It is asked again whenever a worker comes or goes."""

        def unless_stopping() -> T | None:
            value = condition()
            if not value and self.stopping:
                raise WorkerGoneError
            return value

        return await self._changed.until(unless_stopping)

    async def worker(self, model: str | None) -> WorkerProcess:
        """Any that has the model. Waits while there is none."""

        def first() -> WorkerProcess | None:
            if model is not None:
                self.check_loaded(model)
            return next((each.worker for each in self._serving(model) if each.worker), None)

        await self.until(lambda: self.is_started)
        return await self.until(first)

    def check_loaded(self, model: str) -> None:
        if not self.has(model):
            raise ServiceError(Code.UNKNOWN_MODEL, f"the model {model} has been unloaded", "model")

    def free_bytes(self, model: str, placed: Iterable[tuple[Replica | None, str]]) -> dict[Replica, int]:
        """How much of its budget each replica that is available for the model has left.

        `placed` has each session's replica and model. A session counts at its peak, which a new one has yet to reach.
        """
        workers = {replica: replica.worker for replica in self.available(model) if replica.worker}
        counts = Counter(placed)
        free = {}
        for replica, worker in workers.items():
            # Workers on one device measure its memory at different moments, so the smallest budget counts for all.
            budget = min(other.info.budget for other in workers.values() if _share_a_device(worker, other))
            held = sum(counts[replica, name] * nbytes for name, nbytes in worker.info.session_bytes.items())
            free[replica] = budget - held
        return free

    def announce(self) -> None:
        self._changed.announce()

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `StartupError` if one of the first workers cannot load."""
        gather_strays(self._folder, self._launcher.replicas)
        if not has_sessions(self._folder):
            for location in self.pins.locations():
                self.pins.remove(location)
        try:
            for _ in range(self._launcher.replicas):
                self._add(is_required=True)
            raise await self._changed.until(lambda: self._failure)
        finally:
            self.stopping = True
            self.announce()
            await asyncio.gather(*map(self.stop, list(self._running)))

    def new_replica(self, slot: int, location: str, options: dict[str, str]) -> Replica:
        """For one model, beside those that are on the slot. It is not yet among `replicas`."""
        decode_on = "stream" if self._settings.decode_on == "stream" else None  # A second device is the first worker's.
        changes = {"models": [location], "option": options, "decode_on": decode_on, "lora": []}
        replica = self._new_replica(self._settings.model_copy(update=changes), slot)
        replica.config = replace(replica.config, taken_names=[model.name for model in self.models])
        return replica

    async def start(self, replica: Replica, before_load: Callable[[WorkerProcess], Awaitable[None]]) -> None:
        """Returns once its first worker is ready, or raises why it is not."""
        replica.before_first_load = before_load
        task = self._run(replica, is_required=True)
        await self.until(lambda: replica.starts or task.done())
        if task.cancelled():
            raise WorkerGoneError
        if task.done():
            task.result()

    async def stop(self, replica: Replica) -> None:
        """End its worker, and start no other."""
        if task := self._running.get(replica):
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])
            self._running.pop(replica, None)

    def offer(self, model: Description) -> None:
        self.models = [*self.models, model]
        self.announce()

    def withdraw(self, model: Description) -> None:
        self.models = [each for each in self.models if each.name != model.name]
        self.announce()

    def _serving(self, model: str | None) -> list[Replica]:
        return [each for each in self.replicas if model is None or each.serves(model)]

    def _new_replica(self, settings: Settings, slot: int | None = None) -> Replica:
        number = next(self._numbers)
        config = WorkerConfig(settings, folder_of(self._folder, number), self.pins)
        return Replica(number, number if slot is None else slot, config, self._on_worker_change)

    def _add(self, is_required: bool) -> None:
        replica = self._new_replica(self._settings)
        replica.on_news = self._on_news
        self.replicas.append(replica)
        self._run(replica, is_required).add_done_callback(self._note_failure)

    def _run(self, replica: Replica, is_required: bool) -> asyncio.Task[None]:
        # It outlives the request that loads it, and must not log under that request's id.
        task = asyncio.create_task(replica.run(self._launcher, is_required), context=contextvars.Context())
        task.add_done_callback(lambda _: self.announce())
        self._running[replica] = task
        return task

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self.announce()

    def _on_news(self, news: Interim) -> None:
        if isinstance(news, Described):
            self.described_models = news.models
            self.announce()

    def _on_worker_change(self, replica: Replica) -> None:
        self._on_change(replica)
        if replica.current is not None and all(each.starts for each in self.replicas):
            if not self.is_started:
                self.is_started = True
                self.models = replica.models
            is_on_a_cluster = self._settings.ray_address is not None
            if is_on_a_cluster and len(self.replicas) < self._launcher.max_replicas:  # One waits for a node to join.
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
