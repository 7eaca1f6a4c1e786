"""A session as one file: a zip archive of its journal and its tensors."""

import zipfile
import zlib
from pathlib import Path

from torch import Tensor

from worldsvc.engine.sessions import journal
from worldsvc.engine.sessions.journal import DamagedError
from worldsvc.engine.sessions.records import Change, Snapshot
from worldsvc.engine.sessions.store import SessionStore, decode, verified
from worldsvc.state import copies


def write_archive(store: SessionStore, key: str, file: Path) -> None:
    snapshot, changes = store.read(key)
    # The owner is a digest of a key, and must not travel.
    records = [
        each.model_copy(update={"facts": each.facts.model_copy(update={"owner": ""})}) for each in (snapshot, *changes)
    ]
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("journal", b"".join(journal.parts([record.encode() for record in records])))
        for blob in snapshot.blobs:
            archive.writestr(f"tensors/{blob.name}", store.content(blob))


def read_archive(file: Path) -> tuple[Snapshot, list[Change], list[tuple[Tensor, bool]]]:
    try:
        with zipfile.ZipFile(file) as archive:
            # Uncompressed members that do not overlap cannot be larger than the file.
            members = archive.infolist()
            if any(each.compress_type for each in members) or sum(e.file_size for e in members) > file.stat().st_size:
                raise DamagedError("it has been repacked")
            snapshot, changes = decode(journal.parse(archive.read("journal")))
            if len({blob.name for blob in snapshot.blobs}) < len(snapshot.blobs):
                raise DamagedError("it lists a tensor twice")
            contents = ((blob, verified(blob, archive.read(f"tensors/{blob.name}"))) for blob in snapshot.blobs)
            return snapshot, changes, [(copies.from_bytes(data, b.dtype, b.shape), b.on_device) for b, data in contents]
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError) as error:
        raise DamagedError("it is not an exported session, or it is corrupt or cut short") from error
