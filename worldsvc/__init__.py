"""A server for interactive world models."""

from pathlib import Path

# A Python that starts in a clone finds this folder before the installed one. Here, two subpackages lie beside it.
if not Path(__file__).with_name("state").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
