"""The commit that each repository stays at, so that a worker that restarts gets the same weights."""

import contextlib
import os
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote


class Pins:
    """One file for each `ID` or `ID@REVISION`, in a folder that all of a server's workers share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def locations(self) -> list[str]:
        return [unquote(file.stem) for file in self.folder.glob("*.commit")]

    def find(self, location: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._file(location).read_text()
        return None

    def add(self, location: str, commit: str) -> str:
        """Returns the commit that counts. Of workers that start together, the first decides."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
            draft.write(commit)
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, self._file(location))
            except FileExistsError:
                pass
            except PermissionError:  # The file system has no links.
                self._file(location).write_text(commit)
        return self._file(location).read_text()

    def remove(self, location: str) -> None:
        self._file(location).unlink(missing_ok=True)

    def _file(self, location: str) -> Path:
        return self.folder / f"{quote(location, safe='')}.commit"
