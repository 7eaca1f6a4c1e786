"""The folder in which a server keeps what outlives it."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

log = logging.getLogger(__name__)


@contextlib.contextmanager
def state_folder(settings: Settings) -> Iterator[Path]:
    """One server at a time holds it. By default each port has its own, and port 0 a temporary one."""
    with contextlib.ExitStack() as stack:
        if settings.state_dir is not None:
            folder = settings.state_dir
        elif settings.port == 0:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="worldsvc-")))
        else:
            state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
            folder = Path(state_home, "worldsvc", str(settings.port))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(folder.iterdir()):  # A folder that holds other things is not ours to lock up.
                folder.chmod(0o700)
            lock = stack.enter_context(open(folder / "lock", "a", opener=private))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StartupError(f"another server is using the state folder {folder}; see --state-dir") from error
        except OSError as error:
            raise StartupError(f"cannot use the state folder {folder}: {error.strerror}; see --state-dir") from error
        for leftover in folder.glob("transfer-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield folder


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def delete(path: Path) -> bool:
    """Says whether the file is gone. A folder that has become read-only must not stop what is being ended."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if os.path.lexists(path):  # A read-only file system refuses even to delete a file that is not there.
            log.warning("%s cannot be deleted: %s", path, error.strerror)
            return False
    return True
