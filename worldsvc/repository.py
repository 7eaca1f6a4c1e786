"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from worldsvc.progress import Meter, say_preface
from worldsvc.protocol.errors import StartupError, one_line

_SAMPLES = 4096
_SAMPLE_BYTES = 4096
_HUB_TIMEOUT_S = 10
MARKERS = ("config.json", "model_index.json")  # A checkpoint that describes itself has one of these.


class Repository:
    """A file of a hub repository is downloaded when it is first asked for, so nothing unused is fetched.

    The location may also be one `.safetensors` file. That is then the `single_file`, and nothing beside it is seen.
    """

    def __init__(self, location: str | Path, name: str | None = None, hub_only: bool = False) -> None:
        self.location = str(location)
        self._read: dict[str, Path] = {}
        folder = Path(location).expanduser()
        self.single_file: str | None = None
        if folder.suffix == ".safetensors" and folder.is_file() and not hub_only:
            self.single_file = folder.name
            name = name or folder.stem
            folder = folder.parent
        self._folder = folder if folder.is_dir() and not hub_only else None
        if self._folder is None and folder.suffix == ".safetensors" and not hub_only:
            raise StartupError(f"there is no file {self.location}")
        if self._folder is None and not _is_hub_id(self.location):
            raise StartupError(f"{self.location} is not a folder or a hub id")
        self.name = name or (self._folder.resolve().name if self._folder else self.location)

    @property
    def source(self) -> str:
        """What a library's `from_pretrained` takes."""
        return str(self._folder or self.location)

    @cached_property
    def is_offline(self) -> bool:
        """Asked once. Without a network, the hub's library would try each file for half a minute."""
        if self._folder is None:
            with contextlib.suppress(Exception):  # The errors are those of its HTTP library, which varies by version.
                huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_HUB_TIMEOUT_S)
                return False
        return True

    def listing(self) -> list[str]:
        """A hub repository's files."""
        try:
            return huggingface_hub.list_repo_files(self.location)
        except Exception as error:  # As in `is_offline`.
            raise StartupError(f"the hub does not list {self.location}: {one_line(error)}") from error

    def on_disk(self, name: str) -> Path | None:
        """The file, if it needs no download."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StartupError(f"{self.location} names a file outside itself: {name}")
        if self._folder is not None:
            is_seen = self.single_file in (None, name)
            return self._folder / name if is_seen and (self._folder / name).is_file() else None
        cached = huggingface_hub.try_to_load_from_cache(self.location, name)
        return Path(cached) if isinstance(cached, str) else None

    def has(self, name: str) -> bool:
        """Downloads nothing."""
        if self.on_disk(name):
            return True
        with contextlib.suppress(Exception):  # As in `is_offline`.
            return not self.is_offline and huggingface_hub.file_exists(self.location, name)
        return False

    def size_on_hub(self, name: str) -> int | None:
        """None if the hub does not tell."""
        with contextlib.suppress(Exception):  # As in `is_offline`.
            if not self.is_offline:
                return huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(self.location, name)).size
        return None

    def find(self, name: str) -> Path | None:
        path = self.on_disk(name)
        if self._folder is not None:
            return path
        say_preface()
        try:
            bar = None if sys.stderr.isatty() else _logging_bar(f"downloading {name} of {self.location}")
            return Path(
                huggingface_hub.hf_hub_download(self.location, name, tqdm_class=bar, local_files_only=self.is_offline)
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.GatedRepoError as error:
            raise StartupError(f"{self.location} is gated: accept its terms, then run `hf auth login`") from error
        except hub_errors.LocalEntryNotFoundError as error:
            if any(map(self.on_disk, MARKERS)):
                return None  # Offline, with a cached copy that has no such file.
            raise StartupError(
                f"{self.location} is not a folder or in the cache, and the hub cannot be reached"
            ) from error
        except hub_errors.RepositoryNotFoundError as error:
            problem = f"{self.location} is not a folder, and the hub has no such model"
            raise StartupError(f"{problem}; for a private one, run `hf auth login`") from error
        except (hub_errors.HfHubHTTPError, OSError, ValueError) as error:
            problem = f"{self.location} is not a folder, and the hub does not provide its {name}"
            raise StartupError(f"{problem}: {one_line(error)}") from error

    def file(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise StartupError(f"{self.location} has no {name}")
        self._read[name] = path
        return path

    def fingerprint(self) -> str:
        """Of the weights and the configurations that have been read."""
        return fingerprint_of(path for _, path in sorted(self._read.items()))

    def settings(self, name: str) -> dict[str, Any]:
        """The top level of a JSON file, which is empty if there is none."""
        content = self.document(name) if self.find(name) else None
        return content if isinstance(content, dict) else {}

    def document(self, name: str) -> Any:
        """A JSON or YAML file's content."""
        return read_document(self.file(name))


def _is_hub_id(location: str) -> bool:
    """The hub also allows a name with no owner. Here that is a mistyped folder or built-in model."""
    try:
        validate_repo_id(location)
    except hub_errors.HFValidationError:
        return False
    return "/" in location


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


def read_document(path: Path) -> Any:
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error


def fingerprint_of(paths: Iterable[Path]) -> str:
    """Large files are sampled, at even intervals."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
