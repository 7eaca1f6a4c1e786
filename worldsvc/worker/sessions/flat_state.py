"""A session's state, taken apart so that it can be moved or stored."""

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
