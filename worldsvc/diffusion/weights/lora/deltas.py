"""What a LoRA adds to each parameter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from worldsvc.diffusion.weights.lora.files import LoraFile
from worldsvc.diffusion.weights.lora.names import Key, ParameterIndex
from worldsvc.diffusion.weights.offload import offloaded
from worldsvc.protocol.errors import brief

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Delta:
    """`scale` * `up` @ `down`, or without `down` a whole difference, `scale` * `up`."""

    up: Tensor
    down: Tensor | None
    scale: float

    def add_to(self, total: Tensor) -> None:
        up = self.up.to(total)
        if self.down is None:
            total.add_(up.view(total.shape), alpha=self.scale)
        else:  # A convolution's kernel counts as part of its inputs.
            total.view(len(total), -1).addmm_(up.flatten(1), self.down.to(total).flatten(1), alpha=self.scale)

    def fits(self, parameter: Tensor) -> bool:
        shape = stored.shape if (stored := offloaded(parameter)) else parameter.shape
        if self.down is None:
            return self.up.squeeze().shape == tuple(size for size in shape if size != 1)
        rank = len(self.down)
        if len(shape) < 2 or self.up.shape[:2] != (shape[0], rank):
            return False
        return (self.up.numel(), self.down.numel()) == (shape[0] * rank, rank * math.prod(shape[1:]))


class PlacedLora:
    """A file's tensors, matched with a model's parameters. `unplaced` names those that have no match."""

    def __init__(self, file: LoraFile, index: ParameterIndex) -> None:
        self._file = file
        self._index = index
        keys = {name: index.read_key(name) for name in sorted(file.tensors)}
        # A file made for one expert calls it `transformer`, or names no network. It then applies to both.
        self._is_for_either_expert = not any(key and key.network == "transformer_2" for key in keys.values())
        self._names: dict[Key, str] = {}
        self.unplaced: list[str] = []
        for name, key in keys.items():
            if key is None or key in self._names or not index.find(key, self._is_for_either_expert):
                self.unplaced.append(name)
            else:
                self._names[key] = name

    @property
    def has_a_match(self) -> bool:
        return bool(self._names)

    def deltas(self) -> Iterator[tuple[str, Tensor, Delta]]:
        """Each network and parameter that it changes, with the change."""
        for key, name in self._names.items():
            if (delta := self._delta(key)) is None:
                continue
            for network, parameter in self._index.find(key, self._is_for_either_expert).items():
                if not delta.fits(parameter):
                    raise self._file.refusal(f"is for another model: its {brief(name, _LONGEST_NAME)} has other sizes")
                yield network, parameter, delta

    def _delta(self, key: Key) -> Delta | None:
        """None for the parts of a pair that go with its `up`."""
        strength = self._file.use.strength
        tensor = self._file.tensors[self._names[key]]
        if key.role == "difference":
            return Delta(tensor, None, strength)
        down, up, alpha = (self._of_pair(key, role) for role in ("down", "up", "alpha"))
        is_whole = down is not None and up is not None and down.ndim > 1 and down.numel() > 0
        if down is None or not is_whole or (alpha is not None and alpha.numel() != 1):
            raise self._file.refusal(f"fits only in part: {brief(self._names[key], _LONGEST_NAME)} has no whole pair")
        if key.role in ("down", "alpha"):
            return None
        scale = self._file.pair_scale(key.network, key.layer, len(down), None if alpha is None else float(alpha))
        return Delta(tensor, down if key.role == "up" else None, strength * scale)

    def _of_pair(self, key: Key, role: str) -> Tensor | None:
        name = self._names.get(key._replace(role=role, parameter=f"{key.layer}.weight"))
        return None if name is None else self._file.tensors[name]
