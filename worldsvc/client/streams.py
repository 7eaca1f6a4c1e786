"""The chunks of a session that is streaming or watched."""

import asyncio
import itertools
import secrets
from typing import Any

from worldsvc.client.chunk import Chunk
from worldsvc.client.compat import Self
from worldsvc.client.connection import Message
from worldsvc.client.handle import SessionHandle
from worldsvc.protocol.backlog import Backlog, Kind
from worldsvc.protocol.errors import Code, ServiceError

_BACKLOG = 8
_FINAL = (None, Code.SESSION_LOST, Code.SESSION_DAMAGED, Code.SESSION_EXPIRED, Code.MODEL_MISMATCH)


class AsyncStream:
    """Chunks as they come, until it is stopped or the session is closed. A reader that falls behind gets the newest.

    A refused input or a failed step raises `ServiceError` from the next read, and a read that waits longer than the
    timeout raises `TimeoutError`. The stream goes on after either.
    """

    def __init__(self, session: SessionHandle, timeout: float | None = None, until_stopped: bool = False) -> None:
        self._session = session
        self._connection = session._connection
        self._timeout = timeout
        self._until_stopped = until_stopped
        self._backlog: Backlog[Message | Exception] = Backlog(_BACKLOG)
        self._arrived = asyncio.Event()
        self._end: Exception | None = None
        self._is_streaming = False
        self._inputs = itertools.count()
        self._holds_controls = all(field["kind"] != "frames" for field in session._described_mode["inputs"].values())
        self.realtime = False  # Whether its rate is promised. That can change, as other work comes and goes.

    async def push(self, **inputs: Any) -> int:
        """Offer an input without waiting for its chunk. Returns its number, which `Chunk.input` refers to."""
        number = next(self._inputs)
        data = self._connection.encode("input", session=self._session.id, input=number, inputs=inputs)
        if self._holds_controls:
            self._connection.resumptions.get(self._session.id, {})["input"] = data
        if recorder := self._connection.recorders.get(self._session.id):
            recorder.note_push(data)
        async with self._connection.within(self._timeout, "push"):
            await self._connection.send(data)
        return number

    async def stop(self) -> None:
        """The session stays open, and takes steps again."""
        if self._end is None:
            self._finish(StopAsyncIteration())
            self._backlog.clear()
            del self._connection.inboxes[self._session.id]
            await self._session._request("stop", self._timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        async with self._connection.within(self._timeout, "the next chunk"):
            while self._backlog or self._end is None:
                if not self._backlog:
                    self._backlog.note_caught_up()
                    self._arrived.clear()
                    await self._arrived.wait()
                elif isinstance(event := self._backlog.pop(), Exception):
                    raise event
                elif event["epoch"] >= self._session._position.epoch:
                    return Chunk.from_message(event, self._backlog.skipped)
        raise self._end

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    async def _start(self, kind: str, require_realtime: bool = False, partial: bool = False, **fields: Any) -> Self:
        """What is false is left out of the request, so that an older server takes it."""
        session = self._session
        if session.id in self._connection.inboxes:
            raise ServiceError(Code.STREAMING, "this client is already streaming or watching the session")
        if kind == "stream" and session.id in self._connection.recorders and not self._holds_controls:
            problem = "the server merges a stream's camera frames, so they cannot be recorded"
            raise ServiceError(Code.UNSUPPORTED, f"{problem}; use steps or a controller")
        self._connection.inboxes[session.id] = self._receive
        fields |= {"format": session._format, "token": secrets.token_hex(16), "partial": partial or None}
        try:
            status = await session._request(kind, self._timeout, require_realtime=require_realtime or None, **fields)
        except BaseException as error:
            del self._connection.inboxes[session.id]
            if isinstance(error, TimeoutError):  # Else the server would begin a stream that nobody could stop.
                self._connection.send_soon(self._connection.encode("stop", session=session.id))
            raise
        # After a lost socket it goes on even if it no longer fits, and `realtime` says so.
        self._connection.resumptions[session.id] = {kind: self._connection.encode(kind, session=session.id, **fields)}
        self._note_status(status)
        return self

    def _receive(self, event: Message | Exception) -> None:
        if isinstance(event, Exception):
            self._receive_error(event)
        elif self._end is None:
            if event["type"] == "chunk":
                self._backlog.add(Kind.PART if event.get("partial") else Kind.CHUNK, event)
            self._note_status(event)
        self._arrived.set()

    def _receive_error(self, error: Exception) -> None:
        code = error.code if isinstance(error, ServiceError) else None
        if code == Code.UNKNOWN_SESSION:
            self._finish(StopAsyncIteration())
        elif code in _FINAL:
            self._finish(error)
        else:
            self._backlog.add(Kind.NOTICE, error)

    def _note_status(self, message: Message) -> None:
        self.realtime = message.get("realtime", False)
        is_streaming = message.get("streaming", False)
        if self._until_stopped and self._is_streaming and not is_streaming and message["type"] == "session":
            self._finish(StopAsyncIteration())
            self._connection.inboxes.pop(self._session.id, None)
            self._connection.send_soon(self._connection.encode("stop", session=self._session.id))
        self._is_streaming |= is_streaming

    def _finish(self, end: Exception) -> None:
        self._end = end
        self._connection.resumptions.pop(self._session.id, None)
        self._arrived.set()
