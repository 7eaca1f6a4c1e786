"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from worldsvc.hub.files import HubFiles, is_hub_id, is_out_of_reach
from worldsvc.progress import say_preface
from worldsvc.protocol.errors import StartupError, one_line

_SAMPLES = 4096
_SAMPLE_BYTES = 4096
MARKERS = ("config.json", "model_index.json")  # A checkpoint that describes itself has one of these.


class Repository:
    """A file of a hub repository is downloaded when it is first asked for, so nothing unused is fetched.

    A hub id may end in `@REVISION`: a branch, a tag or a commit.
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
        self.is_companion = True  # It is not a served model itself, so other models may use it too.
        self.revision: str | None = None
        if self._folder is None:
            if not is_hub_id(self.location):
                raise StartupError(f"{self.location} is not a folder or a hub id")
            self.location, _, revision = self.location.partition("@")
            self.revision = revision or None
        self.name = name or (self._folder.resolve().name if self._folder else self.location)

    @property
    def source(self) -> str:
        """What a library's `from_pretrained` takes."""
        return str(self._folder or self.location)

    @cached_property
    def is_offline(self) -> bool:
        """Asked once. Without a network, the hub's library would try each file for half a minute."""
        return self._folder is not None or is_out_of_reach(self.location)

    def listing(self) -> list[str]:
        """A hub repository's files."""
        if self.is_offline:
            raise StartupError(f"the hub does not list {self.location}: it cannot be reached")
        return self._hub.listing()

    def on_disk(self, name: str) -> Path | None:
        """The file, if it needs no download."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StartupError(f"{self.location} names a file outside itself: {name}")
        if self._folder is not None:
            is_seen = self.single_file in (None, name)
            return self._folder / name if is_seen and (self._folder / name).is_file() else None
        return self._hub.cached(name)

    def has(self, name: str) -> bool:
        """Downloads nothing."""
        return bool(self.on_disk(name)) or (self._folder is None and self._hub.has(name))

    def size_on_hub(self, name: str) -> int | None:
        """None if the hub does not tell."""
        return self._hub.size(name) if self._folder is None else None

    def find(self, name: str) -> Path | None:
        path = self.on_disk(name)
        if self._folder is not None:
            return path
        say_preface()
        path = path or self._hub.download(name)
        if path is None and self.is_offline and not any(map(self.on_disk, MARKERS)):
            raise StartupError(f"{self.location} is not a folder or in the cache, and the hub cannot be reached")
        return path

    def file(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            is_uncached = self._folder is None and self.is_offline
            where = " in the cache, and the hub cannot be reached" if is_uncached else ""
            raise StartupError(f"{self.location} has no {name}{where}")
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

    @cached_property
    def _hub(self) -> HubFiles:
        return HubFiles(self.location, self.revision, self.is_offline, self.is_companion)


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
