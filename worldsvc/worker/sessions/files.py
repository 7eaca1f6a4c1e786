"""Making and replacing sessions' files, with the writing on other threads."""

import contextlib
from collections.abc import Iterator

from worldsvc.slices import Slices
from worldsvc.storage.records import Change, Snapshot
from worldsvc.storage.sessions import Draft, SessionStore
from worldsvc.worker.sessions.background import Background


class SessionFiles:
    def __init__(self, store: SessionStore, background: Background) -> None:
        self.store = store
        self._background = background

    def rewrite(self, key: str, snapshot: Snapshot, changes: list[Change]) -> Slices[None]:
        """Give a session another history, whose tensors are stored already."""
        self._background.abandon(key)
        with self.drafting(key, {blob.name: blob.nbytes for blob in snapshot.blobs}) as draft:
            yield from self._background.run(self.store.finish, draft, snapshot, changes)

    def drafting(self, key: str, tensors: dict[str, int] | None = None) -> contextlib.AbstractContextManager[Draft]:
        return self.ending(self.store.begin(key, tensors))

    @contextlib.contextmanager
    def ending(self, draft: Draft) -> Iterator[Draft]:
        """The block is to finish the draft. If it does not, the draft is given up."""
        try:
            yield draft
        finally:
            self.store.abandon(draft.key, only=draft)
            self.tidy_soon()

    def remove(self, key: str) -> None:
        self.store.remove(key)
        self.tidy_soon()

    def tidy_soon(self) -> None:
        if self.store.has_trash:
            self._background.awaited.submit(self.store.tidy)
