"""Forwarding every chunk of a session to one reader."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from worldsvc.engine.conditions import Signal
from worldsvc.engine.metrics import Metrics
from worldsvc.engine.session import Event, InputTaken, Result, Session, StreamStopped
from worldsvc.protocol.backlog import Backlog, Kind
from worldsvc.protocol.codec import pack
from worldsvc.protocol.errors import ServiceError, as_service_error
from worldsvc.protocol.messages import Subscribe
from worldsvc.server.sockets.replies import chunk_message, status
from worldsvc.server.sockets.socket import Socket
from worldsvc.server.sockets.window import Window

_BACKLOG = 4

_Waiting: TypeAlias = Result | ServiceError | dict[str, Any]  # A map is a message that is ready.


class Subscription:
    """A slow reader skips to the newest chunk, so it lags little, holds little and delays no one."""

    def __init__(self, socket: Socket, session: Session, request: Subscribe, metrics: Metrics) -> None:
        self._metrics = metrics
        self._socket = socket
        self._session = session
        self._request = request
        self._backlog: Backlog[_Waiting] = Backlog(_BACKLOG)
        self._window = Window()
        self._changed = Signal()
        self._sending_change = ""  # Of the chunk that the last frames belonged to,
        self._sent_frames = 0  # and how many of its frames have gone.
        socket.limit_unsent_bytes()
        socket.ping(self._window.note_round_trip)
        session.listeners.add(self._offer)
        session.early_readers += request.partial
        session.input_readers += request.announce_inputs
        self._task = asyncio.create_task(self._forward())

    def cancel(self) -> None:
        self._session.listeners.discard(self._offer)
        self._session.early_readers -= self._request.partial
        self._session.input_readers -= self._request.announce_inputs
        self._task.cancel()

    def acknowledge(self, chunks: int) -> None:
        self._window.note_received(chunks)
        self._changed.announce()

    def _offer(self, event: Event) -> None:
        backlog = self._backlog
        if isinstance(event, StreamStopped):
            backlog.add(Kind.NOTICE, status(self._session))
        elif isinstance(event, InputTaken):
            if self._request.announce_inputs and not backlog:  # A reader that is behind learns it from the chunk.
                backlog.add(Kind.NOTICE, {"type": "taken", "session": self._session.id, "input": event.number})
        elif isinstance(event, ServiceError):
            backlog.add(Kind.NOTICE, event)
        elif event.early_offset is None:
            self._offer_chunk(event)
        elif self._request.partial and not backlog.is_behind:
            backlog.add(Kind.PART, event)
        self._changed.announce()

    def _offer_chunk(self, chunk: Result) -> None:
        backlog = self._backlog
        if not backlog and self._window.has_room(is_behind=True) and not self._socket.is_sending:
            backlog.note_caught_up()
        skipped = backlog.skipped
        backlog.add(Kind.CHUNK, chunk)
        self._metrics.drops.labels("chunks").inc(backlog.skipped - skipped)

    async def _forward(self) -> None:
        while self._backlog or not self._session.ended:
            await self._changed.until(lambda: self._backlog and self._window.has_room(self._backlog.is_behind))
            event = self._backlog.pop()
            if isinstance(event, Result):
                await self._send_frames(event)
            elif isinstance(event, ServiceError):
                await self._send_error(event)
            else:
                await self._socket.send(pack(event))

    async def _send_frames(self, result: Result) -> None:
        """A part that does not go on from the last is left to the chunk's end, which has all that has not been sent."""
        offset = self._sent_frames if result.change == self._sending_change else 0
        if result.early_offset not in (None, offset):
            return
        is_whole = result.early_offset is None
        if is_whole and offset:
            result = replace(result, outputs=result.outputs | {"frames": result.outputs["frames"][offset:]})
        try:
            message = await chunk_message(self._session, result, self._request.format, offset)
        except Exception as error:  # The frames cannot be encoded in this format.
            await self._send_error(as_service_error(error))
            return
        # Sends keep their order, so a chunk that passes this test goes out before the reset's acknowledgement.
        if result.epoch != self._session.metadata.epoch:
            return
        self._sending_change = result.change
        self._sent_frames = offset + len(result.outputs.get("frames", ()))
        if result.input_arrived_at is not None and not offset:
            latency = time.monotonic() - result.input_arrived_at
            message["timing"]["input_to_frame_ms"] = 1000 * latency
            self._metrics.input_to_frame.labels(self._session.model.name).observe(latency)
        if is_whole:
            self._window.note_sent()
        await self._socket.send(self._socket.pack(message | {"skipped_chunks": self._backlog.skipped}))
        if is_whole and not self._request.acknowledges:
            self._socket.ping(partial(self.acknowledge, self._window.sent))

    async def _send_error(self, error: ServiceError) -> None:
        await self._socket.send(pack({"type": "error", "session": self._session.id, **error.as_map()}))
