"""From a LoRA's path, as a client gives it, to a file."""

import contextlib
import re
from pathlib import Path, PurePosixPath

from worldsvc.protocol.errors import Code, ServiceError, StartupError, bad_input, brief
from worldsvc.protocol.loras import PEFT_CONFIG, PEFT_WEIGHTS

_SUFFIX = ".safetensors"
_NAMES_IN_A_FOLDER = (f"pytorch_lora_weights{_SUFFIX}", PEFT_WEIGHTS)
_ON_THE_HUB = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?<!\.safetensors)(/(?P<file>.+\.safetensors))?")


def find_lora(path: str, folder: Path | None, may_download: bool) -> Path:
    if folder is not None and (file := _in_folder(path, folder.resolve())):
        return file
    absent = f"{brief(path)} is not in --lora-dir" if folder else "this server has no --lora-dir"
    if not (match := _ON_THE_HUB.fullmatch(path)):
        raise bad_input("lora", absent)
    if not may_download:
        raise ServiceError(Code.FORBIDDEN, f"lora: {absent}, and a hub id needs the admin key", "lora")
    try:
        return _download(match["id"], match["file"])
    except StartupError as error:
        raise bad_input("lora", f"{absent}; {error}") from error


def _in_folder(path: str, folder: Path) -> Path | None:
    """Links are followed before the test, so that none leads out."""
    given = folder / path  # An absolute path stays as it is.
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        with_suffix = [] if given.resolve() == folder else [Path(f"{given}{_SUFFIX}")]
        for candidate in (given, *with_suffix, *(given / name for name in _NAMES_IN_A_FOLDER)):
            if not candidate.resolve().is_relative_to(folder):
                raise bad_input("lora", f"{brief(path)} must stay inside --lora-dir")
            if candidate.is_file():
                if candidate.suffix != _SUFFIX:
                    raise bad_input("lora", f"{brief(path)} is not a {_SUFFIX} file")
                return candidate
    return None


def _download(hub_id: str, name: str | None) -> Path:
    from worldsvc.hub.commits import keep_for_offline_use  # The hub's library is slow to import.
    from worldsvc.repository import Repository

    repository = Repository(hub_id, hub_only=True)
    if name is None:
        name = next(filter(repository.find, _NAMES_IN_A_FOLDER), None)
    if name is None:
        if len(names := [each for each in repository.listing() if each.endswith(_SUFFIX)]) != 1:
            raise StartupError(f"add the name of one file to {hub_id}: it has {', '.join(names[:8]) or 'none'}")
        name = names[0]
    if PurePosixPath(name).name == PEFT_WEIGHTS:
        repository.find(str(PurePosixPath(name).with_name(PEFT_CONFIG)))  # It holds the alpha.
    file = repository.file(name)
    keep_for_offline_use()
    return file
