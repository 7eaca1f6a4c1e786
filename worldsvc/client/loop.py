"""The thread on which the sync client runs the asyncio one. It keeps the socket alive between calls."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# Loops of a parent process. Closing or collecting one here would take its sockets out of the parent's selector.
_inherited: list[object] = []


class Loop:
    """A thread does not survive `os.fork`. So the first call in a child starts another, and runs `after_fork` on it."""

    def __init__(self, after_fork: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._after_fork = after_fork
        self.closed = False
        self._start()

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise ConnectionError("the client is closed")

    def run(self, work: Coroutine[Any, Any, T], interruptible: bool = False) -> T:
        """If it is `interruptible`, Ctrl-C also cancels the work."""
        try:
            self.check_open()
            if self.is_inherited:
                self._start_in_child()
        except BaseException:
            work.close()
            raise
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            if interruptible:
                future.cancel()

    def close(self) -> None:
        self.closed = True
        if not self.is_inherited:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="worldsvc client", daemon=True)
        self._thread.start()

    def _start_in_child(self) -> None:
        _inherited.append(self._loop)
        self._start()
        try:
            self.run(self._after_fork())
        except BaseException:  # Else the next call would write to the parent's socket.
            self.close()
            raise
