"""What a power cut would leave of a folder, at every point at which something in it is synced, renamed or deleted."""

import itertools
import os
import stat
from concurrent.futures import Future
from pathlib import Path

FOLDERS = ("sessions", "tensors")
HEADER_BYTES = 24


class AtOnce:
    """An executor without threads, so that nothing changes while a cut is recorded."""

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def map(self, work, items):
        return map(work, items)

    def submit(self, work, *args, **kwargs):
        future = Future()
        try:
            future.set_result(work(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Disk:
    """`cuts` has each distinct outcome: the files by path, with what `promises` gave at that moment."""

    def __init__(self, root, monkeypatch, promises):
        self._root = root
        self._promises = promises
        self._descriptors = {}  # By inode. While one is open, its number is not used again.
        self._synced_bytes = {}
        self._synced_names = {name: {} for name in FOLDERS}
        self.cuts = {}
        for name in ("replace", "unlink", "pwrite"):
            monkeypatch.setattr(os, name, self._between_cuts(getattr(os, name)))
        monkeypatch.setattr(os, "fsync", self._between_cuts(self._sync))

    def cut(self):
        """Each folder keeps its synced names or its latest, and each file one of three versions of its bytes."""
        choices = [(self._synced_names[name], self._names(name)) for name in FOLDERS]
        for *listings, content in itertools.product(*choices, (self._synced, self._cut_short, self._torn)):
            files = {
                f"{folder}/{name}": content(inode)
                for folder, listing in zip(FOLDERS, listings, strict=True)
                for name, inode in listing.items()
            }
            self.cuts[frozenset(files.items())] = self._promises()

    def _between_cuts(self, change):
        def run(*args, **kwargs):
            self.cut()
            result = change(*args, **kwargs)
            self.cut()
            return result

        return run

    def _sync(self, descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            self._synced_bytes[status.st_ino] = self._latest(status.st_ino)
        elif (name := Path(f"/proc/self/fd/{descriptor}").readlink().name) in FOLDERS:
            self._synced_names[name] = self._names(name)

    def _names(self, folder):
        names = {path.name: path.stat().st_ino for path in (self._root / folder).glob("*")}
        for name, inode in names.items():
            if inode not in self._descriptors:
                self._descriptors[inode] = os.open(self._root / folder / name, os.O_RDONLY)
        return names

    def _latest(self, inode):
        return os.pread(self._descriptors[inode], 1 << 24, 0)

    def _synced(self, inode):
        return self._synced_bytes.get(inode, b"")

    def _cut_short(self, inode):
        """The latest header reached the disk, and half of what was not synced."""
        latest = self._latest(inode)
        return latest[: (len(self._synced(inode)) + len(latest)) // 2]

    def _torn(self, inode):
        """All reached the disk but the first bytes that were not synced."""
        latest = self._latest(inode)
        start = max(len(self._synced(inode)), HEADER_BYTES)
        return latest[:start] + bytes(len(latest[start : start + 40])) + latest[start + 40 :]

    def close(self):
        for descriptor in self._descriptors.values():
            os.close(descriptor)


def write_out(files, folder):
    for name, content in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
