"""The processes of one model, and the messages between them: msgpack, and then the tensors that it refers to."""

import itertools
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# A message begins with a frame of fixed size, which begins with its length. The command for a slice fits in it whole.
_FRAME_BYTES = 256
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Remote:
    """What the followers hold of one of the leader's tensors. It is that tensor's attribute `remote`.

    `worldsvc.state` counts the bytes in `elsewhere`, and calls `whole` before it stores or moves the tensor.
    """

    number: int  # The followers' key for their parts.
    elsewhere: list[tuple[str, int]]  # Each follower's device, and its bytes.
    whole: Callable[[Tensor], Tensor] | None = None  # None: the tensor is whole, and the followers have copies.
    makers: Sequence[int] = ()  # The team whose parts `whole` joins.
    team: int = 0  # Its number.
    whole_nbytes: int = 0


@dataclass(frozen=True)
class Team:
    """The ranks that share out one pass. With guidance parallelism each branch has a team; else all ranks are one."""

    size: int
    rank: int  # Within the team.
    devices: distributed.ProcessGroup
    hosts: distributed.ProcessGroup  # For tensors on the CPU.


class Group:
    def __init__(self, rank: int, names: list[str], device: torch.device, rendezvous: str, teams: int = 1) -> None:
        """`names` are those of the ranks' devices, as `/stats` shows them."""
        self.rank = rank
        self.size = len(names)
        self.names = names
        self.device = device
        self.followers = range(1, self.size)
        # Unless the name says "cpu", diffusers takes the accelerator that torch was built for, present or not.
        backend = "nccl" if device.type == "cuda" else "cpu:gloo"
        distributed.init_process_group(backend, f"file://{rendezvous}", _FOR_EVER, self.size, rank)
        self.mesh = init_device_mesh(device.type, (self.size,))
        self.control = distributed.new_group(backend="gloo", timeout=_FOR_EVER)
        width = self.size // teams
        self.teams = [range(first, first + width) for first in range(0, self.size, width)]
        devices, _ = distributed.new_subgroups(width, timeout=_FOR_EVER)
        hosts, _ = distributed.new_subgroups(width, timeout=_FOR_EVER, backend="gloo")
        self.team = Team(width, rank % width, devices, hosts)
        self.numbers = itertools.count()
        self._forgotten: dict[int, deque[int]] = {follower: deque() for follower in self.followers}

    def send(self, rank: int, message: object) -> None:
        tree, tensors = trees.flatten(message)
        described = [[copies.dtype_name(each), list(each.shape), each.is_cpu] for each in tensors]
        body = msgpack.packb([tree, described])
        packet = bytearray(len(body).to_bytes(_LENGTH_BYTES) + body).ljust(_FRAME_BYTES)
        sent = torch.frombuffer(packet, dtype=torch.uint8)
        for tensor in filter(Tensor.numel, (sent[:_FRAME_BYTES], sent[_FRAME_BYTES:], *tensors)):
            distributed.send(bytes_of(tensor.contiguous()), rank, self.control if tensor.is_cpu else None)

    def receive(self, rank: int) -> Any:
        def filled(tensor: Tensor) -> Tensor:
            if tensor.numel():
                distributed.recv(bytes_of(tensor), rank, self.control if tensor.is_cpu else None)
            return tensor

        def read(nbytes: int) -> bytes:
            return filled(torch.empty(nbytes, dtype=torch.uint8, device="cpu")).numpy().tobytes()

        frame = read(_FRAME_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES])
        packet = frame + read(max(end - _FRAME_BYTES, 0))
        tree, described = msgpack.unpackb(packet[_LENGTH_BYTES:end])
        empty = (
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if on_host else self.device)
            for dtype, shape, on_host in described
        )
        return trees.unflatten(tree, [filled(each) for each in empty])

    def command(
        self, op: str, arguments: Callable[[int], dict[str, Any] | None], ranks: Iterable[int] | None = None
    ) -> None:
        """Send each follower, or those among `ranks`, its own arguments, and the numbers of tensors to free."""
        with self.failing_together():
            for rank in self.followers if ranks is None else followers_among(ranks):
                waiting = self._forgotten[rank]
                forgotten = [waiting.popleft() for _ in range(len(waiting))]
                self.send(rank, {"op": op, "forget": forgotten, **(arguments(rank) or {})})

    def first_obstacle(self, own: str | None) -> str | None:
        """Every rank gives its own reason why something cannot be done, or None. All get the first of the reasons."""
        with self.failing_together():
            if self.rank:
                self.send(0, own)
                answer: str | None = self.receive(0)
                return answer
            by_rank = [own, *map(self.receive, self.followers)]
            answer = next((f"rank {rank}: {each}" for rank, each in enumerate(by_rank) if each), None)
            for rank in self.followers:
                self.send(rank, answer)
            return answer

    def forget(self, number: int) -> None:
        """The followers are told with the next command. So a finaliser may call this in the middle of a message."""
        for waiting in self._forgotten.values():
            waiting.append(number)

    def attach(self, tensor: Tensor, remote: Remote) -> None:
        """The followers keep what they hold under its number for as long as the tensor lives."""
        if "remote" not in vars(tensor):
            weakref.finalize(tensor, self.forget, remote.number)
        vars(tensor)["remote"] = remote

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """After an error in one rank the others would wait for ever. So that rank exits, and the group is restarted."""
        try:
            yield
        except Exception:
            log.exception("rank %d failed", self.rank)
            os._exit(1)


def followers_among(ranks: Iterable[int]) -> list[int]:
    return [rank for rank in ranks if rank]


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
