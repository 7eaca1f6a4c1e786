"""The sync client: the asyncio one, run on a thread of its own."""

from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from worldsvc.client.asynchronous import AsyncClient, AsyncSession, AsyncStream
from worldsvc.client.chunk import Chunk
from worldsvc.client.compat import Self
from worldsvc.client.loop import Loop
from worldsvc.protocol.codec import FrameFormat

T = TypeVar("T")


class Client:
    """Connects at once. Its methods, and those of `Session` and `Stream`, are those of their asyncio twins.

    In a forked process it connects again at its first call.
    """

    def __init__(
        self,
        url: str = "ws://127.0.0.1:8000",
        api_key: str | None = None,
        reconnect_for: float = 120,
        *,
        timeout: float | None = None,
    ) -> None:
        self._client = AsyncClient(url, api_key, reconnect_for, timeout=timeout)
        self._loop = Loop(after_fork=self._client._connection.reopen_after_fork)
        try:
            self._loop.run(self._client.connect())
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

    def record(self, folder: str | Path, mode: str | None = None, **arguments: Any) -> "Session":
        return Session(self._loop, self._loop.run(self._client.record(folder, mode, **arguments)))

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

    def export_session(
        self, session_id: str, file: str | Path, *, owner: str | None = None, timeout: float | None = None
    ) -> None:
        self._loop.run(self._client.export_session(session_id, file, owner=owner, timeout=timeout))

    def sessions(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        return self._loop.run(self._client.sessions(timeout=timeout))

    def close(self) -> None:
        """Disconnect. Sessions stay open on the server."""
        if self._loop.closed:
            return
        try:
            if not self._loop.is_inherited:
                self._loop.run(self._client.close())
        finally:
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _together(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        return self._loop.run(self._client._connection.together(calls))


class Session:
    def __init__(self, loop: Loop, session: AsyncSession) -> None:
        self._loop = loop
        self._session = session
        self.id = session.id
        self.model = session.model
        self.mode = session.mode

    def step(
        self,
        *,
        prompt: str | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        **inputs: Any,
    ) -> Chunk:
        return self._loop.run(self._session.step(prompt=prompt, outputs=outputs, timeout=timeout, **inputs))

    def rollout(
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
        rolling_out = self._session.rollout(
            outputs=outputs, seeds=seeds, steps=steps, last_only=last_only, prompt=prompt, timeout=timeout, **inputs
        )
        return self._loop.run(rolling_out, interruptible=True)

    def cancel(self, *, timeout: float | None = None) -> None:
        self._loop.run(self._session.cancel(timeout=timeout))

    def encode(self, image: Any, *, timeout: float | None = None) -> NDArray[np.float32]:
        return self._loop.run(self._session.encode(image, timeout=timeout))

    def set_prompt(self, prompt: str, *, timeout: float | None = None) -> int:
        return self._loop.run(self._session.set_prompt(prompt, timeout=timeout))

    def reset(
        self, *, prompt: str | None = None, seed: int | None = None, timeout: float | None = None, **inputs: Any
    ) -> None:
        self._loop.run(self._session.reset(prompt=prompt, seed=seed, timeout=timeout, **inputs))

    @overload
    def fork(self, *, temporary: bool = False, timeout: float | None = None) -> "Session": ...

    @overload
    def fork(
        self, *, count: int, seeds: Iterable[int] | None = None, temporary: bool = False, timeout: float | None = None
    ) -> "list[Session]": ...

    @overload
    def fork(
        self, *, seeds: Iterable[int], temporary: bool = False, timeout: float | None = None
    ) -> "list[Session]": ...

    def fork(
        self,
        *,
        count: int | None = None,
        seeds: Iterable[int] | None = None,
        temporary: bool = False,
        timeout: float | None = None,
    ) -> "Session | list[Session]":
        arguments: dict[str, Any] = {"count": count, "seeds": seeds, "temporary": temporary, "timeout": timeout}
        forked = self._loop.run(self._session.fork(**arguments))
        if isinstance(forked, list):
            return [Session(self._loop, each) for each in forked]
        return Session(self._loop, forked)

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
    def __init__(self, loop: Loop, stream: AsyncStream) -> None:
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
