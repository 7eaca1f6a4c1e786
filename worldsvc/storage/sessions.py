"""Sessions on disk: a journal for each, and the tensors of their snapshots, within a budget."""

import contextlib
import itertools
import logging
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.state.flights import AbandonedError
from worldsvc.storage import journal
from worldsvc.storage.errors import reading_errors, writing_errors
from worldsvc.storage.journal import DamagedError
from worldsvc.storage.journal_file import JournalFile, marker_of, read_up_to
from worldsvc.storage.records import Blob, Change, Snapshot, decode
from worldsvc.storage.syncing import sync_folder
from worldsvc.storage.tensor_files import TensorFiles
from worldsvc.storage.trash import Trash

log = logging.getLogger(__name__)

# Of the budget. New sessions and snapshots may not use it, so that existing sessions can still journal their steps.
_HEADROOM = 0.1
_SYNCS_AT_ONCE = 8

History = tuple[Snapshot, list[Change]]


@dataclass(eq=False)
class Draft:
    """A session's next file, while it is being written. What is appended meanwhile will follow its records."""

    key: str
    file: JournalFile
    keep_from: int  # The old file's length when it began.
    replaced_changes: int
    claimed: list[str]  # Its tensors.
    frees: int  # The bytes that will go when it takes the old file's place.


class _Opened(NamedTuple):
    """A journal as it was at one moment."""

    parts: Iterator[bytes]
    length: int
    blobs: list[Blob]
    changes: int


class SessionStore:
    """Any thread may call. Without `syncs` it keeps nothing for a later run.

    Writing raises `ServiceError` if there is no room, and leaves what was stored. Reading raises `DamagedError`.
    """

    def __init__(self, folder: Path, budget: int, syncs: bool = True) -> None:
        self.budget = budget
        self.tensors = TensorFiles(folder / "tensors", syncs)
        self._folder = folder
        self._journals = folder / "sessions"
        self._syncs = syncs
        self._lock = threading.RLock()
        self._files: dict[str, JournalFile] = {}  # By the session's key.
        self._journal_bytes = 0
        self._drafts: dict[str, Draft] = {}
        self._trash = Trash(self._journals, self.tensors, self._lock, syncs)
        self._is_failing_to_sync = False
        for each in (self._journals, self.tensors.folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)

    # These do not wait for the disk.

    @property
    def nbytes(self) -> int:
        """As it will be when the drafts have taken their places."""
        with self._lock:
            return self._journal_bytes + self.tensors.nbytes - sum(draft.frees for draft in self._drafts.values())

    def nbytes_of(self, key: str) -> int:
        file = self._files.get(key)
        return file.length + sum(blob.nbytes for blob in file.blobs) if file else 0

    def journal_length(self, key: str) -> int:
        """How many changes the journal holds after its snapshot."""
        file = self._files.get(key)
        return file.changes if file else 0

    def append(self, change: Change) -> None:
        record = change.encode()
        with self._lock, writing_errors():
            self._check_budget(journal.size([record]), 1)
            file = self._files[change.metadata.key]
            before = file.length
            file.append(record)
            self._journal_bytes += file.length - before

    def begin(self, key: str, tensors: Mapping[str, int] | None = None) -> Draft:
        """Set room aside for a new file with these tensors' names and sizes. An earlier draft is abandoned."""
        tensors = tensors or {}
        with self._lock:
            file = self._files.get(key) or JournalFile(journal.journal_path(self._folder, key), self._lock)
            unwritten = sum(nbytes for name, nbytes in tensors.items() if not self.tensors.stored(name))
            self._check_free_space(unwritten)
            for name, nbytes in tensors.items():  # First, so that what the earlier draft has written stays.
                self.tensors.claim(name, nbytes)
            self.abandon(key)
            unshared = sum(blob.nbytes for blob in file.blobs if self.tensors.claims(blob.name) == 1)
            draft = Draft(key, file, file.length, file.changes, list(tensors), frees=file.length + unshared)
            self._drafts[key] = draft
            try:
                self._check_budget(unwritten - draft.frees, 1 - _HEADROOM, is_counted=True)
            except ServiceError:
                self.abandon(key)
                raise
            return draft

    def abandon(self, key: str, only: Draft | None = None) -> None:
        """Give up a session's draft. The thread that writes it gets `AbandonedError`."""
        with self._lock:
            draft = self._drafts.get(key)
            if draft is not None and only in (None, draft):
                del self._drafts[key]
                self.tensors.release(draft.claimed)

    def check(self, draft: Draft) -> None:
        if self._drafts.get(draft.key) is not draft:
            raise AbandonedError

    def remove(self, key: str) -> None:
        """It never raises. `tidy` deletes the files."""
        path = journal.journal_path(self._folder, key)
        with self._lock:
            self.abandon(key)
            if file := self._files.pop(key, None):
                self._journal_bytes -= file.length
                file.length = 0
                self.tensors.release(blob.name for blob in file.blobs)
            self._trash.add_journal(path)

    @property
    def has_trash(self) -> bool:
        return bool(self._trash)

    # These wait for the disk.

    def scan(self) -> Iterator[tuple[str, History | DamagedError]]:
        """Take stock of the folder, and clear away what a crash or a power cut left half done."""
        for path in sorted(self._journals.glob("*.journal")):
            try:
                history = self._take_stock_of(path)
            except (DamagedError, ServiceError) as error:
                if error.code == Code.SESSION_DAMAGED and marker_of(path).exists():
                    log.warning("the power failed before the new session in %s was synced", path.name)
                    self._trash.add_journal(path)
                    continue
                yield path.stem, DamagedError(str(error), error.code)
                self._trash.spare_tensors_of(path, is_damaged=error.code == Code.SESSION_DAMAGED)
            else:
                yield path.stem, history
        markers = [each for each in self._journals.glob("*.unsynced") if each.stem not in self._files]
        for path in (*markers, *self._journals.glob("*.partial")):
            self._trash.add(path)
        self._trash.add_orphans()
        with contextlib.suppress(OSError):
            sync_folder(self._folder)
        self.tidy()

    def read(self, key: str) -> History:
        with self.reading(key) as history:
            return history

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator[History]:
        """Its tensors stay until the block ends, even if the session goes on."""
        with self._open(key) as opened:
            with reading_errors("its file"):
                records = journal.parse(b"".join(opened.parts))
            if journal.size(records) < opened.length:
                raise DamagedError(f"record {len(records)} of its file is corrupt")
            yield decode(records)

    def finish(self, draft: Draft, snapshot: Snapshot, changes: Sequence[Change] = ()) -> None:
        """The snapshot's tensors must have been written."""
        records = [record.encode() for record in (snapshot, *changes)]
        if snapshot.blobs and self._syncs:
            with writing_errors():
                sync_folder(self.tensors.folder)
        self._install(draft, journal.parts(records), journal.size(records), snapshot.blobs, len(changes))

    def finish_as_copy(self, draft: Draft, source: str, note: Change) -> None:
        """Of another session's file, with one more change. Its bytes are not decoded, and no tensor is written."""
        last = journal.framed(note.encode())
        with self._open(source) as opened:
            length = opened.length + sum(map(len, last))
            self._install(draft, itertools.chain(opened.parts, last), length, opened.blobs, opened.changes + 1)

    def finish_by_taking(self, draft: Draft, folder: Path) -> History:
        """Move the session here from another worker's folder. Renaming its journal is the one step that does it."""
        source = journal.journal_path(folder, draft.key)
        found, history = self._examine(source)
        with self._claiming(found.blobs), writing_errors():
            for blob in found.blobs:
                self.tensors.link_from(folder / "tensors", blob)
            sync_folder(self.tensors.folder)
            found.sync()
            with self._lock, self._renaming(draft, found.blobs, found.changes):
                source.replace(draft.file.path)
                draft.file.length = found.length
                draft.file.header = found.header
        self._sync_or_warn(draft.file)
        return history

    def sync(self, key: str) -> None:
        """Afterwards no power cut undoes the session's changes so far, or its removal."""
        with writing_errors():
            if file := self._files.get(key):
                file.sync()
            else:
                sync_folder(self._journals)

    def sync_all(self) -> None:
        unsynced = [file for file in self._files.copy().values() if not file.is_synced] if self._syncs else []
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            if all(list(pool.map(self._sync_or_warn, unsynced))) and unsynced:
                self._is_failing_to_sync = False

    def tidy(self) -> None:
        """Delete what is no longer needed."""
        self._trash.empty()

    def _install(self, draft: Draft, parts: Iterable[bytes], length: int, blobs: list[Blob], changes: int) -> None:
        self.check(draft)
        if length > draft.keep_from:
            self._check_budget(length, 1 - _HEADROOM)
        renaming = self._renaming(draft, blobs, changes)
        with writing_errors():
            if not draft.keep_from:
                draft.file.create(parts, renaming)
                return
            draft.file.replace(parts, draft.keep_from, renaming, self._syncs)
        if self._syncs:
            self._sync_or_warn(draft.file)

    @contextlib.contextmanager
    def _renaming(self, draft: Draft, blobs: list[Blob], changes: int) -> Iterator[None]:
        """Around the renaming that makes a draft the session's file. The caller holds the lock."""
        self.check(draft)
        file = draft.file
        before = file.length
        yield
        file.changes += changes - draft.replaced_changes
        self._journal_bytes += file.length - before
        self._files[draft.key] = file
        self._trash.keep_journal(file.path)
        self._claim(blobs)
        self.tensors.release(blob.name for blob in file.blobs)
        file.blobs = blobs
        self.abandon(draft.key)

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[_Opened]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._tidy_if_removed, key)
            with self._lock, reading_errors("its file"):
                file = self._files.get(key)
                if file is None:
                    raise DamagedError("its file is gone")
                source: BinaryIO = stack.enter_context(file.path.open("rb"))
                stack.enter_context(self._claiming(file.blobs))
                opened = _Opened(read_up_to(source, file.length), file.length, file.blobs, file.changes)
            yield opened

    def _tidy_if_removed(self, key: str) -> None:
        """Its reader was the last to need its tensors, and may have outlasted the tidying that followed the removal."""
        if key not in self._files:
            self.tidy()

    @contextlib.contextmanager
    def _claiming(self, blobs: list[Blob]) -> Iterator[None]:
        for blob in blobs:
            self.tensors.claim(blob.name, blob.nbytes)
        try:
            yield
        finally:
            self.tensors.release(blob.name for blob in blobs)

    def _claim(self, blobs: list[Blob]) -> None:
        for blob in blobs:
            self.tensors.claim(blob.name, blob.nbytes, found=blob)

    def _take_stock_of(self, path: Path) -> History:
        file, history = self._examine(path)
        self._files[path.stem] = file
        self._journal_bytes += file.length
        self._claim(file.blobs)
        return history

    def _examine(self, path: Path) -> tuple[JournalFile, History]:
        with reading_errors("its file"):
            data = path.read_bytes()
        records = journal.parse(data)
        snapshot, changes = decode(records)
        header = journal.read_header(data)
        file = JournalFile(path, self._lock, journal.size(records), header, snapshot.blobs, len(changes))
        return file, (snapshot, changes)

    def _sync_or_warn(self, file: JournalFile) -> bool:
        """If it fails, the next `sync_all` tries again."""
        try:
            with contextlib.suppress(FileNotFoundError):  # Another worker has taken the session.
                file.sync()
        except OSError as error:
            if not self._is_failing_to_sync:
                log.error("journals cannot be synced, so a power cut could lose steps: %s", error.strerror)
            self._is_failing_to_sync = True
            return False
        return True

    def _check_budget(self, needed: int, share: float, is_counted: bool = False) -> None:
        used = self.nbytes - needed if is_counted else self.nbytes
        free = max(int(share * self.budget) - used, 0)
        if needed > free:
            problem = f"the disk budget is used up: {needed} bytes are needed and {free} are free"
            raise ServiceError(Code.STORAGE, f"{problem}; see --memory-budget disk=SIZE and --no-persist")

    def _check_free_space(self, needed: int) -> None:
        """Before anything is written. Other programs may have filled the disk that the budget counted on."""
        with writing_errors():
            free = shutil.disk_usage(self._folder).free
        if needed > (1 - _HEADROOM) * free:
            problem = f"the disk is full: {needed} bytes are needed and {free} are free"
            raise ServiceError(Code.STORAGE, f"the session cannot be stored: {problem}")
