"""Merging LoRAs into a model's weights, and out again.

Each change starts from the original weight, which is kept on the host. So rounding errors never add up.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from worldsvc.diffusion.weights.lora.conversion import in_diffusers_names
from worldsvc.diffusion.weights.lora.deltas import Delta, PlacedLora
from worldsvc.diffusion.weights.lora.files import file_version, read_lora
from worldsvc.diffusion.weights.lora.names import ParameterIndex
from worldsvc.diffusion.weights.offload import offloaded
from worldsvc.protocol.errors import brief
from worldsvc.protocol.loras import LoraUse
from worldsvc.slices import Slices

log = logging.getLogger(__name__)


class Loras:
    """The LoRAs of a one-shot model.

    `networks` are named as in diffusers' pipeline. `rename` gives diffusers' name for a parameter, if the networks have
    other names. A file whose names are neither goes through the converters of `loader`, diffusers' LoRA mixin for the
    family. `skipped` is a regular expression for layers that only a related model has, and that a file may hold.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        loader: str | None,
        rename: Callable[[str], str] = str,
        skipped: str | None = None,
    ) -> None:
        self._index = ParameterIndex(networks, rename)
        self._loader = loader
        self._skipped = skipped
        self._originals: dict[Tensor, Tensor] = {}
        self._changed: set[Tensor] = set()  # The parameters that may differ from their originals.
        self._merged: object = []  # The LoRAs that are merged now, each with its file's version. None if not known.

    def check(self, uses: Sequence[LoraUse]) -> None:
        """Raises `ServiceError` if one of these LoRAs cannot be merged."""
        for use in uses:
            self._deltas(use)

    def merge(self, uses: Sequence[LoraUse]) -> Slices[None]:
        """Set the weights to the originals plus exactly these LoRAs."""
        uses = [use for use in uses if use.strength]
        wanted = [(use, file_version(use)) for use in uses]
        if wanted == self._merged:
            return
        changes = defaultdict(list)
        for use in uses:
            for parameter, delta in self._deltas(use):
                changes[parameter].append(delta)
        self._merged = None  # If this is cut short, the next call starts over.
        self._changed.update(changes)
        for parameter in list(self._changed):
            self._set(parameter, changes.get(parameter, []))
            yield
        self._changed = set(changes)
        self._merged = wanted

    def _set(self, parameter: Tensor, deltas: list[Delta]) -> None:
        if stored := offloaded(parameter):  # The deltas are added each time that it is fetched.
            stored.owner.release()
            stored.change = partial(_with_deltas, deltas) if deltas else None
        elif deltas:
            if parameter not in self._originals:
                self._originals[parameter] = parameter.detach().to("cpu", copy=True)
            parameter.data.copy_(_with_deltas(deltas, self._originals[parameter].to(parameter.device)))
        elif parameter in self._originals:
            parameter.data.copy_(self._originals.pop(parameter))

    def _deltas(self, use: LoraUse) -> list[tuple[Tensor, Delta]]:
        """Each parameter that this LoRA changes, with the change. A file that does not fit as a whole is refused."""
        file = read_lora(use)
        placed = PlacedLora(file, self._index)
        if placed.unplaced and self._loader is not None:
            placed = PlacedLora(in_diffusers_names(file, self._loader, self._index), self._index)
        if not placed.has_a_match:
            raise file.refusal("fits no layer of this model")
        for name in placed.unplaced:
            if self._skipped is None or not re.search(self._skipped, name):
                raise file.refusal(f"fits only in part: there is no place for {brief(name, 200)}")
        if placed.unplaced:
            skipped = f"{len(placed.unplaced)} tensors, such as {brief(placed.unplaced[0], 200)}"
            log.warning("the LoRA %s has layers that this model lacks; skipping %s", brief(use.name), skipped)
        deltas = [(parameter, delta) for network, parameter, delta in placed.deltas() if _is_targeted(network, use)]
        if not deltas:
            raise file.refusal(f"fits no layer of {use.target}")
        return deltas


def _is_targeted(network: str, use: LoraUse) -> bool:
    """A target chooses between the experts. An encoder's part always applies."""
    return use.target in ("all", network) or not network.startswith("transformer")


def _with_deltas(deltas: list[Delta], original: Tensor) -> Tensor:
    """Summed in float32, and rounded once."""
    total = original.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for delta in deltas:
        delta.add_to(total)
    return total.to(original.dtype)
