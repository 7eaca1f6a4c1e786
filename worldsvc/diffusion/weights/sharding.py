"""Loading only one rank's share of the weights, so that a model may be larger than a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

_ACTIVE: ContextVar["Sharding | None"] = ContextVar("sharding", default=None)


class Sharding(ABC):
    """What the loaders ask of one rank of a parallel group."""

    @abstractmethod
    def blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        """The modules to pass to `shard`, by name."""

    @abstractmethod
    def shard(self, block: nn.Module) -> None:
        """Reduce a loaded block to the rank's share. The next block is read only afterwards."""

    @abstractmethod
    def unused_parameters(self, network: nn.Module) -> set[Tensor]:
        """Those that the rank does not need to read."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


def active() -> Sharding | None:
    """The sharding that loaders must follow, inside `Sharding.loading`."""
    return _ACTIVE.get()
