"""The tensors of snapshots. Each is a file, written once however many sessions share it."""

import os
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from worldsvc.state.flights import AbandonedError
from worldsvc.storage.errors import reading_errors, writing_errors
from worldsvc.storage.journal import DamagedError
from worldsvc.storage.pieces import paced, read_pieces
from worldsvc.storage.records import Blob
from worldsvc.storage.state_folder import delete, private
from worldsvc.storage.worker_folders import link

_WHAT = "one of its tensors"


@dataclass
class _Entry:
    nbytes: int
    claims: int = 0
    blob: Blob | None = None  # Once its file is whole.
    busy: threading.Lock = field(default_factory=threading.Lock)  # Held while its file is written or deleted.


class TensorFiles:
    """A file is kept while a journal, or one that is being written, has a claim on it. Any thread may call."""

    def __init__(self, folder: Path, syncs: bool) -> None:
        self.folder = folder
        self.nbytes = 0  # Of all that are claimed, written or not.
        self._syncs = syncs
        self._lock = threading.Lock()  # Never held during a wait for the disk.
        self._entries: dict[str, _Entry] = {}
        self._unclaimed: set[str] = set()

    def claim(self, name: str, nbytes: int, found: Blob | None = None) -> None:
        """`found` describes a file that is there already."""
        with self._lock:
            entry = self._entries.setdefault(name, _Entry(nbytes))
            entry.blob = entry.blob or found
            self.nbytes += 0 if entry.claims else entry.nbytes
            entry.claims += 1
            self._unclaimed.discard(name)

    def release(self, names: Iterable[str]) -> None:
        """The files stay until `delete`."""
        with self._lock:
            for name in names:
                entry = self._entries[name]
                entry.claims -= 1
                if not entry.claims:
                    self.nbytes -= entry.nbytes
                    self._unclaimed.add(name)

    def claims(self, name: str) -> int:
        entry = self._entries.get(name)
        return entry.claims if entry else 0

    def stored(self, name: str) -> Blob | None:
        entry = self._entries.get(name)
        return entry.blob if entry else None

    def unclaimed(self) -> set[str]:
        with self._lock:
            return self._unclaimed.copy()

    def release_orphans(self, spared: Collection[str]) -> None:
        """Count files that nobody has ever claimed among the unclaimed."""
        files = {path.name for path in self.folder.iterdir()}
        with self._lock:
            for name in files:
                if name.removesuffix(".partial") not in self._entries and name not in spared:
                    self._entries[name] = _Entry(0)
                    self._unclaimed.add(name)

    # These wait for the disk.

    def write(self, described: Blob, pieces: Iterable[bytes | memoryview]) -> Blob:
        """Write a claimed tensor, unless another thread has. Returns it with its checksum."""
        entry = self._claimed(described.name)
        with entry.busy, writing_errors():
            if self._claimed(described.name) is not entry:  # It was deleted during the wait.
                raise AbandonedError
            if entry.blob is None:
                checksum = self._write_file(described.name, pieces)
                entry.blob = described.model_copy(update={"checksum": checksum})
            return entry.blob

    def link_from(self, folder: Path, blob: Blob) -> None:
        """Take a claimed tensor from another worker's folder."""
        entry = self._claimed(blob.name)
        with entry.busy, writing_errors():
            link(folder / blob.name, self.folder / blob.name)
            entry.blob = blob

    def read_into(self, blob: Blob, windows: Iterable[memoryview]) -> None:
        """Fill the windows one after another. Together they have the tensor's size."""
        checksum = 0
        with reading_errors(_WHAT), (self.folder / blob.name).open("rb") as file:
            nbytes = os.fstat(file.fileno()).st_size
            for window in windows:
                file.readinto(window)
                checksum = crc32(window, checksum)
        verify(blob, nbytes, checksum)

    def read(self, blob: Blob) -> Iterator[bytes]:
        """Its pieces. If they were corrupt, it raises after the last."""
        nbytes = checksum = 0
        with reading_errors(_WHAT), (self.folder / blob.name).open("rb") as file:
            for piece in read_pieces(file):
                nbytes += len(piece)
                checksum = crc32(piece, checksum)
                yield piece
        verify(blob, nbytes, checksum)

    def delete(self, names: Iterable[str]) -> None:
        """Those of them that are still unclaimed. One that cannot be deleted stays among the unclaimed."""
        for name in names:
            if entry := self._entries.get(name):
                with entry.busy:
                    self._delete_if_unclaimed(name, entry)

    def _delete_if_unclaimed(self, name: str, entry: _Entry) -> None:
        with self._lock:
            if entry.claims or self._entries.get(name) is not entry:
                return
            entry.blob = None
        is_gone = delete(self.folder / name)
        with self._lock:
            if is_gone and not entry.claims:
                del self._entries[name]
                self._unclaimed.discard(name)

    def _claimed(self, name: str) -> _Entry:
        entry = self._entries.get(name)
        if entry is None or not entry.claims:
            raise AbandonedError
        return entry

    def _write_file(self, name: str, pieces: Iterable[bytes | memoryview]) -> int:
        path = self.folder / name
        partial = path.with_suffix(".partial")
        checksum = 0
        try:
            with open(partial, "wb", opener=private) as file:
                for piece in paced(pieces, file):
                    self._claimed(name)
                    file.write(piece)
                    checksum = crc32(piece, checksum)
                if self._syncs:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return checksum


def verify(blob: Blob, nbytes: int, checksum: int) -> None:
    if (nbytes, checksum) != (blob.nbytes, blob.checksum):
        raise DamagedError(f"{_WHAT} is corrupt or cut short")
