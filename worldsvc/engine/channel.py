"""Messages between the server and a worker: a length, then msgpack. Both ends are ours, so nothing is checked."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgpack
import numpy as np

from worldsvc.protocol.codec import pack

Message: TypeAlias = dict[str, Any]

_LENGTH_BYTES = 8


def frame(message: Message) -> bytes:
    body = pack(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def read_message(reader: asyncio.StreamReader) -> Message:
    return _unpack(await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES))))


class Channel:
    """The worker's end. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        data = frame(message)
        with self._sending:
            self._connection.sendall(data)

    def __iter__(self) -> Iterator[Message]:
        """Messages, until the server is gone."""
        with self._connection.makefile("rb") as stream:
            while len(header := stream.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
                if len(body := stream.read(int.from_bytes(header))) < int.from_bytes(header):
                    return
                yield _unpack(body)


def _unpack(body: bytes) -> Message:
    message: Message = msgpack.unpackb(body, object_hook=_restore_array)
    return message


def _restore_array(entries: dict[Any, Any]) -> object:
    if b"__ndarray__" in entries:
        return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])
    return entries
