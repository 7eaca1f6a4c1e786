"""The hub's cache on disk, which other programs and other users may share."""

import contextlib
import secrets
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from worldsvc import privacy


def cached_commit(hub_id: str, revision: str) -> str | None:
    """What a branch or a tag stands for when the hub cannot be asked."""
    with contextlib.suppress(OSError):
        return (_folder(hub_id) / "refs" / revision).read_text()
    return None


def set_cached_commit(hub_id: str, revision: str, commit: str) -> None:
    file = _folder(hub_id) / "refs" / revision
    draft = file.with_name(f"{file.name}.{secrets.token_hex(4)}.tmp")
    with contextlib.suppress(OSError), privacy.users_own_umask():  # The cache may be read-only.
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(commit)
        draft.replace(file)


def has_snapshot(hub_id: str) -> bool:
    return any(_folder(hub_id).glob("snapshots/*"))


def remove_partial_files(hub_id: str) -> None:
    """Those of downloads that were killed. The hub's library resumes none, and holds a lock while it writes one."""
    folder = _folder(hub_id)
    for partial in folder.glob("blobs/*.incomplete"):
        etag = partial.name.partition(".")[0]
        with contextlib.suppress(OSError), FileLock(folder.parent / ".locks" / folder.name / f"{etag}.lock", timeout=0):
            partial.unlink()


def _folder(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
