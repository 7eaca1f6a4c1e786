"""Deleting the files that no session needs any more."""

import contextlib
import re
import threading
from pathlib import Path

from worldsvc.storage.journal_file import marker_of, partial_of
from worldsvc.storage.state_folder import delete
from worldsvc.storage.syncing import sync_folder
from worldsvc.storage.tensor_files import TensorFiles

_TENSOR_NAME = re.compile(rb"[0-9a-f]{32}")


class Trash:
    """Only `empty` waits for the disk. `lock` is the store's, and callers of the other methods hold it."""

    def __init__(self, journals: Path, tensors: TensorFiles, lock: threading.RLock, syncs: bool) -> None:
        self._journals = journals
        self._tensors = tensors
        self._lock = lock
        self._syncs = syncs
        self._paths: set[Path] = set()
        # For each journal that cannot be used: the tensors that it names, or None if it may name any.
        self._spared: dict[Path, set[str] | None] = {}

    def __bool__(self) -> bool:
        return bool(self._paths or self._tensors.unclaimed())

    def add(self, path: Path) -> None:
        self._paths.add(path)

    def add_journal(self, path: Path) -> None:
        """Renaming it is quick at any size, and frees the name for a new session."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self.add(path.replace(partial_of(path)))
            marker_of(path).unlink(missing_ok=True)
        except OSError:
            self._paths |= {path, marker_of(path)}
        if path in self._spared:
            del self._spared[path]
            self.add_orphans()

    def keep_journal(self, path: Path) -> None:
        """A new session has taken the name of one that could not be deleted."""
        self._paths -= {path, marker_of(path)}

    def spare_tensors_of(self, path: Path, is_damaged: bool) -> None:
        """Someone may mend a damaged journal. One that is not damaged will be read later, or by a later release."""
        self._spared[path] = None
        if is_damaged:
            with contextlib.suppress(OSError):
                self._spared[path] = {name.decode() for name in _TENSOR_NAME.findall(path.read_bytes())}

    def add_orphans(self) -> None:
        """The tensors that no journal names."""
        named = [names for names in self._spared.values() if names is not None]
        if len(named) == len(self._spared):
            with contextlib.suppress(OSError):
                self._tensors.release_orphans(spared=set().union(*named))

    def empty(self) -> None:
        """What cannot be deleted, as in a read-only folder, is left for next time."""
        with self._lock:
            paths = self._paths.copy()
            tensors = self._tensors.unclaimed()
        for path in paths:
            self._delete(path)
        with contextlib.suppress(OSError):
            if self._syncs and (paths or tensors):  # Else a power cut could bring back a journal without its tensors.
                sync_folder(self._journals)
            self._tensors.delete(tensors)

    def _delete(self, path: Path) -> None:
        may_be_used_again = path.suffix != ".partial"
        with self._lock if may_be_used_again else contextlib.nullcontext():
            if path in self._paths and delete(path):
                self._paths.discard(path)
