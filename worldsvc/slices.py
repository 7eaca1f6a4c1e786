"""Long work is a generator that yields wherever other work may run."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Slices: TypeAlias = Generator[None, None, T]


def finish(work: Slices[T]) -> T:
    """Run sliced work to its end, with nothing in between."""
    while True:
        try:
            next(work)
        except StopIteration as stop:
            result: T = stop.value
            return result
