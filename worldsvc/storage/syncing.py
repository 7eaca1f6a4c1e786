"""Writing files so that they survive a power cut."""

import os
from pathlib import Path

from worldsvc.storage.state_folder import private


def sync_folder(folder: Path) -> None:
    """A file's creation, renaming or deletion is durable only once its folder has been synced."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, *parts: bytes | memoryview) -> None:
    """A power cut leaves the old content or the new, and after this returns, the new."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb", opener=private) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
