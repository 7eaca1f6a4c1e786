"""One socket to `/v1/session`, which pairs replies with requests."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from worldsvc.client.compat import time_limit
from worldsvc.client.files import refusal
from worldsvc.client.recording.recorder import Recorder
from worldsvc.protocol.addresses import may_use_proxy
from worldsvc.protocol.codec import MAX_TOGETHER, pack, unpack
from worldsvc.protocol.errors import Code, ServiceError

Message: TypeAlias = dict[str, Any]
Inbox: TypeAlias = Callable[[Message | Exception], None]

T = TypeVar("T")

_BATCH_OVERHEAD = 64  # Bytes, around the requests.
_PATH = "/v1/session"
_inherited: list[object] = []  # What a parent process's connections hold. Collecting it here would close their files.


@dataclass
class Position:
    """Where a session is, shared by all the handles on it."""

    next_step: int = 0
    epoch: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def update(self, status: Message) -> None:
        self.next_step = status["next_step"]
        self.epoch = status["epoch"]


class _Gathered(NamedTuple):
    """A request that waits to leave in a batch."""

    message: Message
    data: bytes


class _Unanswered(NamedTuple):
    data: bytes
    reply: asyncio.Future[Message]
    on_part: Callable[[Message], None] | None  # Takes the messages of a reply that has `more` to come.


class Connection:
    """If the socket is lost, it is opened again, and all that was not answered is sent again. Tokens make that safe."""

    def __init__(self, url: str, api_key: str | None, reconnect_for: float, timeout: float | None) -> None:
        self._url = url
        self._reconnect_for = reconnect_for
        self._timeout = timeout
        self.headers = {} if api_key is None else {"Authorization": f"Bearer {api_key}"}
        self.positions: dict[str, Position] = {}
        self._numbers = itertools.count()
        self._is_open = False
        self._refusal: ServiceError | None = None  # Why the server would not have it back.
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.inboxes: dict[str, Inbox] = {}  # By session: who takes the messages that answer no request.
        self.resumptions: dict[str, dict[str, bytes]] = {}  # By session: the messages that set its stream up again.
        self.recorders: dict[str, Recorder] = {}
        self._waiting: dict[int, _Unanswered] = {}
        self._sends: set[asyncio.Task[None]] = set()
        self._batch: list[_Gathered] | None = None  # While `together` gathers requests.

    async def open(self) -> None:
        async with self.within(None, "connecting"):
            await self._connect()
        self._is_open = True
        self._reader = asyncio.create_task(self._read())

    async def reopen_after_fork(self) -> None:
        """A child process keeps its sessions, on a socket of its own. Streams and recordings stay with the parent."""
        _inherited.append(vars(self).copy())
        for inbox in self.inboxes.values():
            inbox(ConnectionError("the stream belongs to the process that this one was forked from"))
        for position in self.positions.values():
            position.turn = asyncio.Lock()
        self._start_afresh()
        await self.open()

    def timeout(self, given: float | None) -> float | None:
        """A call's own, or else the client's."""
        return self._timeout if given is None else given

    def within(self, timeout: float | None, what: str) -> contextlib.AbstractAsyncContextManager[None]:
        return time_limit(self.timeout(timeout), f"{what}: the server has not answered")

    async def request(self, kind: str, on_part: Callable[[Message], None] | None = None, /, **fields: Any) -> Message:
        number = next(self._numbers)
        fields = {"request": number, "token": secrets.token_hex(16)} | fields
        unanswered = _Unanswered(self.encode(kind, **fields), asyncio.get_running_loop().create_future(), on_part)
        self._waiting[number] = unanswered
        try:
            if self._batch is None:
                await self.send(unanswered.data)
            else:
                self._batch.append(_Gathered(_message(kind, fields), unanswered.data))
            return _raise_if_error(await unanswered.reply)
        finally:
            del self._waiting[number]

    async def together(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run calls whose first requests leave in as few messages as fit. An error is raised once all have ended."""
        batch: list[_Gathered] = []
        self._batch = batch
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            await asyncio.sleep(0)  # Each runs up to its request.
            self._batch = None
            for part in _parts(batch, self.hello["limits"]["message_bytes"] - _BATCH_OVERHEAD):
                messages = [each.message for each in part]
                await self.send(part[0].data if len(part) == 1 else self.encode("batch", requests=messages))
            await asyncio.gather(*tasks, return_exceptions=True)
            return [task.result() for task in tasks]
        finally:
            self._batch = None
            for task in tasks:
                task.cancel()

    def encode(self, kind: str, **fields: Any) -> bytes:
        data = pack(_message(kind, fields))
        if len(data) > (limit := self.hello["limits"]["message_bytes"]):  # The server would close the socket.
            raise ServiceError(Code.BAD_MESSAGE, f"the message has {len(data)} bytes, and the limit is {limit}")
        return data

    async def send(self, data: bytes) -> None:
        if self._reader.done():
            raise self._closed()
        with contextlib.suppress(ConnectionClosed):  # The reader deals with that.
            await self._socket.send(data)

    async def tell(self, kind: str, **fields: Any) -> None:
        """A request whose reply is dropped."""
        with contextlib.suppress(ConnectionError):
            await self.send(self.encode(kind, request=next(self._numbers), **fields))

    def send_soon(self, data: bytes) -> None:
        """For a caller that cannot wait. If the connection has ended, the message is dropped."""

        async def send() -> None:
            with contextlib.suppress(ConnectionClosed):
                await self._socket.send(data)

        task = asyncio.create_task(send())
        self._sends.add(task)
        task.add_done_callback(self._sends.discard)

    async def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        await self._socket.close()
        self._reader.cancel()
        await asyncio.wait([self._reader])
        await asyncio.gather(*map(self.end_recording, list(self.recorders)))

    async def end_recording(self, session_id: str) -> None:
        if recorder := self.recorders.pop(session_id, None):
            await asyncio.to_thread(recorder.close)

    def drop_socket(self) -> None:
        """Treat it as lost, so that it is opened again."""
        self._socket.transport.abort()

    def http_url(self, path: str) -> str:
        return _address(self._url).removesuffix(_PATH).replace("ws", "http", 1) + path

    async def _connect(self) -> None:
        address = _address(self._url)
        proxy = may_use_proxy(address) or None  # True takes the system's.
        try:
            socket = await connect(
                address, additional_headers=self.headers, compression=None, max_size=None, proxy=proxy
            )
            self.hello: Message = await _hello(socket)
            self._socket = socket
        except InvalidStatus as error:
            if error.response.status_code in (401, 403):
                raise refusal(bytes(error.response.body)) from error
            raise ConnectionError(f"cannot connect to {self._url}: {error}") from error
        except (OSError, EOFError, asyncio.TimeoutError, WebSocketException) as error:
            raise ConnectionError(f"cannot connect to {self._url}: {error}") from error

    async def _read(self) -> None:
        try:
            while True:
                with contextlib.suppress(ConnectionClosed):
                    while True:
                        self._deliver(unpack(await self._socket.recv(decode=False), trusted=True))
                if not self._is_open or not await self._reconnect():
                    return
                self._resend()
        finally:
            for _, reply, _ in self._waiting.values():
                if not reply.done():
                    reply.set_exception(self._closed())
            for inbox in self.inboxes.values():
                inbox(self._closed())

    async def _reconnect(self) -> bool:
        deadline = time.monotonic() + self._reconnect_for
        pause = 0.02
        while time.monotonic() < deadline:
            try:
                async with time_limit(deadline - time.monotonic(), "the server has not come back"):
                    await self._connect()
            except ServiceError as error:
                self._refusal = error
                return False
            except TimeoutError:
                return False
            except ConnectionError:
                pause = min(2 * pause, 1)
                await asyncio.sleep(pause)
            else:
                return True
        return False

    def _closed(self) -> ConnectionError:
        cause = "" if self._refusal is None else f" ({self._refusal.message})"
        return ConnectionError(
            f"the connection to the server is closed{cause}; its sessions can be attached from a new one"
        )

    def _resend(self) -> None:
        """In a task of its own, because the replies must be read meanwhile."""
        messages = [self.encode("attach", session=session_id) for session_id in self.positions]  # Or they would expire.
        messages += [data for resumption in self.resumptions.values() for data in resumption.values()]
        messages += [unanswered.data for unanswered in self._waiting.values()]

        async def send_all(socket: ClientConnection) -> None:
            with contextlib.suppress(ConnectionClosed):
                for data in messages:
                    await socket.send(data)

        self._resending = asyncio.create_task(send_all(self._socket))

    def _deliver(self, message: Message) -> None:
        if message.get("code") == Code.UNAVAILABLE:
            return  # The server is stopping. The request goes to the next one.
        if "request" in message:
            if unanswered := self._waiting.get(message["request"]):
                self._answer(unanswered, message)
        elif "session" in message:
            if message["type"] == "chunk" and message.get("streaming") and message["session"] in self.recorders:
                self.recorders[message["session"]].note_streamed(message)
            if inbox := self.inboxes.get(message["session"]):
                inbox(_error(message) if message["type"] == "error" else message)
        elif message["type"] == "error":
            # The server could not read some request at all. Failing them all is better than one waiting for ever.
            for unanswered in self._waiting.values():
                self._answer(unanswered, message)

    def _answer(self, unanswered: _Unanswered, message: Message) -> None:
        if unanswered.reply.done():
            return
        if message.get("more") and unanswered.on_part is not None:
            unanswered.on_part(message)
            return
        if message["type"] != "error" and (recorder := self.recorders.get(message.get("session", ""))):
            recorder.note_reply(unanswered.data, message)
        unanswered.reply.set_result(message)


def _parts(batch: list[_Gathered], limit: int) -> list[list[_Gathered]]:
    """Runs of requests that have at most `limit` bytes. A larger request is alone."""
    parts: list[list[_Gathered]] = []
    nbytes = 0
    for request in batch:
        if not parts or nbytes + len(request.data) > limit or len(parts[-1]) == MAX_TOGETHER:
            parts.append([])
            nbytes = 0
        parts[-1].append(request)
        nbytes += len(request.data)
    return parts


def _message(kind: str, fields: Message) -> Message:
    return {"type": kind} | {name: value for name, value in fields.items() if value is not None}


async def _hello(socket: ClientConnection) -> Message:
    """A server that is loading its models says nothing for minutes, so a caller may well give up."""
    try:
        return _raise_if_error(unpack(await socket.recv(decode=False)))
    except BaseException:
        socket.transport.abort()
        raise


def _address(url: str) -> str:
    """`host:port`, an http address and the route's full address all name the same server."""
    parts = urlsplit(url if "://" in url else f"ws://{url}")
    path = parts.path.rstrip("/").removesuffix(_PATH) + _PATH
    return parts._replace(scheme=parts.scheme.replace("http", "ws"), path=path).geturl()


def _raise_if_error(message: Message) -> Message:
    if message["type"] == "error":
        raise _error(message)
    return message


def _error(message: Message) -> ServiceError:
    return ServiceError(message["code"], message["message"], message.get("field"))
