"""One socket to `/v1/session`, which pairs replies with requests."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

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
        self.next_step, self.epoch = status["next_step"], status["epoch"]


class Connection:
    def __init__(self, socket: ClientConnection, hello: Message) -> None:
        self._socket, self.hello = socket, hello
        self.inboxes: dict[str, Inbox] = {}  # By session: who takes the messages that answer no request.
        self.positions: dict[str, Position] = {}
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, url: str, api_key: str | None) -> "Connection":
        headers = {} if api_key is None else {"Authorization": f"Bearer {api_key}"}
        try:
            socket = await connect(_address(url), additional_headers=headers, compression=None, max_size=None)
            return cls(socket, _checked(unpack(await socket.recv(decode=False))))
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"cannot connect to {url}: {error}") from error

    async def request(self, kind: str, **fields: Any) -> Message:
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self.send(kind, request=number, **fields)
            return _checked(await reply)
        finally:
            del self._waiting[number]

    async def send(self, kind: str, **fields: Any) -> None:
        data = pack({"type": kind} | {name: value for name, value in fields.items() if value is not None})
        if len(data) > (limit := self.hello["limits"]["message_bytes"]):  # The server would close the socket.
            raise ServiceError(Code.BAD_MESSAGE, f"the message has {len(data)} bytes, and the limit is {limit}")
        try:
            await self._socket.send(data)
        except ConnectionClosed as error:
            raise _closed() from error

    async def close(self) -> None:
        await self._socket.close()
        await self._reader

    async def _read(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                self._deliver(unpack(await self._socket.recv(decode=False), max_values=sys.maxsize))
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(_closed())
        for inbox in self.inboxes.values():
            inbox(_closed())

    def _deliver(self, message: Message) -> None:
        if "request" in message:
            if (reply := self._waiting.get(message["request"])) and not reply.done():
                reply.set_result(message)
        elif inbox := self.inboxes.get(message.get("session", "")):
            inbox(_error(message) if message["type"] == "error" else message)
        elif "session" not in message and message["type"] == "error":
            # The server could not read some request at all. Failing them all is better than one waiting for ever.
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_result(message)


def _address(url: str) -> str:
    """`host:port`, an http address and the route's full address all name the same server."""
    parts = urlsplit(url if "://" in url else f"ws://{url}")
    path = parts.path.rstrip("/").removesuffix(_PATH) + _PATH
    return parts._replace(scheme=parts.scheme.replace("http", "ws"), path=path).geturl()


def _checked(message: Message) -> Message:
    if message["type"] == "error":
        raise _error(message)
    return message


def _error(message: Message) -> ServiceError:
    return ServiceError(message["code"], message["message"], message.get("field"))


def _closed() -> ConnectionError:
    return ConnectionError("the connection to the server is closed; its sessions can be attached from a new one")
