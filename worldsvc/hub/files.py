"""The files of one commit of a repository."""

import contextlib
import sys
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from worldsvc import privacy
from worldsvc.hub import cache
from worldsvc.hub.commits import commit_of
from worldsvc.hub.requests import ask_hub
from worldsvc.progress import Meter

_TIMEOUT_S = 10


def is_hub_id(location: str) -> bool:
    """The hub also allows a name with no owner. Here that is a mistyped folder or built-in model."""
    hub_id, at, revision = location.partition("@")
    try:
        validate_repo_id(hub_id)
    except errors.HFValidationError:
        return False
    has_bad_revision = bool(at) and any(part in ("", "..") for part in revision.split("/"))
    return "/" in hub_id and not has_bad_revision


def is_out_of_reach(hub_id: str) -> bool:
    """A hub that fails or refuses counts too, if the cache may have the model."""
    try:
        answer = huggingface_hub.get_session().head(
            huggingface_hub.hf_hub_url(hub_id, "config.json"), headers=build_hf_headers(), timeout=_TIMEOUT_S
        )
    except Exception:  # Those of its HTTP library, which varies by version.
        return True
    return answer.is_error and answer.status_code != HTTPStatus.NOT_FOUND and cache.has_snapshot(hub_id)


class HubFiles:
    def __init__(self, hub_id: str, revision: str | None, is_offline: bool, is_companion: bool) -> None:
        self._is_companion = is_companion
        self._id = hub_id
        self._revision = revision
        self._is_offline = is_offline

    @cached_property
    def commit(self) -> str | None:
        cache.remove_partial_files(self._id)
        return commit_of(self._id, self._revision, self._is_offline, self._is_companion) or self._revision

    def listing(self) -> list[str]:
        asking = partial(huggingface_hub.model_info, self._id, revision=self.commit)
        return [each.rfilename for each in ask_hub(asking, self._id, "the list of files").siblings or ()]

    def cached(self, name: str) -> Path | None:
        if not cache.has_snapshot(self._id):  # Then the commit does not matter, and a plan needs no hub.
            return None
        cached = huggingface_hub.try_to_load_from_cache(self._id, name, revision=self.commit)
        return Path(cached) if isinstance(cached, str) else None

    def has(self, name: str) -> bool:
        asking = partial(huggingface_hub.file_exists, self._id, name, revision=self.commit)
        return not self._is_offline and ask_hub(asking, self._id, name)

    def size(self, name: str) -> int | None:
        with contextlib.suppress(Exception):  # As in `is_out_of_reach`.
            if not self._is_offline:
                url = huggingface_hub.hf_hub_url(self._id, name, revision=self.commit)
                return huggingface_hub.get_hf_file_metadata(url).size
        return None

    def download(self, name: str) -> Path | None:
        """None if there is no such file."""
        if self._is_offline:
            return self.cached(name)
        return ask_hub(partial(self._download, name, self.commit), self._id, name)

    def _download(self, name: str, commit: str | None) -> Path | None:
        bar = None if sys.stderr.isatty() else _logging_bar(f"downloading {name} of {self._id}")
        with contextlib.suppress(errors.RemoteEntryNotFoundError), privacy.users_own_umask():
            return Path(huggingface_hub.hf_hub_download(self._id, name, revision=commit, tqdm_class=bar))
        return None


def _logging_bar(activity: str) -> type[tqdm]:
    """The hub's own bar shows only on a terminal."""

    class Bar(tqdm):
        meter: Meter | None = None  # One for all the bars of a download.

        def update(self, n: float | None = 1) -> None:
            Bar.meter = Bar.meter or Meter(activity)
            self.n += n or 0
            if self.total:
                Bar.meter.show(self.n / self.total)

    return Bar
