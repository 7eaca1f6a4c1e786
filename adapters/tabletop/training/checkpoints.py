"""Replacing a checkpoint without losing it. A stored session goes on only with the files that it was made with."""

import hashlib
import os
import shlex
import shutil
from pathlib import Path

from worldsvc.adapters.tabletop.adapter import TabletopAdapter

_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_DIGEST_CHARACTERS = 8


def install(new: Path, output: Path) -> None:
    """Move the checkpoint in `new` to `output`. One that is there already is first copied to a folder beside it."""
    if any((output / name).exists() for name in _FILES) and _digest(output) != _digest(new):
        _keep(output.resolve())
    for name in _FILES:
        (new / name).replace(output / name)  # A running server may have the old file mapped.


def earlier_checkpoints(output: Path) -> list[Path]:
    """Those that `install` has replaced in `output`."""
    folder = output.resolve()
    suffix = "-" + "[0-9a-f]" * _DIGEST_CHARACTERS
    return sorted(each for each in folder.parent.glob(f"*{suffix}") if each.name.rpartition("-")[0] == folder.name)


def serve_command(output: Path) -> str:
    """It serves `output` to new sessions, and beside it all the weights that earlier sessions may have used."""
    is_built_in = output.resolve() == TabletopAdapter.built_in.resolve()
    models = ["tabletop"] if is_built_in else [str(output), "tabletop"]
    return shlex.join(["worldsvc", "serve", *models, *map(str, earlier_checkpoints(output))])


def _keep(folder: Path) -> None:
    kept = folder.with_name(f"{folder.name}-{_digest(folder)}")
    if kept.exists():
        return
    partial = kept.with_name(f"{kept.name}.partial")
    partial.mkdir(exist_ok=True)
    for file in _files_in(folder):
        with file.open("rb") as original, (partial / file.name).open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())  # It is about to be the only one.
    partial.rename(kept)


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES if (folder / name).exists()]


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in _files_in(folder):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:_DIGEST_CHARACTERS]
