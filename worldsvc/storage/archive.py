"""A session as one file: a zip archive of its journal and its tensors. Tensors pass through in pieces."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from worldsvc.protocol.codec import count_values
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.storage import journal
from worldsvc.storage.journal import DamagedError
from worldsvc.storage.pieces import paced, read_pieces
from worldsvc.storage.records import Blob, decode
from worldsvc.storage.sessions import History, SessionStore
from worldsvc.storage.tensor_files import TensorFiles, verify

_MAX_VALUES = 1 << 22
_DEEPEST = 64
_LONGEST_DIRECTORY = 8 << 20  # For some 100,000 tensors.
_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(KeyError, ValueError, TypeError, OverflowError, RuntimeError, EOFError, OSError),
)


class _Source(io.BufferedReader):
    """A file that limits each read. `zipfile` reads its directory at once, and makes objects of many times its size."""

    longest_read = _LONGEST_DIRECTORY

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > self.longest_read:
            raise DamagedError("it lists more than a session holds")
        return super().read(size)


def write_archive(store: SessionStore, key: str, file: Path, check: Callable[[], None]) -> None:
    """`check` is called between pieces, and may raise to stop the work."""
    with store.reading(key) as (snapshot, changes), file.open("wb") as target, zipfile.ZipFile(target, "w") as archive:
        records = [snapshot, *changes]
        for record in records:  # The owner is a digest of an API key, and must not travel.
            record.metadata = record.metadata.model_copy(update={"owner": ""})
        parts = journal.parts([record.encode() for record in records], journal.EXPORT_VERSION)
        archive.writestr("journal", b"".join(parts))
        for blob in snapshot.blobs:
            info = zipfile.ZipInfo(_member(blob))
            info.file_size = blob.nbytes  # From this, zipfile knows whether it needs 64-bit sizes.
            with archive.open(info, "w") as member:
                for piece in paced(store.tensors.read(blob), target):
                    check()
                    member.write(piece)


def read_history(file: Path, room: int) -> History:
    """The file may be anyone's. A journal of more than `room` bytes is refused before it is read."""
    with _opened(file) as archive, _faults():
        if (size := archive.getinfo("journal").file_size) > room:
            raise ServiceError(Code.OVER_BUDGET, f"its journal has {size} bytes, and there is memory for {room}")
        records = journal.parse(archive.read("journal"))
        _check_size(records)
        snapshot, changes = decode(records)
        if len({blob.name for blob in snapshot.blobs}) < len(snapshot.blobs):
            raise DamagedError("it lists a tensor twice")
        for blob in snapshot.blobs:
            verify(blob, archive.getinfo(_member(blob)).file_size, blob.checksum)
        return snapshot, changes


def unpack_tensors(file: Path, blobs: Sequence[Blob], names: Sequence[str], tensors: TensorFiles) -> list[Blob]:
    """Under new names, which have been claimed. The file's own could be those of other sessions' tensors."""
    unpacked = []
    with _opened(file) as archive:
        for blob, name in zip(blobs, names, strict=True):
            written = tensors.write(blob.model_copy(update={"name": name}), _pieces(archive, blob))
            verify(blob, blob.nbytes, written.checksum)
            unpacked.append(written)
    return unpacked


def _pieces(archive: zipfile.ZipFile, blob: Blob) -> Iterator[bytes]:
    with _faults(), archive.open(_member(blob)) as member:
        yield from read_pieces(member)


def _member(blob: Blob) -> str:
    return f"tensors/{blob.name}"


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    with contextlib.ExitStack() as stack:
        with _faults():
            size = file.stat().st_size
            source = stack.enter_context(_Source(io.FileIO(file)))
            archive = stack.enter_context(zipfile.ZipFile(source))
        source.longest_read = size
        # Uncompressed members that do not overlap cannot be larger than the file.
        members = archive.infolist()
        if any(each.compress_type for each in members) or sum(each.file_size for each in members) > size:
            raise DamagedError("it has been repacked")
        yield archive


@contextlib.contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise DamagedError("it is not an exported session, or it is corrupt or cut short") from error


def _check_size(records: list[bytes]) -> None:
    left = _MAX_VALUES
    try:
        for record in records:
            left -= count_values(record, left, _DEEPEST)
    except ServiceError as error:
        raise DamagedError("it holds a record that cannot be read, or too much") from error
