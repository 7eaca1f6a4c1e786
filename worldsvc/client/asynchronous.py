"""The asyncio client."""

import asyncio
import io
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

from worldsvc.client.chunk import Chunk
from worldsvc.client.connection import Connection, Message
from worldsvc.client.files import download, transfer
from worldsvc.client.handle import SessionHandle
from worldsvc.client.streams import AsyncStream as AsyncStream
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.protocol.messages import FrameFormat


class AsyncClient:
    """Use it with `async with`.

    A refused request raises `ServiceError`. A lost socket is opened again, and raises `ConnectionError` only if that
    fails for `reconnect_for` seconds. A call that takes longer than its `timeout`, or else the client's, raises
    `TimeoutError`. The server may still carry it out.
    """

    def __init__(
        self,
        url: str = "ws://127.0.0.1:8000",
        api_key: str | None = None,
        reconnect_for: float = 120,
        *,
        timeout: float | None = None,
    ) -> None:
        self._connection = Connection(url, api_key, reconnect_for, timeout)

    async def __aenter__(self) -> Self:
        await self._connection.open()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._connection.close()

    @property
    def models(self) -> list[dict[str, Any]]:
        """Each model's name, and the inputs and outputs of its modes."""
        return list(self._connection.hello["models"])

    async def open(
        self,
        mode: str | None = None,
        *,
        model: str | None = None,
        prompt: str | None = None,
        seed: int | None = None,
        format: FrameFormat = "raw",
        timeout: float | None = None,
        **inputs: Any,
    ) -> "AsyncSession":
        """`inputs` are the mode's start inputs, such as `image`. `format` is how frames cross the socket."""
        timeout = _unless_an_input(timeout, self._start_fields(model, mode), inputs)
        fields = {"model": model, "mode": mode, "prompt": prompt, "seed": seed, "inputs": inputs}
        async with self._connection.within(timeout, "open"):
            return AsyncSession(self._connection, await self._connection.request("open", **fields), format)

    async def attach(
        self, session_id: str, *, format: FrameFormat = "raw", timeout: float | None = None
    ) -> "AsyncSession":
        """Continue a session that is already open."""
        async with self._connection.within(timeout, "attach"):
            return AsyncSession(self._connection, await self._connection.request("attach", session=session_id), format)

    async def import_session(
        self,
        file: str | Path,
        session_id: str | None = None,
        *,
        format: FrameFormat = "raw",
        timeout: float | None = None,
    ) -> "AsyncSession":
        """Open a session from a file that `export` wrote, under a new id unless one is given."""
        connection = self._connection
        answer = io.BytesIO()
        query = "" if session_id is None else f"?{urlencode({'id': session_id})}"
        url = connection.http_url(f"/v1/sessions/import{query}")
        await asyncio.to_thread(transfer, url, connection.headers, Path(file), answer, connection.timeout(timeout))
        return await self.attach(json.loads(answer.getvalue())["session"], format=format, timeout=timeout)

    def _start_fields(self, model: str | None, mode: str | None) -> Mapping[str, Any]:
        """Empty if there is no such mode, which the server will say."""
        named = (each["modes"] for each in self.models if each["modes"] and model in (None, each["name"]))
        modes: dict[str, Any] = next(named, {})
        return next((each["start"] for name, each in modes.items() if mode in (None, name)), {})


class AsyncSession(SessionHandle):
    """A session lives on the server until it is closed, whatever becomes of this object or its client."""

    async def step(self, *, prompt: str | None = None, timeout: float | None = None, **inputs: Any) -> Chunk:
        """One chunk from one input. A `prompt` stays in force for later steps."""
        timeout = _unless_an_input(timeout, self._described_mode["inputs"], inputs)
        async with self._connection.within(timeout, "step"), self._position.turn:
            fields = {"session": self.id, "inputs": inputs, "prompt": prompt, "format": self._format}
            message = await self._step(**fields)
            self._position.next_step = message["index"] + 1
        return Chunk.from_message(message)

    async def set_prompt(self, prompt: str, *, timeout: float | None = None) -> int:
        """Returns the index of the first chunk that it applies to."""
        return int((await self._request("prompt", timeout, prompt=prompt))["next_step"])

    async def reset(
        self, *, prompt: str | None = None, seed: int | None = None, timeout: float | None = None, **inputs: Any
    ) -> None:
        """Start over. The start inputs, the prompt and the seed stay as they were unless they are given."""
        timeout = _unless_an_input(timeout, self._described_mode["start"], inputs)
        self._forget_controls()
        await self._request("reset", timeout, prompt=prompt, seed=seed, inputs=inputs)

    async def fork(self, *, timeout: float | None = None) -> "AsyncSession":
        """A copy of this session, which shares its memory until either of them steps."""
        async with self._connection.within(timeout, "fork"), self._position.turn:
            return AsyncSession(self._connection, await self._connection.request("fork", session=self.id), self._format)

    async def mark(self, name: str | None = None, *, timeout: float | None = None) -> str:
        """Remember the present, and return the mark's name. Using a name again moves that mark."""
        name = secrets.token_hex(4) if name is None else name
        await self._request("mark", timeout, mark=name)
        return name

    async def unmark(self, name: str, *, timeout: float | None = None) -> None:
        """Free what only this mark keeps."""
        await self._request("unmark", timeout, mark=name)

    async def rewind(self, name: str, *, timeout: float | None = None) -> None:
        """Go back to a mark. The next chunk has the index that followed it."""
        self._forget_controls()
        await self._request("rewind", timeout, mark=name)

    async def export(self, file: str | Path, *, timeout: float | None = None) -> None:
        """Write the session to a file, for `import_session` on any server with the same model."""
        connection = self._connection
        url = connection.http_url(f"/v1/sessions/{quote(self.id, safe='')}/export")
        await asyncio.to_thread(download, url, connection.headers, Path(file), connection.timeout(timeout))

    async def stream(
        self,
        fps: float | None = None,
        require_realtime: bool = False,
        *,
        partial: bool = False,
        timeout: float | None = None,
    ) -> AsyncStream:
        """Let the server step the session from the newest pushed inputs: at `fps`, or with 0 as fast as it can.

        If the device has no time for that rate, the stream runs slower, or with `require_realtime` is refused. With
        `partial`, each chunk comes in parts, as its frames are decoded.
        """
        stream = AsyncStream(self, timeout)
        return await stream._start("stream", fps=fps, require_realtime=require_realtime, partial=partial)

    async def watch(
        self, *, partial: bool = False, until_stopped: bool = False, timeout: float | None = None
    ) -> AsyncStream:
        """Receive the chunks of anyone's steps. With `until_stopped` they end when the session's stream does."""
        return await AsyncStream(self, timeout, until_stopped)._start("watch", partial=partial)

    async def close(self, *, timeout: float | None = None) -> None:
        """End the session and free its memory. Closing it twice does nothing."""
        self._connection.positions.pop(self.id, None)
        try:
            async with self._connection.within(timeout, "close"):
                await self._connection.request("close", session=self.id)
        except ServiceError as error:
            if error.code != Code.UNKNOWN_SESSION:
                raise
        if inbox := self._connection.inboxes.pop(self.id, None):
            inbox(StopAsyncIteration())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def _forget_controls(self) -> None:
        self._connection.resumptions.get(self.id, {}).pop("input", None)

    async def _step(self, **fields: Any) -> Message:
        try:
            return await self._connection.request("step", step=self._position.next_step, **fields)
        except ServiceError as error:
            if error.code != Code.OUT_OF_ORDER:
                raise
        # Another client has stepped the session, or a call of ours went through after it was given up.
        self._position.update(await self._connection.request("attach", session=self.id))
        return await self._connection.request("step", step=self._position.next_step, **fields)


def _unless_an_input(timeout: float | None, fields: Mapping[str, Any], inputs: dict[str, Any]) -> float | None:
    """If the model has an input of its own that is called `timeout`, the argument goes into `inputs`."""
    if timeout is None or "timeout" not in fields:
        return timeout
    inputs["timeout"] = timeout
    return None
