"""A worker's process. One thread runs the models, and others listen for requests, answer `/stats` and sync journals."""

import contextlib
import gc
import logging
import os
import queue
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from worldsvc import allocator, privacy
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.hub import commits
from worldsvc.hub.pins import Pins
from worldsvc.ipc.channel import Channel
from worldsvc.ipc.messages import (
    Described,
    Done,
    Failure,
    GetStats,
    Measure,
    Message,
    Ping,
    Pong,
    Start,
    SyncJournals,
    WithId,
    WorkerInfo,
    WorkerStats,
)
from worldsvc.ipc.sharing import Sharing
from worldsvc.logs import configure_logging, log_as_json, working_on
from worldsvc.media.out_of_memory import is_out_of_memory
from worldsvc.protocol.errors import Code, StartupError, as_service_error
from worldsvc.settings import Settings
from worldsvc.state import device_bytes
from worldsvc.storage.sessions import SessionStore
from worldsvc.worker import devices
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.footprint import measure
from worldsvc.worker.models.loading import load_models
from worldsvc.worker.worker import Worker

if TYPE_CHECKING:
    from worldsvc.worker.parallel.networks import SplitNetworks

log = logging.getLogger(__name__)

_IDLE_AFTER_S = 2
_SYNC_EVERY_S = 0.5
_SWITCH_INTERVAL_S = 0.0005  # Python's 5 ms would be paid after every kernel launch, while another thread has work.
_STATS_PATIENCE_S = 1  # How long `/stats` waits for the work that follows a reply, such as a commit pass.


class WorkerMain:
    """The only process of a worker, or one rank of a parallel group. Ranks other than 0 are followers."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # None says that a task which was waiting can go on.
        self._requests: queue.SimpleQueue[tuple[int, Message] | None] = queue.SimpleQueue()
        self._stats_calls: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()  # Each with its deadline.
        self._device = torch.device("cpu")
        self._worker: Worker | None = None  # A follower has none, and only these two:
        self._weight_bytes = 0
        self._workspace = Workspace()

    def run(self) -> None:
        allocator.use_one_heap()  # Other threads load sessions, and their own heaps would not shrink again.
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._answer_stats, daemon=True).start()
        call, start = self._wait_for_start()
        try:
            split = self._load(call, start)
        except StartupError as error:
            self._channel.send(call, Failure(Code.UNAVAILABLE, str(error)))
            threading.Event().wait()  # To end now would make the other ranks fail first, and for no stated reason.
        commits.keep_for_offline_use()
        gc.collect()
        gc.freeze()  # Loading leaves a million objects that stay. Each collection that walked them would delay a step.
        if self._worker is not None:
            if split is not None:
                split.end_warm_up()
            self._channel.send(call, self._worker.info())
            self._serve(self._worker)
        elif split is not None:
            devices.release_memory(self._device)
            self._channel.send(call, WorkerInfo(str(self._device)))
            split.follow()

    def _wait_for_start(self) -> tuple[int, Start]:
        while True:
            arrival = self._requests.get()
            assert arrival is not None
            call, request = arrival
            assert isinstance(request, Measure | Start)
            commits.use_pins(Pins(Path(request.pins)))
            if request.settings["log_format"] == "json":
                log_as_json()
            if isinstance(request, Start):
                return call, request
            try:
                self._channel.send(call, measure(request))
            except StartupError as error:
                self._channel.send(call, Failure(Code.UNAVAILABLE, str(error)))

    def _serve(self, worker: Worker) -> None:
        """New requests come first. Between them it runs slices."""
        worker.scheduler.on_ready = partial(self._requests.put, None)
        threading.Thread(target=_sync_journals, args=(worker.sessions.store,), daemon=True).start()
        while True:
            delay = worker.scheduler.delay()
            try:
                arrival = self._requests.get(timeout=min(delay, _IDLE_AFTER_S))
            except queue.Empty:
                if delay < _IDLE_AFTER_S:
                    worker.scheduler.run_slice()
                    continue
                worker.tidy_up()
                arrival = self._requests.get()
            if arrival is not None:
                _accept(worker, *arrival)
            del arrival  # It may hold frames.

    def _listen(self) -> None:
        """It never waits for other work, so the server can tell a busy worker from a dead one."""
        try:
            with contextlib.suppress(ConnectionError):
                for call, request in self._channel:
                    self._route(call, request)
        except Exception:
            log.exception("the worker cannot read its requests")
            os._exit(1)
        os._exit(0)  # The server is gone, and nobody is left to answer.

    def _route(self, call: int, request: Message) -> None:
        if isinstance(request, Ping):
            self._channel.send(call, Pong(0 if self._worker is None else self._worker.scheduler.slice_seconds))
        elif isinstance(request, GetStats):
            self._stats_calls.put((call, time.monotonic() + _STATS_PATIENCE_S))
        elif isinstance(request, SyncJournals):
            threading.Thread(target=self._sync_now, args=(call,), daemon=True).start()
        else:
            self._requests.put((call, request))

    def _sync_now(self, call: int) -> None:
        if self._worker is not None:
            self._worker.sessions.store.sync_all()
        with contextlib.suppress(ConnectionError):
            self._channel.send(call, Done())

    def _answer_stats(self) -> None:
        while True:
            call, deadline = self._stats_calls.get()
            with contextlib.suppress(ConnectionError):
                self._channel.send(call, self._stats(deadline))

    def _stats(self, deadline: float) -> WorkerStats | Failure:
        try:
            return self._follower_stats() if self._worker is None else self._worker.stats(deadline)
        except Exception as error:  # The next call must still find this thread.
            return Failure.of(as_service_error(error))

    def _follower_stats(self) -> WorkerStats:
        report = {
            "weights": self._weight_bytes,
            "workspace": self._workspace.nbytes,
            "capacity": devices.capacity(self._device),
            **devices.usage(self._device),
        }
        return WorkerStats(devices={str(self._device): report})

    def _load(self, call: int, start: Start) -> "SplitNetworks | None":
        settings = Settings.model_validate(start.settings)
        folder = Path(start.folder)
        if not folder.is_dir():
            raise StartupError(f"{socket.gethostname()} does not see {folder}; --state-dir must be shared by all nodes")
        device = devices.choose_device(start.devices[start.rank])
        dtype = devices.choose_dtype(settings.dtype, device)
        devices.prepare(device, dtype)
        self._device = device
        adapters = find_adapters(settings.models, settings.option, start.taken_names)
        self._channel.send(call, Described([adapter.describe() for adapter in adapters]))
        split = _join_group(settings, start, device)
        try:
            if split is None or start.rank == 0:
                send = self._channel.send
                sharing = Sharing(start.workers_on_device, start.workers_on_host)
                self._worker = Worker(
                    adapters, device, dtype, settings, folder, send, sharing, split, start.serves, start.budgets
                )
                return split
            for _ in load_models(adapters, device, dtype, self._workspace, settings, split=split.add, is_follower=True):
                pass  # A follower keeps only the transformers, which `split` holds.
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise StartupError(f"the weights do not fit on {device}; `worldsvc plan` gives their size") from error
        weights = [list(tensors_of(part.network)) for part in split.parts]
        self._weight_bytes = sum(device_bytes(weights).values())
        return split


def _accept(worker: Worker, call: int, request: Message) -> None:
    if isinstance(request, WithId):
        with working_on(request.request_id):
            worker.accept(call, request.request)
    else:
        worker.accept(call, request)


def _sync_journals(store: SessionStore) -> None:
    while True:
        started = time.monotonic()
        store.sync_all()
        time.sleep(max(started + _SYNC_EVERY_S - time.monotonic(), 0))


def _join_group(settings: Settings, start: Start, device: torch.device) -> "SplitNetworks | None":
    if not settings.parallel:
        return None
    # torch's distributed modules take seconds to import.
    from worldsvc.worker.parallel.networks import join_group

    return join_group(settings, start.rank, device, start.rendezvous)


if __name__ == "__main__":
    configure_logging()
    privacy.keep_files_private()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    WorkerMain(Channel(*sockets)).run()
