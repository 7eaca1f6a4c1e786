"""Splitting a worker's transformers, and following the leader's passes through them."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from worldsvc.diffusion import acceleration
from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.transformer.contexts import rehearsing_every_length
from worldsvc.diffusion.transformer.model import WanTransformer
from worldsvc.diffusion.transformer.window import moved
from worldsvc.settings import Settings
from worldsvc.worker.parallel.core import SplitTransformer
from worldsvc.worker.parallel.group import Group
from worldsvc.worker.parallel.splittable import check_split, is_diffusers_transformer
from worldsvc.worker.parallel.stock import SplitStockTransformer
from worldsvc.worker.parallel.weights import ShardedWeights, keep_some_heads


class SplitNetworks:
    """Every rank adds the same models in the same order. `mode` is how each of the group's teams shares out a pass."""

    def __init__(self, group: Group, mode: str) -> None:
        self.group = group
        self._mode = mode
        self.parts: list[Any] = []
        self._sharded_weights = ShardedWeights(group.team)
        acceleration.decide_together(group.first_obstacle)
        # This hook must be the first. In later ones the ranks vote, and the leader would wait alone.
        if group.rank == 0:
            acceleration.when_frozen(lambda: group.command("freeze", lambda _: None))

    def add(self, networks: nn.Module) -> None:
        """Add each of a model's blocks as it is loaded, to divide its weights, and then the model's networks."""
        if isinstance(networks, Block):
            self._divide_weights(networks)
        for name, module in list(networks.named_modules()):
            if isinstance(module, WanTransformer):
                self.parts.append(SplitTransformer(module, self.group, self._mode, len(self.parts)))
            elif is_diffusers_transformer(name, module):
                mode = "guidance" if len(self.group.teams) > 1 else self._mode
                self.parts.append(SplitStockTransformer(module, self.group, mode, len(self.parts)))

    def divide(self, block: Tensor, team: int) -> Tensor:
        """Give a restored cache block back to its team. One that fits no team here stays whole until it is used."""
        transformers = [part for part in self.parts if isinstance(part, SplitTransformer) and part.could_make(block)]
        if not transformers or team >= len(self.group.teams):
            return block
        return transformers[0].divide(block, self.group.teams[team])

    def end_warm_up(self) -> None:
        self.group.command("serve", lambda _: None)

    def follow(self) -> NoReturn:
        held: dict[int, Any] = {}  # Tensors and running passes, by the leader's numbers.
        with rehearsing_every_length():  # As the leader does while it warms up.
            while self._obey_next(held) != "serve":
                pass
        while True:
            self._obey_next(held)

    def _divide_weights(self, block: Block) -> None:
        check_split(block, self._mode, self.group.team.size)
        if self._mode == "tensor":
            keep_some_heads(block, self.group.team)
        elif self._mode == "fsdp":
            self._sharded_weights.shard(block)

    def _obey_next(self, held: dict[int, Any]) -> str:
        with self.group.failing_together():
            command = self.group.receive(0)
            for number in command["forget"]:
                held.pop(number, None)
            self._obey(command, held)
        return str(command["op"])

    def _obey(self, command: dict[str, Any], held: dict[int, Any]) -> None:
        match command:
            case {"op": "freeze"}:
                acceleration.freeze()
            case {"op": "keep", "number": number, "tensor": tensor}:
                held[number] = tensor
            case {"op": "give", "number": number}:
                self.group.send(0, held[number])
            case {"op": "move", "number": number, "source": source, "frames": frames}:
                held[number] = moved(held[source], frames)
            case {"op": "call", "network": network, "arguments": arguments, "keywords": keywords}:
                self.parts[network].forward(*arguments, **keywords)
            case {"op": "begin", "number": number, "network": network, "part": part, "kept": kept}:
                part |= {name: [held[each] for each in part[name]] for name in ("contexts", "cache")}
                if part["scale_shift"] is not None:
                    part["scale_shift"] = held[part["scale_shift"]]
                held[number] = self.parts[network].follow(part), kept
            case {"op": "advance", "number": number}:
                work, kept = held[number]
                try:
                    next(work)
                except StopIteration as stop:
                    held.update(zip(kept, stop.value, strict=False))


def join_group(settings: Settings, rank: int, device: torch.device, rendezvous: str) -> SplitNetworks:
    """Returns once all ranks have joined."""
    names = [f"rank {each}" for each in range(settings.degree)]
    group = Group(rank, names, device, rendezvous, teams=settings.parallel.get("guidance", 1))
    return SplitNetworks(group, next((mode for mode in settings.parallel if mode != "guidance"), "guidance"))
