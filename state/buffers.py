"""A ring of frames or chunks."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class LatentBuffer(Generic[T]):
    """Keeps the newest `maxlen` items, or all of them if `maxlen` is None. A new buffer is unbounded."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()

    @classmethod
    def holding(cls, items: Iterable[T], maxlen: int | None) -> "LatentBuffer[T]":
        buffer = cls()
        buffer.allocate(maxlen)
        buffer._items.extend(items)
        return buffer

    def allocate(self, maxlen: int | None = None) -> None:
        """Start empty, with this bound."""
        if maxlen is not None and maxlen < 1:
            raise ValueError(f"maxlen must be at least 1, or None for no bound; got {maxlen}")
        self._items = deque(maxlen=maxlen)

    @property
    def maxlen(self) -> int | None:
        return self._items.maxlen

    def append(self, item: T) -> None:
        self._items.append(item)

    def view(self) -> list[T]:
        """The items, oldest first. Later appends do not change the list."""
        return list(self._items)

    def reset(self) -> None:
        """Let go of every item. The bound stays."""
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)

    def __copy__(self) -> "LatentBuffer[T]":
        return LatentBuffer.holding(self._items, self.maxlen)
