"""What waits for a reader of chunks, in the server or in a client."""

from collections import deque
from enum import Enum, auto
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_NOTICES = 8


class Kind(Enum):
    CHUNK = auto()  # A whole chunk, or the last part of one.
    PART = auto()  # Early frames of the next chunk, which are skipped with it.
    NOTICE = auto()  # An error, or other news. It is not skipped for a chunk.


class Backlog(Generic[T]):
    """A reader may fall `limit` chunks behind, and lose none.

    One that falls further behind is too slow for the stream. It gets only the newest chunk, until it has caught up.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: deque[tuple[Kind, T]] = deque()
        self.is_behind = False
        self.skipped = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, kind: Kind, item: T) -> None:
        self._items.append((kind, item))
        if self._count(Kind.NOTICE) > _MOST_NOTICES:
            del self._items[[each for each, _ in self._items].index(Kind.NOTICE)]
        self.is_behind = self.is_behind or self._count(Kind.CHUNK) > self._limit
        while self.is_behind and self._count(Kind.CHUNK) > 1:
            self._skip_oldest()

    def pop(self) -> T:
        return self._items.popleft()[1]

    def note_caught_up(self) -> None:
        """The reader is waiting for more."""
        self.is_behind = False

    def clear(self) -> None:
        self._items.clear()

    def _count(self, kind: Kind) -> int:
        return sum(each is kind for each, _ in self._items)

    def _skip_oldest(self) -> None:
        notices = []
        while (entry := self._items.popleft())[0] is not Kind.CHUNK:
            if entry[0] is Kind.NOTICE:
                notices.append(entry)
        self._items.extendleft(reversed(notices))
        self.skipped += 1
