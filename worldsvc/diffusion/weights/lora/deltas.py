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
_PATCH_AXES = 5  # Of the weight that embeds a video's patches.


@dataclass(frozen=True)
class Delta:
    """`scale` * `up` @ `down`, or without `down` a whole difference, `scale` * `up`."""

    up: Tensor
    down: Tensor | None
    scale: float

    def add_to(self, total: Tensor) -> None:
        up = self.up.to(total)
        if self.down is None and up.ndim == total.ndim == _PATCH_AXES:
            total[:, : up.shape[1]].add_(up, alpha=self.scale)
        elif self.down is None:
            total.add_(up.view(total.shape), alpha=self.scale)
        else:  # A convolution's kernel counts as part of its inputs.
            total.view(len(total), -1).addmm_(up.flatten(1), self.down.to(total).flatten(1), alpha=self.scale)

    def fits(self, parameter: Tensor) -> bool:
        shape = stored.shape if (stored := offloaded(parameter)) else parameter.shape
        if self.down is None and self.up.ndim == len(shape) == _PATCH_AXES:
            # A text-to-video LoRA changes the noisy latents' channels, which come first in an image-to-video model.
            outputs, inputs, *patch = self.up.shape
            return (outputs, *patch) == (shape[0], *shape[2:]) and inputs <= shape[1]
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
        """The change that this tensor makes. A pair's change is given for its `up`, and None for its other parts."""
        strength = self._file.use.strength
        tensor = self._file.tensors[self._names[key]]
        if key.role == "difference":
            return Delta(tensor, None, strength)
        down, up, alpha = (self._of_pair(key, role) for role in ("down", "up", "alpha"))
        problem = f"fits only in part: {brief(self._names[key], _LONGEST_NAME)} has no whole pair"
        if down is None or up is None:
            raise self._file.refusal(f"{problem}: its {'down' if down is None else 'up'} half is missing")
        if down.ndim < 2 or not down.numel() or (alpha is not None and alpha.numel() != 1):
            raise self._file.refusal(f"{problem}: it needs two matrices, and at most one number as its alpha")
        if key.role in ("down", "alpha"):
            return None
        scale = self._file.pair_scale(key.network, key.layer, len(down), None if alpha is None else float(alpha))
        return Delta(tensor, down if key.role == "up" else None, strength * scale)

    def _of_pair(self, key: Key, role: str) -> Tensor | None:
        name = self._names.get(key._replace(role=role, parameter=f"{key.layer}.weight"))
        return None if name is None else self._file.tensors[name]
