"""The asyncio client."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload
from urllib.parse import quote, urlencode

import numpy as np
from numpy.typing import NDArray

from worldsvc.client.chunk import Chunk
from worldsvc.client.compat import Self
from worldsvc.client.connection import Connection, Message
from worldsvc.client.decoding import require_extra
from worldsvc.client.files import download, fetch_json
from worldsvc.client.handle import SessionHandle
from worldsvc.client.recording.recorder import Recorder, make_folder
from worldsvc.client.streams import AsyncStream as AsyncStream
from worldsvc.protocol.arrays import stack_padded
from worldsvc.protocol.codec import FrameFormat
from worldsvc.protocol.errors import Code, ServiceError

T = TypeVar("T")


class AsyncClient:
    """Use it with `async with`, or call `connect` and `close`.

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

    async def connect(self) -> Self:
        await self._connection.open()
        return self

    async def __aenter__(self) -> Self:
        return await self.connect()

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect. Sessions stay open on the server."""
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
        require_extra(format, f"format={format!r}")
        timeout = _unless_an_input("timeout", timeout, self._start_fields(model, mode), inputs)
        fields = {"model": model, "mode": mode, "prompt": prompt, "seed": seed, "inputs": inputs}
        async with self._connection.within(timeout, "open"):
            return AsyncSession(self._connection, await self._connection.request("open", **fields), format)

    async def record(
        self,
        folder: str | Path,
        mode: str | None = None,
        *,
        model: str | None = None,
        prompt: str | None = None,
        seed: int | None = None,
        format: FrameFormat = "raw",
        timeout: float | None = None,
        **inputs: Any,
    ) -> "AsyncSession":
        """As `open`, and write all that this client does with the session into a new folder, for `worldsvc replay`.

        The recording is whole once the session or the client has been closed.
        """
        require_extra("h264", "a recording")
        make_folder(Path(folder))
        session = await self.open(mode, model=model, prompt=prompt, seed=seed, format=format, timeout=timeout, **inputs)
        recorder = Recorder(Path(folder), session._described_model["fps"], session._described_mode["inputs"])
        request = self._connection.encode("open", seed=seed, inputs=inputs)
        recorder.note_reply(request, session._first_status)
        self._connection.recorders[session.id] = recorder
        return session

    async def attach(
        self, session_id: str, *, format: FrameFormat = "raw", timeout: float | None = None
    ) -> "AsyncSession":
        """Continue a session that is already open."""
        require_extra(format, f"format={format!r}")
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
        require_extra(format, f"format={format!r}")
        query = "" if session_id is None else f"?{urlencode({'id': session_id})}"
        status = await self._fetch_json(f"/v1/sessions/import{query}", Path(file), timeout)
        return await self.attach(status["session"], format=format, timeout=timeout)

    async def export_session(
        self, session_id: str, file: str | Path, *, owner: str | None = None, timeout: float | None = None
    ) -> None:
        """As a session's `export`. The admin key may export any key's; `owner` says whose, if several have this id."""
        await _export(self._connection, session_id, owner, Path(file), timeout)

    async def sessions(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """This key's sessions, as `/stats` describes them. The admin key gets everyone's."""
        return list((await self._fetch_json("/v1/sessions", None, timeout))["data"])

    async def _fetch_json(self, path: str, body: Path | None, timeout: float | None) -> Any:
        connection = self._connection
        url = connection.http_url(path)
        return await asyncio.to_thread(fetch_json, url, connection.headers, body, connection.timeout(timeout))

    def _start_fields(self, model: str | None, mode: str | None) -> Mapping[str, Any]:
        """Empty if there is no such mode, which the server will say."""
        named = (each["modes"] for each in self.models if each["modes"] and model in (None, each["name"]))
        modes: dict[str, Any] = next(named, {})
        return next((each["start"] for name, each in modes.items() if mode in (None, name)), {})


class AsyncSession(SessionHandle):
    """A session lives on the server until it is closed, whatever becomes of this object or its client."""

    async def step(
        self,
        *,
        prompt: str | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        **inputs: Any,
    ) -> Chunk:
        """One chunk from one input. A `prompt` stays in force for later steps.

        With `outputs`, the chunk has only those. `["latents"]` decodes nothing, and later frames are the same for it.
        """
        timeout = _unless_an_input("timeout", timeout, self._described_mode["inputs"], inputs)
        outputs = _unless_an_input("outputs", outputs, self._described_mode["inputs"], inputs)
        async with self._connection.within(timeout, "step"), self._position.turn:
            fields = {"session": self.id, "inputs": inputs, "prompt": prompt, "format": self._format}
            message = await self._step(outputs=_names(outputs), **fields)
            self._position.next_step = message["index"] + 1
        return Chunk.from_message(message)

    async def rollout(
        self,
        *,
        outputs: Iterable[str] | None = None,
        seeds: Iterable[int] | None = None,
        steps: int | None = None,
        last_only: bool = False,
        prompt: str | None = None,
        timeout: float | None = None,
        **inputs: Any,
    ) -> dict[str, NDArray[Any]]:
        """What each of many plans would give from the present on. The session stays as it is.

        Each input and each output is [candidates, steps, ...]; with `last_only` an output has one step. Without
        `seeds`, every candidate draws the noise that the session would. `steps` is for a rollout with no inputs.
        """
        connection = self._connection
        parts: dict[int, Message] = {}  # By their first candidate. After a lost socket they all come again.

        def keep(part: Message) -> None:
            parts[part["first"]] = part["outputs"]

        fields = {"outputs": _names(outputs), "seeds": _listed(seeds), "steps": steps, "last_only": last_only}
        async with connection.within(timeout, "rollout"), self._position.turn:
            try:
                keep(await connection.request("rollout", keep, session=self.id, inputs=inputs, prompt=prompt, **fields))
            except asyncio.CancelledError:  # Also by the timeout.
                await connection.tell("cancel", session=self.id)
                raise
        by_candidate = {name: [each for first in sorted(parts) for each in parts[first][name]] for name in parts[0]}
        return {name: stack_padded(futures, axis=1) for name, futures in by_candidate.items()}

    async def cancel(self, *, timeout: float | None = None) -> None:
        """End the rollout that this client is waiting for. It then raises `ServiceError` with the code `cancelled`."""
        async with self._connection.within(timeout, "cancel"):
            await self._connection.request("cancel", session=self.id)

    async def encode(self, image: Any, *, timeout: float | None = None) -> NDArray[np.float32]:
        """A picture as one frame of the output `latents`, such as a goal to compare those with."""
        async with self._connection.within(timeout, "encode"):
            return np.array((await self._connection.request("encode", session=self.id, image=image))["latents"])

    async def set_prompt(self, prompt: str, *, timeout: float | None = None) -> int:
        """Returns the index of the first chunk that it applies to."""
        return int((await self._request("prompt", timeout, prompt=prompt))["next_step"])

    async def reset(
        self, *, prompt: str | None = None, seed: int | None = None, timeout: float | None = None, **inputs: Any
    ) -> None:
        """Start over. The start inputs, the prompt and the seed stay as they were unless they are given."""
        timeout = _unless_an_input("timeout", timeout, self._described_mode["start"], inputs)
        self._forget_controls()
        await self._request("reset", timeout, prompt=prompt, seed=seed, inputs=inputs)

    @overload
    async def fork(self, *, temporary: bool = False, timeout: float | None = None) -> "AsyncSession": ...

    @overload
    async def fork(
        self, *, count: int, seeds: Iterable[int] | None = None, temporary: bool = False, timeout: float | None = None
    ) -> "list[AsyncSession]": ...

    @overload
    async def fork(
        self, *, seeds: Iterable[int], temporary: bool = False, timeout: float | None = None
    ) -> "list[AsyncSession]": ...

    async def fork(
        self,
        *,
        count: int | None = None,
        seeds: Iterable[int] | None = None,
        temporary: bool = False,
        timeout: float | None = None,
    ) -> "AsyncSession | list[AsyncSession]":
        """A copy of this session, which shares its memory until either of them steps.

        With `count` or `seeds`, a list of copies. Each draws its noise from its own seed, or else as this session does.
        A `temporary` one ends with the client's connection.
        """
        fields = {"count": count, "seeds": _listed(seeds), "temporary": temporary or None}
        async with self._connection.within(timeout, "fork"), self._position.turn:
            reply = await self._connection.request("fork", session=self.id, **fields)
        if "sessions" in reply:
            return [AsyncSession(self._connection, status, self._format) for status in reply["sessions"]]
        return AsyncSession(self._connection, reply, self._format)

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
        await _export(self._connection, self.id, None, Path(file), timeout)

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
        await self._connection.end_recording(self.id)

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


async def _export(
    connection: Connection, session_id: str, owner: str | None, file: Path, timeout: float | None
) -> None:
    query = "" if owner is None else f"?{urlencode({'owner': owner})}"
    url = connection.http_url(f"/v1/sessions/{quote(session_id, safe='')}/export{query}")
    await asyncio.to_thread(download, url, connection.headers, file, connection.timeout(timeout))


def _unless_an_input(name: str, value: T | None, fields: Mapping[str, Any], inputs: dict[str, Any]) -> T | None:
    """If the model has an input of its own with the argument's name, the argument goes into `inputs`."""
    if value is None or name not in fields:
        return value
    inputs[name] = value
    return None


def _names(outputs: Iterable[str] | None) -> list[str] | None:
    if outputs is None:
        return None
    return [outputs] if isinstance(outputs, str) else list(outputs)


def _listed(seeds: Iterable[int] | None) -> list[int] | None:
    return None if seeds is None else list(seeds)
