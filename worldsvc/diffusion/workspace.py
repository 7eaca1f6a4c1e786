"""Scratch memory that all sessions of a worker share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Workspace:
    """Where attention joins one layer's cached and current keys and values.

    It grows to the largest request and then keeps its address. What it returns is valid until the next `gather`, so
    no slice may end while the result is in use.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, device="cpu")

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def gather(self, keys: Sequence[Tensor], values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Join blocks [B, tokens, heads, head_dim] along their tokens."""
        newest = keys[-1]
        if len(keys) == 1:
            return newest, values[0]
        if newest.requires_grad:  # Autograd keeps its inputs, so they cannot be overwritten.
            return torch.cat(list(keys), dim=1), torch.cat(list(values), dim=1)
        shape = (2, newest.shape[0], sum(block.shape[1] for block in keys), *newest.shape[2:])
        size = math.prod(shape)
        if self._memory.numel() < size or (self._memory.dtype, self._memory.device) != (newest.dtype, newest.device):
            self._memory = newest.new_empty(size)
        room = self._memory[:size].view(shape)
        return torch.cat(list(keys), dim=1, out=room[0]), torch.cat(list(values), dim=1, out=room[1])
