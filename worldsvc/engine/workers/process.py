"""The server's handle on a worker: one process, or the ranks of a parallel model behind their leader."""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

from worldsvc.engine.workers.launching import Link
from worldsvc.hub.pins import Pins
from worldsvc.ipc.channel import encode_message, read_message
from worldsvc.ipc.jobs import AdvanceJob, CheckLoras, StartJob
from worldsvc.ipc.messages import (
    Failure,
    Footprint,
    Interim,
    Measure,
    Message,
    Reply,
    Request,
    Start,
    WithId,
    WorkerInfo,
)
from worldsvc.ipc.sessions import SessionRequest
from worldsvc.logs import request_id
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.settings import Settings
from worldsvc.storage.state_folder import delete

log = logging.getLogger(__name__)

_READ_BUFFER_BYTES = 1 << 22

OnInterim: TypeAlias = Callable[[Interim], None]


class WorkerGoneError(ServiceError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the model's worker process has stopped")


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is to load, and where it keeps its files."""

    settings: Settings
    folder: Path
    pins: Pins
    serves: bool = True
    budgets: dict[str, int] | None = None
    taken_names: list[str] = field(default_factory=list)  # A model with one of these adds its revision to its name.

    @property
    def public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude={"api_key", "admin_key"})


class WorkerProcess:
    info: WorkerInfo  # Once it has started.

    def __init__(self, link: Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.link = link
        self.ranks = [self]
        self._writer = writer
        self._calls = itertools.count()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._hearers: dict[int, OnInterim | None] = {}
        self._listener = asyncio.create_task(self._listen(reader))

    @classmethod
    @contextlib.asynccontextmanager
    async def starting(cls, links: list[Link], pins: Pins) -> AsyncIterator[Self]:
        """Gives the leader, which is yet to `load`. If the block raises, the processes are ended."""
        ranks: list[Self] = []
        try:
            for link in links:
                reader, writer = await asyncio.open_connection(sock=link.connection, limit=_READ_BUFFER_BYTES)
                ranks.append(cls(link, reader, writer))
            ranks[0].ranks = list(ranks)
            yield ranks[0]
        except BaseException:
            for link in links[len(ranks) :]:
                link.abandon()
            await _stop(ranks)
            _remove_partial_downloads(pins)
            raise

    @property
    def pid(self) -> int:
        return self.link.process.pid

    @property
    def alive(self) -> bool:
        return not any(rank._listener.done() for rank in self.ranks)

    @property
    def busy(self) -> int:
        """How many of its calls are unanswered."""
        return len(self._waiting)

    async def call(self, request: Request[Reply], hear: OnInterim | None = None) -> Reply:
        """Requests reach the worker in the order of their calls. Raises `ServiceError` if the reply is a `Failure`."""
        if not self.alive:
            raise WorkerGoneError
        number = next(self._calls)
        has_id = request_id.get() and isinstance(request, SessionRequest | StartJob | AdvanceJob | CheckLoras)
        self._writer.write(encode_message(number, WithId(str(request_id.get()), request) if has_id else request))
        self._waiting[number] = asyncio.Future()
        self._hearers[number] = hear
        try:
            reply = await self._waiting[number]
        finally:
            del self._waiting[number], self._hearers[number]
        if isinstance(reply, Failure):
            raise reply.as_error()
        return cast(Reply, reply)

    def tell(self, request: Request[Any]) -> None:
        """Send a request, and ignore its reply."""
        if self.alive:
            self._writer.write(encode_message(next(self._calls), request))

    async def ended(self) -> None:
        """Waits until any of its ranks has ended."""
        await asyncio.wait([rank._listener for rank in self.ranks], return_when=asyncio.FIRST_COMPLETED)

    async def stop(self) -> None:
        await _stop(self.ranks)

    async def measure(self, config: WorkerConfig, room: int) -> Footprint:
        pins = str(config.pins.folder)
        return await self._ask_at_start(
            Measure(config.public_settings, self.link.device, pins, config.taken_names, room)
        )

    async def load(self, config: WorkerConfig, hear: OnInterim | None = None) -> None:
        rendezvous = config.folder / f"rendezvous-{secrets.token_hex(8)}"
        loading = []
        for number, rank in enumerate(self.ranks):
            start = Start(
                settings=config.public_settings,
                folder=str(config.folder),
                rank=number,
                devices=[each.link.device for each in self.ranks],
                rendezvous=str(rendezvous),
                workers_on_device=rank.link.sharing.device,
                workers_on_host=rank.link.sharing.host,
                serves=config.serves,
                pins=str(config.pins.folder),
                budgets=config.budgets,
                taken_names=config.taken_names,
            )
            loading.append(asyncio.create_task(rank._load(start, hear)))
        try:
            await asyncio.gather(*loading)
        finally:
            for task in loading:
                task.cancel()
            delete(rendezvous)

    async def _load(self, start: Start, hear: OnInterim | None) -> None:
        self.info = await self._ask_at_start(start, hear)

    async def _ask_at_start(self, request: Request[Reply], hear: OnInterim | None = None) -> Reply:
        try:
            return await self.call(request, hear)
        except WorkerGoneError as error:
            await self.stop()
            status = await self.link.process.wait()
            raise StartupError(f"the worker exited with status {status} while loading") from error
        except ServiceError as refusal:
            raise StartupError(refusal.message) from refusal

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        """When this ends, for whatever reason, the worker counts as dead and is replaced."""
        try:
            while True:
                self._deliver(*await read_message(reader, self.link.segments))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except Exception:
            log.exception("a reply from worker %d cannot be read", self.pid)
        finally:
            for unanswered in self._waiting.values():
                if not unanswered.done():
                    unanswered.set_exception(WorkerGoneError())

    def _deliver(self, call: int, message: Message) -> None:
        if isinstance(message, Interim):
            if hear := self._hearers.get(call):
                hear(message)
        elif (waiting := self._waiting.get(call)) and not waiting.done():
            waiting.set_result(message)


async def _stop(ranks: Sequence[WorkerProcess]) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            rank.link.process.kill()
    for rank in ranks:
        await rank.link.process.wait()
        rank._writer.close()
        await asyncio.wait([rank._listener])
        if rank.link.segments is not None:
            rank.link.segments.close()


def _remove_partial_downloads(pins: Pins) -> None:
    for location in pins.locations():
        from worldsvc.hub.cache import remove_partial_files  # The hub's library is slow to import.

        remove_partial_files(location.partition("@")[0])
