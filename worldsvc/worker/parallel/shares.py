"""The leader's account of what the followers hold: their parts of cache blocks, and their copies of contexts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from worldsvc.diffusion.transformer.window import moved
from worldsvc.state import copies
from worldsvc.worker.parallel.group import Group, Remote, followers_among


class Shares:
    """A tensor is divided among a team along an axis. With None for the axis, each rank has all of it."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def of(self, tensor: Tensor, axis: int | None, team: Sequence[int]) -> list[Tensor | int]:
        """By rank: the leader's part, or the number under which a follower holds its own.

        What a team has made never leaves it. A context, or a block from elsewhere, is sent once, at its first use.
        """
        group = self._group
        remote: Remote = getattr(tensor, "remote", None) or Remote(next(group.numbers), [])
        if remote.makers == team:
            return [remote.number if rank else tensor for rank in team]
        holders = dict(remote.elsewhere)
        lacking = [rank for rank in followers_among(team) if group.names[rank] not in holders]
        if not lacking and 0 not in team:
            return [remote.number] * len(team)
        whole = copies.whole(tensor)
        divided = [whole] * len(team) if axis is None else whole.tensor_split(len(team), axis)
        parts = dict(zip(team, divided, strict=True))
        if lacking:
            sent = [(group.names[rank], parts[rank].nbytes) for rank in lacking]
            group.attach(tensor, replace(remote, elsewhere=remote.elsewhere + sent))
            group.command("keep", lambda rank: {"number": remote.number, "tensor": parts[rank]}, lacking)
        return [remote.number if rank else parts[0] for rank in team]

    def adopt(self, block: Tensor, number: int, axis: int | None, team: Sequence[int], sizes: Sequence[int]) -> None:
        """Note that a team has made a block, and how many bytes each of its followers holds.

        `block` is the leader's part, or an empty stand-in if the leader is not of that team.
        """
        group = self._group
        followers = followers_among(team)

        def whole(own: Tensor) -> Tensor:
            group.command("give", lambda _: {"number": number}, followers)
            with group.failing_together():
                return torch.cat([group.receive(rank) if rank else own for rank in team], axis or 0)

        elsewhere = [(group.names[rank], size) for rank, size in zip(followers, sizes, strict=True)]
        team_number = team[0] // len(team)
        group.attach(block, Remote(number, elsewhere, whole, team, team_number, block.nbytes + sum(sizes)))

    def divide(self, block: Tensor, axis: int | None, team: Sequence[int]) -> Tensor:
        """Give a restored block to a team, as if the team had made it. Returns what the leader keeps."""
        group = self._group
        parts = dict(zip(team, block.tensor_split(len(team), axis or 0), strict=True))
        number = next(group.numbers)
        group.command("keep", lambda rank: {"number": number, "tensor": parts[rank]}, team)
        own = parts[0].clone(memory_format=torch.contiguous_format) if 0 in team else block.new_empty(0)
        self.adopt(own, number, axis, team, [parts[rank].nbytes for rank in followers_among(team)])
        return own

    def moved(self, block: Tensor, frames: int, axis: int | None) -> Tensor:
        """As `window.moved`, with each part turned where it lies."""
        result = moved(block, frames) if block.numel() else torch.empty_like(block)
        remote: Remote | None = getattr(block, "remote", None)
        if remote is not None and remote.makers:
            group = self._group
            team = remote.makers
            number = next(group.numbers)
            sizes = dict(remote.elsewhere)
            self.adopt(result, number, axis, team, [sizes[group.names[rank]] for rank in followers_among(team)])
            group.command("move", lambda _: {"number": number, "source": remote.number, "frames": frames}, team)
        return result
