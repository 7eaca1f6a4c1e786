"""Packs the client from the server's own source, two folders up."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PROTOCOL = ["__init__", "actions", "addresses", "arrays", "backlog", "codec", "errors"]  # These need no pydantic.
_SOURCE = [
    "worldsvc/__init__.py",
    "worldsvc/py.typed",
    "worldsvc/client/**/*.py",
    "worldsvc/media/__init__.py",
    "worldsvc/media/scaling.py",
    *(f"worldsvc/protocol/{name}.py" for name in _PROTOCOL),
]


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        root = here if (here / "worldsvc").is_dir() else here.parents[1]  # An sdist has its own copy.
        files = [file for pattern in _SOURCE for file in root.glob(pattern)]
        if not files:
            raise FileNotFoundError(f"{root} has no folder worldsvc; build the client inside a whole clone")
        build_data["force_include"] |= {str(file): file.relative_to(root).as_posix() for file in files}
        licence = "LICENSE" if self.target_name == "sdist" else "worldsvc/client/LICENSE"
        build_data["force_include"][str(root / "LICENSE")] = licence
