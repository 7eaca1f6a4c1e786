"""Each worker keeps its sessions in a folder of its own. A session is in the one that has its journal."""

import contextlib
import os
import shutil
from pathlib import Path

from worldsvc.storage.journal import journal_path
from worldsvc.storage.syncing import sync_folder


def folder_of(root: Path, replica: int) -> Path:
    return root / "workers" / str(replica) if replica else root


def gather_strays(root: Path, replicas: int) -> None:
    """If an earlier run had more workers than this one starts with, give their sessions to the first worker."""
    for folder in root.glob("workers/*"):
        if folder.name.isdecimal() and int(folder.name) >= replicas:
            for kind in ("tensors", "sessions"):
                (root / kind).mkdir(mode=0o700, exist_ok=True)
            for tensor in folder.glob("tensors/*"):
                link(tensor, root / "tensors" / tensor.name)
            sync_folder(root / "tensors")  # Before any journal here can name them.
            for marker in folder.glob("sessions/*.unsynced"):
                marker.replace(root / "sessions" / marker.name)
            for journal in folder.glob("sessions/*.journal"):
                target = journal_path(root, journal.stem)
                if not target.exists() or target.stat().st_mtime < journal.stat().st_mtime:
                    journal.replace(target)
            sync_folder(root / "sessions")
            shutil.rmtree(folder)


def has_sessions(root: Path) -> bool:
    return any(root.glob("sessions/*.journal")) or any(root.glob("workers/*/sessions/*.journal"))


def stored_bytes(folder: Path) -> int:
    """Of the sessions' files in a worker's folder."""
    total = 0
    for file in [*folder.glob("sessions/**/*"), *folder.glob("tensors/**/*")]:
        with contextlib.suppress(OSError):  # A worker that is starting may have cleared it away.
            total += file.stat().st_size if file.is_file() else 0
    return total


def clear_folder(root: Path, replica: int) -> None:
    """Of a worker that has gone for good, and whose sessions have too. The first one's holds the server's files too."""
    folders = [folder_of(root, replica)] if replica else [root / name for name in ("sessions", "tensors", "spilled")]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def link(source: Path, target: Path) -> None:
    """A tensor's name stands for its content, so one that is there already will do."""
    with contextlib.suppress(FileExistsError):
        try:
            os.link(source, target)
        except PermissionError:  # The file system has no links.
            shutil.copyfile(source, target)
            with target.open("rb") as file:
                os.fsync(file.fileno())
