"""The server's handle on a worker process."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from pathlib import Path
from typing import Any, Self

from worldsvc.engine.channel import Message, frame, read_message
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.settings import Settings


class WorkerGoneError(ServiceError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the model's worker process has stopped")


class WorkerProcess:
    device: str
    models: list[Description]
    stored: Message  # The sessions that it found in the state folder.

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        segments: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._segments, self._writer = process, segments, writer
        self._calls = itertools.count()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._listener = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, settings: Settings, folder: Path) -> Self:
        """Returns once the models are loaded."""
        (ours, theirs), (segments, their_segments) = socket.socketpair(), socket.socketpair()
        with theirs, their_segments:
            descriptors = theirs.fileno(), their_segments.fileno()
            # -P keeps the working directory off the import path. In a session of its own, the worker is spared a
            # terminal's Ctrl-C, and ends when its socket closes.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "worldsvc.engine.worker_main", *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                # With huge pages, torch takes far fewer faults on large tensors. It reads this when it is imported.
                env={"THP_MEM_ALLOC_ENABLE": "1", **os.environ},
                pass_fds=descriptors,
                start_new_session=True,
            )
        worker = cls(process, segments, *await asyncio.open_connection(sock=ours, limit=1 << 22))
        try:
            await worker._load(settings, folder)
        except BaseException:
            await worker.stop()
            raise
        return worker

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._listener.done()

    async def call(self, op: str, **arguments: Any) -> Message:
        """Requests reach the worker in the order of their calls."""
        if not self.alive:
            raise WorkerGoneError
        number = next(self._calls)
        answer: asyncio.Future[Message] = asyncio.Future()
        self._waiting[number] = answer
        try:
            self._writer.write(frame({"call": number, "op": op, **arguments}))
            message = await answer
        finally:
            del self._waiting[number]
        if "error" in message:
            raise ServiceError(**message["error"])
        return message

    def tell(self, op: str, **arguments: Any) -> None:
        """A request whose answer, if it has one, is not waited for."""
        if self.alive:
            self._writer.write(frame({"call": next(self._calls), "op": op, **arguments}))

    async def ended(self) -> None:
        await asyncio.shield(self._listener)

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
        self._writer.close()
        await self.ended()
        self._segments.close()

    async def _load(self, settings: Settings, folder: Path) -> None:
        try:
            started = await self.call(
                "start", settings=settings.model_dump(mode="json", exclude={"api_key", "admin_key"}), folder=str(folder)
            )
        except WorkerGoneError as error:
            raise StartupError(f"the worker exited with status {await self._process.wait()} while loading") from error
        if "refusal" in started:
            raise StartupError(started["refusal"])
        self.stored = started["stored"]
        self.device, self.models = started["device"], [Description.model_validate(each) for each in started["models"]]

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                message = await read_message(reader, self._segments)
                if (answer := self._waiting.get(message["call"])) and not answer.done():
                    answer.set_result(message)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(WorkerGoneError())
