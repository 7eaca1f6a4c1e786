"""Keeping weights on the host or on disk, and bringing them to the device as they are needed.

An offloaded parameter keeps its device and dtype, but has no elements. A hook fills it just before its layer runs, so
a model's code needs no changes.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from worldsvc.diffusion.transfers import Pinned
from worldsvc.diffusion.weights import movable
from worldsvc.protocol.errors import StartupError

_ACTIVE: ContextVar["Offload | None"] = ContextVar("offload", default=None)


@dataclass(eq=False)
class OffloadedWeight:
    """Where a parameter's value is kept. `change`, such as a LoRA, applies to each fetched copy, not the original."""

    fetch: Callable[[], Tensor]  # To the device.
    owner: "Offload"
    shape: torch.Size  # The parameter itself is empty.
    change: Callable[[Tensor], Tensor] | None = None


@dataclass(eq=False)
class _Group:
    """Weights that are fetched and released together."""

    component: list["_Group"]  # All groups of the same network, in the order of use.
    parameters: list[Tensor] = field(default_factory=list)


def active() -> "Offload | None":
    """The offload that loaders must register networks with, inside `Offload.loading`."""
    return _ACTIVE.get()


def offloaded(parameter: Tensor) -> OffloadedWeight | None:
    return getattr(parameter, "offloaded", None)


class Offload:
    """`mode` is `components`, `text-encoder` or `layers`. With a `folder`, weights are kept on disk, not in RAM."""

    def __init__(self, mode: str, prefetch: int, device: torch.device, folder: Path | None) -> None:
        self._mode = mode
        self._prefetch = prefetch
        self._device = device
        self._file = None if folder is None else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  It stays open.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._fetcher = ThreadPoolExecutor(1, "offload")
        self._fetched: dict[_Group, Future[list[Tensor]]] = {}
        self._current: _Group | None = None
        self._sizes: dict[Tensor, int] = {}
        self._components: list[list[_Group]] = []

    @property
    def peak_bytes(self) -> int:
        """The most offloaded bytes that are on the device at once."""
        sizes = ([self._group_bytes(group) for group in component] for component in self._components)
        return movable.peak_fetched_bytes(sizes, self._mode, self._prefetch)

    @property
    def held_bytes(self) -> int:
        """The offloaded bytes that are on the device now, or on their way there. Any thread may ask."""
        return sum(map(self._group_bytes, list(self._fetched)))

    @contextmanager
    def loading(self) -> Iterator[Self]:
        token = _ACTIVE.set(self)
        try:
            yield self
        finally:
            _ACTIVE.reset(token)

    def register(self, network: nn.Module) -> set[Tensor]:
        """Install the hooks, and return the parameters to offload. The caller must pass each to `store`."""
        group_of: dict[Tensor, _Group] = {}
        for module, layer_groups in movable.components(network, self._mode):
            component: list[_Group] = []
            self._components.append(component)
            for layers in layer_groups:
                group = _Group(component)
                component.append(group)
                for layer in layers:
                    if layer.weight not in group_of:  # A tied weight stays in the group of its first layer.
                        group_of[layer.weight] = group
                        group.parameters.append(layer.weight)
                    layer.register_forward_pre_hook(partial(self._before_layer, group_of[layer.weight]))
            if movable.is_encoder(module):  # An encoder is not needed again soon.
                module.register_forward_hook(lambda *_: self.release())
        return set(group_of)

    def store(self, parameter: Tensor, value: Tensor) -> None:
        """Keep `value`, a host tensor, as the parameter's weight, and empty the parameter."""
        self._sizes[parameter] = value.nbytes
        parameter.data = parameter.new_empty(0)
        if self._file is None:
            copy_to = value.clone().to if self._stream is None else Pinned(value).send
            fetch = partial(copy_to, self._device)
            parameter.__dict__["offloaded"] = OffloadedWeight(fetch, self, value.shape)
            return
        read = partial(self._read, self._file.fileno(), self._file.tell(), value.shape, value.dtype)
        try:
            self._file.write(value.detach().contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise StartupError(
                f"--offload-to disk: the state folder cannot take the weights: {error.strerror}"
            ) from error
        parameter.__dict__["offloaded"] = OffloadedWeight(read, self, value.shape)

    def forget(self, network: nn.Module) -> None:
        """So that its weights can be freed. What they take of the file stays."""
        self.release()
        gone = set(network.parameters())
        self._components = [each for each in self._components if gone.isdisjoint(each[0].parameters)]
        self._sizes = {parameter: size for parameter, size in self._sizes.items() if parameter not in gone}

    def release(self, kept: list[_Group] | None = None) -> None:
        """Free the device's copies of all groups but `kept`."""
        if self._stream is not None:  # Kernels may still be reading these weights.
            torch.cuda.current_stream(self._device).synchronize()
        self._current = None
        for group in self._fetched.keys() - set(kept or ()):
            self._fetched.pop(group).cancel()
            for parameter in group.parameters:
                parameter.data = parameter.new_empty(0)

    def _group_bytes(self, group: _Group) -> int:
        return sum(self._sizes[parameter] for parameter in group.parameters)

    def _before_layer(self, group: _Group, *_: object) -> None:
        if group is self._current:
            return
        index = group.component.index(group)
        wanted = group.component[index:] + group.component[:index]  # The next pass starts at the first group.
        if self._mode != "components":
            wanted = wanted[: 1 + self._prefetch]
        self.release(kept=wanted)
        for each in wanted:
            if each not in self._fetched:
                self._fetched[each] = self._fetcher.submit(self._fetch, each)
        try:
            values = self._fetched[group].result()
        except Exception:
            self.release()
            raise
        for parameter, value in zip(group.parameters, values, strict=True):
            parameter.data = value
        self._current = group

    def _fetch(self, group: _Group) -> list[Tensor]:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            values = []
            for weight in filter(None, map(offloaded, group.parameters)):
                value = weight.fetch()
                values.append(value if weight.change is None else weight.change(value))
        if self._stream is not None:
            self._stream.synchronize()
        return values

    def _read(self, descriptor: int, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Read rather than mmap: mapped pages would stay resident for as long as the kernel likes."""
        value = torch.empty(shape, dtype=dtype, pin_memory=self._stream is not None)
        rest = value.view(torch.uint8).view(-1).numpy().data
        while rest.nbytes:
            if not (count := os.preadv(descriptor, [rest], offset)):
                raise OSError("the file of offloaded weights is cut short")
            rest = rest[count:]
            offset += count
        return value.to(self._device, non_blocking=True)
