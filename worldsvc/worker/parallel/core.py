"""Our transformer, split over a group. Its `run` and `commit_each` are replaced, so adapters need no change."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worldsvc.diffusion.transformer.attention import Context
from worldsvc.diffusion.transformer.block import Block, Conditions, TimeEmbedding
from worldsvc.diffusion.transformer.model import WanTransformer
from worldsvc.protocol.errors import bad_input
from worldsvc.slices import Slices
from worldsvc.worker.parallel.group import Group, followers_among
from worldsvc.worker.parallel.shares import Shares
from worldsvc.worker.parallel.splits import SPLITS, TOKENS

Part = dict[str, Any]  # What one rank reads in a pass, in a form that can be sent.
Reports = dict[int, Any]  # By follower: its hidden tokens, or after a commit the bytes of its cache blocks.


class SplitTransformer:
    """Every rank has one of these. `mode` is the parallel mode, and `number` its index among the group's networks."""

    def __init__(self, transformer: WanTransformer, group: Group, mode: str, number: int) -> None:
        self.network = transformer
        self._group = group
        self._number = number
        self._shares = Shares(group)
        self._split = SPLITS[mode](group.team)
        for block in list(transformer.modules()):
            if isinstance(block, Block):
                self._split.install(block)
        vars(transformer).update(run=self.run, commit_each=self.commit_each, moved=self.moved)

    def run(self, tokens: Tensor, *branches: Conditions) -> Slices[list[Tensor]]:
        return self._run_branches(tokens, branches, frames=0)

    def commit_each(self, latents: Tensor, *branches: Conditions) -> Slices[list[list[Tensor]]]:
        return self._run_branches(self.network.embed(latents), branches, frames=latents.shape[2])

    def moved(self, block: Tensor, frames: int) -> Tensor:
        return self._shares.moved(block, frames, self._split.cache_axis)

    def could_make(self, block: Tensor) -> bool:
        config = self.network.config
        has_its_sizes = block.shape[:1] == (config.num_layers,) and block.shape[4:] == (
            config.num_heads,
            config.head_dim,
        )
        return has_its_sizes and block.device == self._group.device

    def divide(self, block: Tensor, team: range) -> Tensor:
        return self._shares.divide(block, self._split.cache_axis, team)

    def follow(self, part: Part) -> Slices[list[Tensor]]:
        """A follower's cache blocks stay with it, and it reports their sizes. Other results go to the leader."""
        results = yield from self._execute(part, {})
        if part["frames"]:
            self._group.send(0, [block.nbytes for block in results])
            return results
        is_needed = self._split.splits_tokens or self._group.team.rank == 0
        self._group.send(0, results[0] if is_needed else None)
        return []

    def _run_branches(self, tokens: Tensor, branches: Sequence[Conditions], frames: int) -> Slices[list[Any]]:
        """With as many teams as guidance branches, each team takes one. Else the leader's team takes them in turn."""
        has_inserts = any(each.inserts for each in branches)  # Only the leader has those modules.
        if len(branches) == len(self._group.teams) and not has_inserts:
            return (yield from self._lead(tokens, branches, frames))
        results = []
        for conditions in branches:
            results += yield from self._lead(tokens, [conditions], frames)
        return results

    def _lead(self, tokens: Tensor, branches: Sequence[Conditions], frames: int) -> Slices[list[Any]]:
        """Returns each branch's hidden tokens, or in a commit pass its cache blocks, one for each of `frames`."""
        group = self._group
        teams = group.teams[: len(branches)]
        parts: list[Part] = []
        for team, conditions in zip(teams, branches, strict=True):
            parts += self._parts(tokens, conditions, team, frames)
        work = self._execute(parts[0], branches[0].inserts)
        if len(parts) == 1:  # Nobody waits for the leader, so an error need not end the group.
            results = yield from work
            return [results] if frames else results
        kept = {team: [next(group.numbers) for _ in range(frames)] for team in teams}
        own, reports = yield from self._run_in_lockstep(work, parts, [kept[team] for team in teams for _ in team])
        if frames:
            return [self._blocks(own, reports, team, kept[team], tokens) for team in teams]
        hidden = {0: own[0], **reports}
        if self._split.splits_tokens:
            return [torch.cat([hidden[rank] for rank in team], dim=1) for team in teams]
        return [hidden[team[0]] for team in teams]

    def _run_in_lockstep(
        self, work: Slices[list[Tensor]], parts: list[Part], kept: list[list[int]]
    ) -> Slices[tuple[list[Tensor], Reports]]:
        """Run each slice on the ranks that have a part. Returns the leader's results, and the followers' reports."""
        group = self._group
        ranks = range(len(parts))
        number = next(group.numbers)
        common = {"network": self._number, "number": number}
        group.command("begin", lambda rank: common | {"kept": kept[rank], "part": parts[rank]}, ranks)
        try:
            while True:
                group.command("advance", lambda _: {"number": number}, ranks)
                with group.failing_together():
                    try:
                        next(work)
                    except StopIteration as stop:
                        return stop.value, {rank: group.receive(rank) for rank in followers_among(ranks)}
                yield
        finally:
            group.forget(number)

    def _blocks(
        self, own: list[Tensor], reports: Reports, team: range, numbers: list[int], like: Tensor
    ) -> list[Tensor]:
        blocks = own if 0 in team else [like.new_empty(0) for _ in numbers]
        for frame, (block, number) in enumerate(zip(blocks, numbers, strict=True)):
            if sizes := [reports[rank][frame] for rank in followers_among(team)]:
                self._shares.adopt(block, number, self._split.cache_axis, team, sizes)
        return blocks

    def _parts(self, tokens: Tensor, conditions: Conditions, team: range, frames: int) -> list[Part]:
        """One for each rank of the team."""
        split = self._split
        time = conditions.time
        rotation = conditions.rotation
        total = tokens.shape[1]
        if split.splits_tokens and total < len(team):  # A rank without tokens would fail, and so end the group.
            raise bad_input("size", f"{total} tokens are too few to share among {len(team)} devices")
        each_gets, left_over = divmod(total, len(team))
        counts = [each_gets + 1] * left_over + [each_gets] * (len(team) - left_over)
        contexts = [self._shares.of(each.kv, split.context_axis, team) for each in conditions.contexts]
        cache = [self._shares.of(block, split.cache_axis, team) for block in conditions.cache]
        scale_shifts: Sequence[Tensor | int | None] = [None] * len(team)
        if conditions.scale_shift is not None:
            scale_shifts = self._shares.of(conditions.scale_shift, TOKENS if split.splits_tokens else None, team)
        parts = []
        for index in range(len(team)):
            start, count = (sum(counts[:index]), counts[index]) if split.splits_tokens else (0, total)
            edges = [total * frame // frames for frame in range(frames + 1)] if frames else []
            if split.cache_axis == TOKENS:
                edges = [min(max(edge, start), start + count) for edge in edges]
            rows = None if time.row_of_token is None else time.row_of_token.narrow(0, start, count)
            part = {
                # A view's strides differ from those of later layers' tokens, and would be compiled separately.
                "tokens": tokens.narrow(1, start, count).clone(memory_format=torch.contiguous_format),
                "counts": counts,
                "frames": [end - begin for begin, end in itertools.pairwise(edges)],
                "time": [time.embedding, time.modulation, rows],
                "rotation": rotation if rotation.shape[-4] == 1 else rotation.narrow(-4, start, count),
                "contexts": [shares[index] for shares in contexts],
                "biases": [each.bias for each in conditions.contexts],
                "cache": [shares[index] for shares in cache],
                "inserts": list(conditions.inserts),
                "scale_shift": scale_shifts[index],
            }
            parts.append(part)
        return parts

    def _execute(self, part: Part, inserts: Mapping[int, Callable[[Tensor], Tensor]]) -> Slices[list[Tensor]]:
        """This rank's part of a pass."""
        counts = part["counts"]
        tokens = part["tokens"]
        contexts = [Context(kv, bias) for kv, bias in zip(part["contexts"], part["biases"], strict=True)]
        shared = {layer: partial(self._insert, inserts.get(layer), counts) for layer in part["inserts"]}
        time = TimeEmbedding(*part["time"])
        conditions = Conditions(
            time, part["rotation"], contexts, part["cache"], shared, scale_shift=part["scale_shift"]
        )
        work: Slices[list[Tensor]] = (
            self.network.cache_blocks(tokens, conditions, part["frames"])
            if part["frames"]
            else WanTransformer.run(self.network, tokens, conditions)
        )
        try:
            while True:
                self._split.token_counts = counts
                yield next(work)
        except StopIteration as stop:
            results: list[Tensor] = stop.value
            return results

    def _insert(self, insert: Callable[[Tensor], Tensor] | None, counts: list[int], x: Tensor) -> Tensor:
        """An adapter's own modules run on the leader, with all tokens."""
        group = self._group
        is_split = self._split.splits_tokens
        if insert is None:
            group.send(0, x if is_split else None)
            received: Tensor = group.receive(0)
            return received
        followers = followers_among(group.teams[0])
        others = [group.receive(rank) for rank in followers]
        parts = insert(torch.cat([x, *others], dim=1)).split(counts, dim=1) if is_split else [insert(x)] * len(counts)
        for rank in followers:
            group.send(rank, parts[rank])
        return parts[0]
