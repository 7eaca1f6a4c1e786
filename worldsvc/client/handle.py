"""What a session's methods, its streams and its controllers share."""

from typing import Any

from worldsvc.client.connection import Connection, Message, Position
from worldsvc.protocol.codec import FrameFormat


class SessionHandle:
    def __init__(self, connection: Connection, status: Message, form: FrameFormat) -> None:
        self._connection = connection
        self._format = form
        self._first_status = status
        self.id: str = status["session"]
        self.model: str = status["model"]
        self.mode: str = status["mode"]
        self._position = connection.positions.setdefault(self.id, Position())
        self._position.update(status)
        greeted_with = (each for each in connection.hello["models"] if each["name"] == self.model)
        self._described_model = status.get("description") or next(greeted_with)
        self._described_mode: dict[str, Any] = self._described_model["modes"][self.mode]

    async def _request(self, kind: str, timeout: float | None, **fields: Any) -> Message:
        async with self._connection.within(timeout, kind), self._position.turn:
            status = await self._connection.request(kind, session=self.id, **fields)
            self._position.update(status)
            return status
