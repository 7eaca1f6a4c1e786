"""One session's journal on disk: appending to it, syncing it, and replacing it, in orders that survive a power cut."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from worldsvc.storage import journal
from worldsvc.storage.journal import Header
from worldsvc.storage.records import Blob
from worldsvc.storage.state_folder import delete, private
from worldsvc.storage.syncing import sync_folder

_COPIED_AT_ONCE = 1 << 20
_NO_HEADER = Header(synced=0)


@dataclass(eq=False)
class JournalFile:
    """`lock` is the store's. It guards these fields and the path, and is never held during a sync."""

    path: Path
    lock: threading.RLock
    length: int = 0  # 0 until it has been created, and again once it has been removed.
    header: Header = _NO_HEADER
    blobs: list[Blob] = field(default_factory=list)
    changes: int = 0
    is_name_synced: bool = False
    # Held during a sync or a replacement. Else a record could be synced in the old file and lost with the new.
    syncing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def marker(self) -> Path:
        return marker_of(self.path)

    @property
    def is_synced(self) -> bool:
        return not self.length or (self.is_name_synced and self.header.synced >= self.length)

    def append(self, record: bytes) -> None:
        """If this raises, the file means what it meant before."""
        parts = journal.framed(record)
        with self.lock, self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > self.length:  # A torn record, which others may follow.
                file.truncate(file.seek(self.length))
            if self.header.version != journal.VERSION:
                self.header = Header(synced=self.header.synced)
                self.header.write_to(file)
            file.writelines(parts)
            file.flush()
            self.length += sum(map(len, parts))
            self.changes += 1

    def sync(self) -> None:
        """The header is updated afterwards, so it never promises more than the disk has."""
        with self.syncing, contextlib.ExitStack() as stack:
            with self.lock:
                if self.is_synced:
                    return
                file = stack.enter_context(self.path.open("r+b"))
                length = self.length
            os.fsync(file.fileno())
            if not self.is_name_synced:
                self._sync_name()
            if length > self.header.synced:
                with self.lock:
                    self.header = Header(synced=length)
                self.header.write_to(file)

    def create(self, parts: Iterable[bytes], renaming: AbstractContextManager[None]) -> None:
        """It waits for no sync. Until one has come, a marker says that a power cut may have left only a part."""
        with self._partial(parts) as (partial, file):
            header = Header(synced=file.tell())
            header.write_to(file)
            with self.lock, renaming:
                self.marker.touch(0o600)
                partial.replace(self.path)
                self.length = file.tell()
                self.header = header

    def replace(
        self, parts: Iterable[bytes], keep_from: int, renaming: AbstractContextManager[None], syncs: bool
    ) -> None:
        """Put `parts` in the place of all that comes before `keep_from`. Appending goes on meanwhile."""
        # The old file stays open over the renaming, because freeing its blocks takes time.
        with self.syncing, self._partial(parts) as (partial, file), self.path.open("rb") as old:
            old.seek(keep_from)
            file.writelines(read_up_to(old, self.length))
            header = Header(synced=file.tell())
            header.write_to(file)
            if syncs:
                os.fsync(file.fileno())
            with self.lock, renaming:
                file.writelines(read_up_to(old, self.length))
                file.flush()
                partial.replace(self.path)
                self.length = file.tell()
                self.header = header
                self.is_name_synced = False

    def _sync_name(self) -> None:
        sync_folder(self.path.parent)
        with self.lock:
            self.is_name_synced = True
            if self.length:  # Else the marker may be a newer session's.
                delete(self.marker)

    @contextlib.contextmanager
    def _partial(self, parts: Iterable[bytes]) -> Iterator[tuple[Path, BinaryIO]]:
        partial = partial_of(self.path)
        try:
            with open(partial, "wb", opener=private) as file:
                file.writelines(parts)
                yield partial, file
        finally:
            delete(partial)


def marker_of(path: Path) -> Path:
    return path.with_suffix(".unsynced")


def partial_of(path: Path) -> Path:
    """A name of its own, for a file that the next start will clear away."""
    return path.with_suffix(f".{secrets.token_hex(4)}.partial")


def read_up_to(file: BinaryIO, end: int) -> Iterator[bytes]:
    """From where it stands. It bypasses the buffer, which could hold bytes that have been written again since."""
    while (left := end - file.tell()) > 0:
        piece = os.pread(file.fileno(), min(left, _COPIED_AT_ONCE), file.tell())
        if not piece:
            raise journal.DamagedError("its file is cut short")
        file.seek(len(piece), os.SEEK_CUR)
        yield piece
