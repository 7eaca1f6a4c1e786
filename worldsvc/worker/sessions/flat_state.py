"""A session's state, taken apart so that it can be moved or stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from worldsvc.state import copies, trees

HOST = torch.device("cpu")
PARKED = "parked"  # The only item of a session whose tier is the host. It is a `FlatState`.


class Home(NamedTuple):
    """Where a tensor is while its session runs."""

    on_device: bool  # Else on the host.
    team: int | None = None  # In a parallel group: the team of ranks that it is divided among.


@dataclass(frozen=True)
class FlatState:
    tree: Any
    tensors: list[Tensor]
    homes: list[Home]

    @classmethod
    def of(cls, items: dict[str, Any], device: torch.device) -> Self:
        tree, tensors = trees.flatten(items)
        return cls(tree, tensors, [Home(each.device == device, copies.team_of(each)) for each in tensors])

    def reduced(self, reduce: Callable[[dict[str, Any]], dict[str, Any]]) -> "FlatState":
        """With the items that `reduce` returns. It stays whole if those have a new tensor, whose home is unknown."""
        homes = {id(tensor): home for tensor, home in zip(self.tensors, self.homes, strict=True)}
        tree, tensors = trees.flatten(reduce(trees.unflatten(self.tree, self.tensors)))
        if any(id(tensor) not in homes for tensor in tensors):
            return self
        return FlatState(tree, tensors, [homes[id(tensor)] for tensor in tensors])
