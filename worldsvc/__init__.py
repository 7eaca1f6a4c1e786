"""A server for interactive world models."""

from pathlib import Path

# A Python that starts in a clone finds this folder before the installed one. Here, two subpackages lie beside it.
_CLONE = Path(__file__).parents[1]
if (_CLONE / "adapters/tabletop").is_dir():
    __path__.append(str(_CLONE))
