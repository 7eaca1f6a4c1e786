"""Copying tensors between devices and to bytes, without undoing what sessions share.

A stored tensor is never written again, so its copies stay equal. A tensor and all its copies get one name. Whoever asks
for that name on a device is given the copy that is there already.
"""

import secrets
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class Copies:
    def __init__(self) -> None:
        self._names = WeakTensorKeyDictionary()
        self._alive: WeakValueDictionary[tuple[str, torch.device], Tensor] = WeakValueDictionary()

    def name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            self.keep(secrets.token_hex(16), tensor)
        return str(self._names[tensor])

    def find(self, name: str, device: torch.device) -> Tensor | None:
        return self._alive.get((name, device))

    def keep(self, name: str, tensor: Tensor) -> Tensor:
        """Give a new copy its name. If another has arrived on that device meanwhile, that one is returned."""
        copy = self._alive.setdefault((name, tensor.device), tensor)
        self._names[copy] = name
        return copy


def is_divided(tensor: Tensor) -> bool:
    """Whether other ranks hold parts of it."""
    remote = getattr(tensor, "remote", None)
    return remote is not None and remote.whole is not None


def whole_nbytes(tensor: Tensor) -> int:
    return int(vars(tensor)["remote"].whole_nbytes) if is_divided(tensor) else tensor.nbytes


def team_of(tensor: Tensor) -> int | None:
    """The number of the team of ranks that it is divided among."""
    return vars(tensor)["remote"].team if is_divided(tensor) else None


def whole(tensor: Tensor) -> Tensor:
    """Gathered from every rank that holds a part of it, so that what is stored does not depend on `--parallel`."""
    return vars(tensor)["remote"].whole(tensor) if is_divided(tensor) else tensor


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_bytes(tensor: Tensor) -> memoryview:
    return flat_bytes(tensor.cpu()).numpy().data


def flat_bytes(tensor: Tensor) -> Tensor:
    """Its elements in order, as uint8. It is a view if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1])  # With one element or none, any stride counts as contiguous.
    return flat.view(torch.uint8)


def from_bytes(data: bytes, dtype: str, shape: Sequence[int]) -> Tensor:
    """A tensor in storage of its own. Raises ValueError or RuntimeError if the three do not fit together."""
    flat = torch.empty(len(data), dtype=torch.uint8)
    flat.numpy().data[:] = data
    return view_as(flat, dtype, shape)


def view_as(flat: Tensor, dtype: str, shape: Sequence[int]) -> Tensor:
    """Reinterpret a tensor of bytes, without a copy. It raises as `from_bytes` does."""
    kind = getattr(torch, dtype, None)
    # A quantised dtype needs a scale, which no stored tensor has.
    if not isinstance(kind, torch.dtype) or dtype.startswith("q"):
        raise ValueError("unknown dtype")
    return flat.view(kind).view(tuple(shape))
