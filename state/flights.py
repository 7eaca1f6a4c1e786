"""Tensors that another thread is copying, while their session goes on."""

from collections.abc import Mapping

from torch import Tensor

from worldsvc.state.accounting import Span, spans


class AbandonedError(Exception):
    """Nobody wants the result of this work any more."""


class Flight:
    """It keeps each tensor alive until that one has been copied. Any thread may use it."""

    def __init__(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        self.key = key  # Of the session.
        self._pending = {name: (tensor, spans(tensor)) for name, tensor in tensors.items()}
        self._is_abandoned = False

    def names(self) -> list[str]:
        return list(self._pending)

    def tensor(self, name: str) -> Tensor:
        pending = self._pending.get(name)
        if pending is None:
            raise AbandonedError
        return pending[0]

    def release(self, name: str) -> None:
        self._pending.pop(name, None)

    def spans(self) -> set[Span]:
        return set().union(*(held for _, held in self._pending.copy().values()))

    def abandon(self) -> None:
        self._is_abandoned = True
        self._pending.clear()

    def check(self) -> None:
        """The copying thread calls this between pieces."""
        if self._is_abandoned:
            raise AbandonedError
