"""What a client is told when the disk fails."""

import contextlib
import errno
from collections.abc import Iterator

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.storage.journal import DamagedError


@contextlib.contextmanager
def reading_errors(what: str) -> Iterator[None]:
    """Only a file that is gone is damage. Any other failure may pass, and must not cost the session."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{what} is gone") from error
    except OSError as error:
        raise ServiceError(Code.STORAGE, f"the session cannot be read: {error.strerror}") from error


@contextlib.contextmanager
def writing_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        raise ServiceError(Code.STORAGE, f"the session cannot be stored: {cause}") from error
