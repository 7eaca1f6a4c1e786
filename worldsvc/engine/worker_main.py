"""A worker's process. One thread runs the models; another listens, so that questions are answered during a step."""

import contextlib
import os
import queue
import socket
import sys
import threading
from pathlib import Path

from worldsvc.engine import devices
from worldsvc.engine.adapter import find_adapters
from worldsvc.engine.channel import Channel, Message
from worldsvc.engine.worker import Worker
from worldsvc.logs import configure_logging
from worldsvc.media.reduction import is_out_of_memory
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

_IDLE_AFTER_S = 2


class WorkerMain:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._worker: Worker | None = None

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        start = self._inbox.get()
        try:
            worker = self._worker = self._load(Settings.model_validate(start["settings"]), Path(start["folder"]))
        except StartupError as error:
            self._channel.send({"call": start["call"], "refusal": str(error)})
            return
        stored = {
            "sessions": [resident.facts.model_dump() for resident in worker.sessions.residency.residents.values()],
            "unusable": worker.sessions.unusable,
        }
        models = [loaded.description.model_dump() for loaded in worker.models.values()]
        self._channel.send({"call": start["call"], "models": models, "device": str(worker.device), "stored": stored})
        while True:
            delay = worker.scheduler.delay()
            try:
                worker.accept(self._inbox.get(timeout=min(delay, _IDLE_AFTER_S)))
            except queue.Empty:
                if delay < _IDLE_AFTER_S:
                    worker.scheduler.run_slice()
                else:
                    devices.rest(worker.device)
                    worker.accept(self._inbox.get())

    def _load(self, settings: Settings, folder: Path) -> Worker:
        device = devices.choose_device(settings.device)
        dtype = devices.choose_dtype(settings.dtype, device)
        devices.prepare(device, dtype)
        try:
            return Worker(
                find_adapters(settings.models, settings.option), device, dtype, settings, folder, self._channel.send
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise StartupError(f"the weights do not fit on {device}; `worldsvc plan` gives their size") from error

    def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            for request in self._channel:
                if request["op"] == "stats" and self._worker is not None:
                    self._channel.send({"call": request["call"], **self._worker.stats()})
                elif request["op"] == "pulse" and self._worker is not None:
                    self._channel.send({"call": request["call"], "slice_seconds": self._worker.scheduler.slice_seconds})
                else:
                    self._inbox.put(request)
        os._exit(0)  # The server is gone, and nobody is left to answer.


if __name__ == "__main__":
    configure_logging()
    os.umask(0o077)
    WorkerMain(Channel(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))).run()
