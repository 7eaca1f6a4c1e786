"""The processes of one model, and the messages between them: msgpack, and then the tensors that it refers to."""

import itertools
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgpack
import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh

from worldsvc.state import copies, trees

log = logging.getLogger(__name__)

_FOR_EVER = timedelta(days=3650)  # Followers wait for work in a receive. It is the server that notices a hang.


@dataclass(frozen=True)
class Remote:
    """Kept on a tensor of the leader's, as `remote`. `state` counts `elsewhere`, and stores what `whole` gives."""

    number: int
    elsewhere: list[tuple[str, int]]
    whole: Callable[[Tensor], Tensor] | None = None  # None: the tensor is whole, and the followers have copies.


class Group:
    def __init__(self, rank: int, names: list[str], device: torch.device, rendezvous: str) -> None:
        """`names` are those of the ranks' devices, as `/stats` shows them."""
        self.rank, self.size, self.names, self.device = rank, len(names), names, device
        self.followers = range(1, self.size)
        # Unless the name says "cpu", diffusers takes the accelerator that torch was built for, present or not.
        backend = "nccl" if device.type == "cuda" else "cpu:gloo"
        distributed.init_process_group(backend, f"file://{rendezvous}", _FOR_EVER, self.size, rank)
        self.mesh = init_device_mesh(device.type, (self.size,))
        self.control = distributed.new_group(backend="gloo", timeout=_FOR_EVER)
        self.numbers = itertools.count()
        self._forgotten: deque[int] = deque()

    def send(self, rank: int, message: object) -> None:
        tree, tensors = trees.flatten(message)
        described = [[copies.dtype_name(each), list(each.shape), each.is_cpu] for each in tensors]
        body = torch.frombuffer(bytearray(msgpack.packb([tree, described])), dtype=torch.uint8)
        distributed.send(torch.tensor([len(body)]), rank, self.control)
        for tensor in (body, *filter(Tensor.numel, tensors)):
            distributed.send(_bytes_of(tensor.contiguous()), rank, self.control if tensor.is_cpu else None)

    def receive(self, rank: int) -> Any:
        def filled(tensor: Tensor) -> Tensor:
            if tensor.numel():
                distributed.recv(_bytes_of(tensor), rank, self.control if tensor.is_cpu else None)
            return tensor

        distributed.recv(length := torch.zeros(1, dtype=torch.int64), rank, self.control)
        tree, described = msgpack.unpackb(filled(torch.empty(int(length), dtype=torch.uint8)).numpy().data)
        empty = (
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if on_host else self.device)
            for dtype, shape, on_host in described
        )
        return trees.unflatten(tree, [filled(each) for each in empty])

    def command(self, op: str, arguments: Callable[[int], dict[str, Any] | None]) -> None:
        """Send each follower its own arguments, with what it may let go of."""
        forgotten = [self._forgotten.popleft() for _ in range(len(self._forgotten))]
        with self.failing_together():
            for rank in self.followers:
                self.send(rank, {"op": op, "forget": forgotten, **(arguments(rank) or {})})

    def forget(self, number: int) -> None:
        """It only takes note, so a finaliser may call it in the middle of a message."""
        self._forgotten.append(number)

    def attach(self, tensor: Tensor, number: int, sizes: list[int], whole: Callable[[Tensor], Tensor] | None) -> None:
        tensor.__dict__["remote"] = Remote(number, list(zip(self.names[1:], sizes, strict=True)), whole)
        weakref.finalize(tensor, self.forget, number)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """After an error in one rank, the others wait for what never comes. So it ends, and the server restarts all."""
        try:
            yield
        except Exception:
            log.exception("rank %d failed", self.rank)
            os._exit(1)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
