"""Other users of the machine must not read sessions or results. They may share the downloaded models."""

import contextlib
import os
import threading
from collections.abc import Iterator

_PRIVATE = 0o077

_lock = threading.Lock()
_users_umask: int | None = None  # What the process had, once it has changed that.
_sharers = 0


def keep_files_private() -> None:
    global _users_umask
    _users_umask = os.umask(_PRIVATE)


def umask_for_a_worker() -> int:
    """For `subprocess`, where -1 changes nothing."""
    return -1 if _users_umask is None else _users_umask


@contextlib.contextmanager
def users_own_umask() -> Iterator[None]:
    """It holds for all threads. What others write meanwhile stays private, because its folder is."""
    _count_sharers(1)
    try:
        yield
    finally:
        _count_sharers(-1)


def _count_sharers(change: int) -> None:
    global _sharers
    with _lock:
        _sharers += change
        if _users_umask is not None:
            os.umask(_users_umask if _sharers else _PRIVATE)
