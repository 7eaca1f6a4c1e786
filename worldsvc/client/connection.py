"""One socket to `/v1/session`, which pairs replies with requests."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from worldsvc.client.files import refusal
from worldsvc.protocol.codec import pack, unpack
from worldsvc.protocol.errors import Code, ServiceError

Message: TypeAlias = dict[str, Any]
Inbox: TypeAlias = Callable[[Message | Exception], None]

_PATH = "/v1/session"


@dataclass
class Position:
    """Where a session is, shared by all the handles on it."""

    next_step: int = 0
    epoch: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def update(self, status: Message) -> None:
        self.next_step = status["next_step"]
        self.epoch = status["epoch"]


class Connection:
    """If the socket is lost, it is opened again, and all that was not answered is sent again. Tokens make that safe."""

    def __init__(self, url: str, api_key: str | None, reconnect_for: float, timeout: float | None) -> None:
        self._url = url
        self._reconnect_for = reconnect_for
        self._timeout = timeout
        self.headers = {} if api_key is None else {"Authorization": f"Bearer {api_key}"}
        self.inboxes: dict[str, Inbox] = {}  # By session: who takes the messages that answer no request.
        self.resumptions: dict[str, dict[str, bytes]] = {}  # By session: the messages that set its stream up again.
        self.positions: dict[str, Position] = {}
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[bytes, asyncio.Future[Message]]] = {}
        self._sends: set[asyncio.Task[None]] = set()
        self._closing = False

    async def open(self) -> None:
        async with self.within(None, "connecting"):
            await self._connect()
        self._reader = asyncio.create_task(self._read())

    def timeout(self, given: float | None) -> float | None:
        """A call's own, or else the client's."""
        return self._timeout if given is None else given

    @contextlib.asynccontextmanager
    async def within(self, timeout: float | None, what: str) -> AsyncIterator[None]:
        seconds = self.timeout(timeout)
        try:
            async with asyncio.timeout(seconds) as timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            raise TimeoutError(f"{what}: the server has not answered within {seconds:g} s") from None

    async def request(self, kind: str, **fields: Any) -> Message:
        number = next(self._numbers)
        reply = asyncio.get_running_loop().create_future()
        data = self.encode(kind, request=number, **{"token": secrets.token_hex(16)} | fields)
        self._waiting[number] = data, reply
        try:
            await self.send(data)
            return _raise_if_error(await reply)
        finally:
            del self._waiting[number]

    def encode(self, kind: str, **fields: Any) -> bytes:
        data = pack({"type": kind} | {name: value for name, value in fields.items() if value is not None})
        if len(data) > (limit := self.hello["limits"]["message_bytes"]):  # The server would close the socket.
            raise ServiceError(Code.BAD_MESSAGE, f"the message has {len(data)} bytes, and the limit is {limit}")
        return data

    async def send(self, data: bytes) -> None:
        if self._reader.done():
            raise _closed()
        with contextlib.suppress(ConnectionClosed):  # The reader deals with that.
            await self._socket.send(data)

    def send_soon(self, data: bytes) -> None:
        """For a caller that cannot wait. If the connection has ended, the message is dropped."""

        async def send() -> None:
            with contextlib.suppress(ConnectionClosed):
                await self._socket.send(data)

        task = asyncio.create_task(send())
        self._sends.add(task)
        task.add_done_callback(self._sends.discard)

    async def close(self) -> None:
        self._closing = True
        await self._socket.close()
        self._reader.cancel()
        await asyncio.wait([self._reader])

    def drop_socket(self) -> None:
        """Treat it as lost, so that it is opened again."""
        self._socket.transport.abort()

    def http_url(self, path: str) -> str:
        return _address(self._url).removesuffix(_PATH).replace("ws", "http", 1) + path

    async def _connect(self) -> None:
        try:
            socket = await connect(
                _address(self._url), additional_headers=self.headers, compression=None, max_size=None
            )
            self.hello: Message = await _hello(socket)
            self._socket = socket
        except InvalidStatus as error:
            if error.response.status_code in (401, 403):
                raise refusal(bytes(error.response.body)) from error
            raise ConnectionError(f"cannot connect to {self._url}: {error}") from error
        except (OSError, EOFError, WebSocketException) as error:
            raise ConnectionError(f"cannot connect to {self._url}: {error}") from error

    async def _read(self) -> None:
        try:
            while True:
                with contextlib.suppress(ConnectionClosed):
                    while True:
                        self._deliver(unpack(await self._socket.recv(decode=False), trusted=True))
                if self._closing or not await self._reconnect():
                    return
                self._resend()
        finally:
            for _, reply in self._waiting.values():
                if not reply.done():
                    reply.set_exception(_closed())
            for inbox in self.inboxes.values():
                inbox(_closed())

    async def _reconnect(self) -> bool:
        deadline = time.monotonic() + self._reconnect_for
        pause = 0.02
        while time.monotonic() < deadline:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._connect()
            except (ServiceError, TimeoutError):
                return False
            except ConnectionError:
                pause = min(2 * pause, 1)
                await asyncio.sleep(pause)
            else:
                return True
        return False

    def _resend(self) -> None:
        """In a task of its own, because the replies must be read meanwhile."""
        messages = [self.encode("attach", session=session_id) for session_id in self.positions]  # Or they would expire.
        messages += [data for resumption in self.resumptions.values() for data in resumption.values()]
        messages += [data for data, _ in self._waiting.values()]

        async def send_all(socket: ClientConnection) -> None:
            with contextlib.suppress(ConnectionClosed):
                for data in messages:
                    await socket.send(data)

        self._resending = asyncio.create_task(send_all(self._socket))

    def _deliver(self, message: Message) -> None:
        if message.get("code") == Code.UNAVAILABLE:
            return  # The server is stopping. The request goes to the next one.
        if "request" in message:
            answered = [self._waiting[message["request"]]] if message["request"] in self._waiting else []
        elif "session" in message:
            if inbox := self.inboxes.get(message["session"]):
                inbox(_error(message) if message["type"] == "error" else message)
            return
        else:  # The server could not read some request at all. Failing them all is better than one waiting for ever.
            answered = list(self._waiting.values()) if message["type"] == "error" else []
        for _, reply in answered:
            if not reply.done():
                reply.set_result(message)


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


def _closed() -> ConnectionError:
    return ConnectionError("the connection to the server is closed; its sessions can be attached from a new one")
