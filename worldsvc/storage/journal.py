"""A session's file: a header, and then records that each have a length and a checksum.

The header says how many bytes have been synced. A fault within those is damage. Beyond them a power cut may have torn
the file anywhere, so the records there count up to the first that is not whole.

In version 1 the header was updated after every record, and nothing beyond its length counts. So a whole file is the
same in both versions, and writing a new header migrates it.
"""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32

from worldsvc.protocol.errors import Code

VERSION = 2
EXPORT_VERSION = 1  # An export is a whole file, which the first release can read too.

_MAGIC = b"worldsvc"
_HEADER = struct.Struct("<8sIQI")  # The magic, the version, the synced length, and the checksum of those.
_RECORD = struct.Struct("<QI")


class DamagedError(Exception):
    """Stored data cannot be used. The message says why."""

    def __init__(self, problem: str, code: str = Code.SESSION_DAMAGED) -> None:
        super().__init__(problem)
        self.code = code


class Header(NamedTuple):
    synced: int
    version: int = VERSION

    def pack(self) -> bytes:
        fields = _MAGIC, self.version, self.synced
        return _HEADER.pack(*fields, crc32(_HEADER.pack(*fields, 0)))

    def write_to(self, file: BinaryIO) -> None:
        """It lies within one sector, so a power cut leaves either the old header or the new."""
        file.flush()
        os.pwrite(file.fileno(), self.pack(), 0)


def journal_path(folder: Path, key: str) -> Path:
    return folder / "sessions" / f"{key}.journal"


def size(records: Sequence[bytes]) -> int:
    return _HEADER.size + sum(_RECORD.size + len(record) for record in records)


def parts(records: Sequence[bytes], version: int = VERSION) -> list[bytes]:
    """The bytes of a whole file, in pieces that are written one after another."""
    return [Header(size(records), version).pack(), *(part for record in records for part in framed(record))]


def framed(record: bytes) -> tuple[bytes, bytes]:
    return _RECORD.pack(len(record), crc32(record)), record


def read_header(data: bytes) -> Header:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise DamagedError("its file is not a session's, or is cut short")
    _, version, synced, _ = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        problem = f"its file has format version {version}, and this release reads up to version {VERSION}"
        raise DamagedError(problem, Code.UNSUPPORTED_VERSION)
    header = Header(synced, version)
    if not data.startswith(header.pack()):
        raise DamagedError("its file's header is corrupt")
    return header


def parse(data: bytes) -> list[bytes]:
    synced, version = read_header(data)
    if len(data) < synced:
        raise DamagedError(f"its file is cut short: {len(data)} of {synced} bytes")
    end = synced if version == 1 else len(data)
    records = []
    offset = _HEADER.size
    while (record := _record_at(data, offset, end)) is not None:
        records.append(record)
        offset += _RECORD.size + len(record)
    if offset < synced or not records:
        raise DamagedError(f"record {len(records)} of its file is corrupt")
    return records


def _record_at(data: bytes, offset: int, end: int) -> bytes | None:
    """None if no whole record lies there. No record is empty, or the zeros of an unwritten block would pass as one."""
    start = offset + _RECORD.size
    if start > end:
        return None
    length, checksum = _RECORD.unpack_from(data, offset)
    if not 0 < length <= end - start:
        return None
    record = data[start : start + length]
    return record if crc32(record) == checksum else None
