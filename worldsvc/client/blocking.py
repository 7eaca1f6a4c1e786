"""The sync client: the asyncio one, run on a thread of its own, which keeps the socket alive between calls."""

import asyncio
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Self, TypeVar

from worldsvc.client.asynchronous import AsyncClient, AsyncSession, AsyncStream
from worldsvc.client.chunk import Chunk
from worldsvc.protocol.messages import FrameFormat

T = TypeVar("T")


class _Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="worldsvc client", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def check_open(self) -> None:
        if self.closed:
            raise ConnectionError("the client is closed")

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.closed:
            work.close()
        self.check_open()
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Client:
    """Connects at once. Its methods, and those of `Session` and `Stream`, are those of their asyncio twins."""

    def __init__(
        self,
        url: str = "ws://127.0.0.1:8000",
        api_key: str | None = None,
        reconnect_for: float = 120,
        *,
        timeout: float | None = None,
    ) -> None:
        self._loop = _Loop()
        try:
            self._client = self._loop.run(AsyncClient(url, api_key, reconnect_for, timeout=timeout).__aenter__())
        except BaseException:
            self._loop.close()
            raise

    @property
    def models(self) -> list[dict[str, Any]]:
        return self._client.models

    def open(
        self,
        mode: str | None = None,
        *,
        model: str | None = None,
        prompt: str | None = None,
        seed: int | None = None,
        format: FrameFormat = "raw",
        timeout: float | None = None,
        **inputs: Any,
    ) -> "Session":
        opening = self._client.open(
            mode, model=model, prompt=prompt, seed=seed, format=format, timeout=timeout, **inputs
        )
        return Session(self._loop, self._loop.run(opening))

    def attach(self, session_id: str, *, format: FrameFormat = "raw", timeout: float | None = None) -> "Session":
        attaching = self._client.attach(session_id, format=format, timeout=timeout)
        return Session(self._loop, self._loop.run(attaching))

    def import_session(
        self,
        file: str | Path,
        session_id: str | None = None,
        *,
        format: FrameFormat = "raw",
        timeout: float | None = None,
    ) -> "Session":
        importing = self._client.import_session(file, session_id, format=format, timeout=timeout)
        return Session(self._loop, self._loop.run(importing))

    def close(self) -> None:
        """Disconnect. Sessions stay open on the server."""
        if not self._loop.closed:
            self._loop.run(self._client.__aexit__())
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Session:
    def __init__(self, loop: _Loop, session: AsyncSession) -> None:
        self._loop = loop
        self._session = session
        self.id = session.id
        self.model = session.model
        self.mode = session.mode

    def step(self, *, prompt: str | None = None, timeout: float | None = None, **inputs: Any) -> Chunk:
        return self._loop.run(self._session.step(prompt=prompt, timeout=timeout, **inputs))

    def set_prompt(self, prompt: str, *, timeout: float | None = None) -> int:
        return self._loop.run(self._session.set_prompt(prompt, timeout=timeout))

    def reset(
        self, *, prompt: str | None = None, seed: int | None = None, timeout: float | None = None, **inputs: Any
    ) -> None:
        self._loop.run(self._session.reset(prompt=prompt, seed=seed, timeout=timeout, **inputs))

    def fork(self, *, timeout: float | None = None) -> "Session":
        return Session(self._loop, self._loop.run(self._session.fork(timeout=timeout)))

    def mark(self, name: str | None = None, *, timeout: float | None = None) -> str:
        return self._loop.run(self._session.mark(name, timeout=timeout))

    def unmark(self, name: str, *, timeout: float | None = None) -> None:
        self._loop.run(self._session.unmark(name, timeout=timeout))

    def rewind(self, name: str, *, timeout: float | None = None) -> None:
        self._loop.run(self._session.rewind(name, timeout=timeout))

    def export(self, file: str | Path, *, timeout: float | None = None) -> None:
        self._loop.run(self._session.export(file, timeout=timeout))

    def stream(
        self,
        fps: float | None = None,
        require_realtime: bool = False,
        *,
        partial: bool = False,
        timeout: float | None = None,
    ) -> "Stream":
        starting = self._session.stream(fps, require_realtime, partial=partial, timeout=timeout)
        return Stream(self._loop, self._loop.run(starting))

    def watch(self, *, partial: bool = False, until_stopped: bool = False, timeout: float | None = None) -> "Stream":
        starting = self._session.watch(partial=partial, until_stopped=until_stopped, timeout=timeout)
        return Stream(self._loop, self._loop.run(starting))

    def close(self, *, timeout: float | None = None) -> None:
        self._loop.run(self._session.close(timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Stream:
    def __init__(self, loop: _Loop, stream: AsyncStream) -> None:
        self._loop = loop
        self._stream = stream

    @property
    def realtime(self) -> bool:
        return self._stream.realtime

    def push(self, **inputs: Any) -> int:
        return self._loop.run(self._stream.push(**inputs))

    def stop(self) -> None:
        self._loop.run(self._stream.stop())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return self._loop.run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
