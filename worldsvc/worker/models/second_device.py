"""Copies of the decoders on another device. It keeps no session state: a cache goes there and back with each chunk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from worldsvc.diffusion import acceleration
from worldsvc.diffusion.vae import VaeCache, WanVae
from worldsvc.diffusion.vae.taehv import Taehv
from worldsvc.protocol.errors import StartupError
from worldsvc.slices import Slices, finish
from worldsvc.state import device_bytes
from worldsvc.worker.models.loading import LoadedModel

_Decoder: TypeAlias = WanVae | Taehv
_Decoded: TypeAlias = Slices[tuple[Tensor, VaeCache]]


class SecondDevice:
    """It replaces each decoder's `decode`, so adapters need no change."""

    def __init__(self, device: torch.device, compiles: bool) -> None:
        self.device = device
        self._compiles = compiles
        self._twins: dict[_Decoder, str] = {}  # Each with its model's name.
        self._is_in_use = False

    @property
    def weight_bytes(self) -> int:
        return sum(device_bytes([[*twin.parameters(), *twin.buffers()] for twin in self._twins]).values())

    def add(self, loaded: LoadedModel) -> None:
        """Before the warm-up ends, because the copies are compiled as the originals are."""
        for network in list(loaded.model.networks.modules()):
            if isinstance(network, _Decoder):
                try:
                    twin = self._copy(network)
                    self._warm_up(twin, loaded)
                except torch.OutOfMemoryError as error:
                    raise StartupError(f"--decode-on {self.device}: it has too little free memory to decode") from error
                self._twins[twin] = loaded.description.name
                vars(network)["decode"] = partial(self._decode, network.decode, twin)

    def remove(self, model: str) -> None:
        self._twins = {twin: name for twin, name in self._twins.items() if name != model}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A `decode` that is called inside the block runs on this device, to its end."""
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = False

    def _decode(
        self, at_home: Callable[..., _Decoded], twin: _Decoder, latents: Tensor, cache: VaeCache = (), **options: Any
    ) -> _Decoded:
        if not self._is_in_use:
            return (yield from at_home(latents, cache, **options))
        home = latents.device
        video, newer = yield from twin.decode(
            latents.to(self.device), [each.to(self.device) for each in cache], **options
        )
        return video.to(home), [each.to(home) for each in newer]

    def _copy(self, network: _Decoder) -> _Decoder:
        """Built anew, because a deep copy would keep the compiled methods of the original."""
        with torch.device("meta"):
            twin = WanVae(network.config) if isinstance(network, WanVae) else Taehv(network.config)
        twin.load_state_dict({name: each.to(self.device) for name, each in network.state_dict().items()}, assign=True)
        twin.to(self.device).eval().requires_grad_(False)
        if self._compiles:
            acceleration.compile_pieces(twin)
        return twin

    def _warm_up(self, twin: _Decoder, loaded: LoadedModel) -> None:
        """A stream's first latent frame and a later one, at each mode's size."""
        modes = loaded.description.modes.values()
        dtype = next(twin.parameters()).dtype
        for height, width, _ in {mode.outputs["frames"].shape for mode in modes if "frames" in mode.outputs}:
            scale = twin.config.spatial_scale
            shape = 1, twin.config.z_dim, 2, height // scale, width // scale
            finish(twin.decode(torch.zeros(shape, device=self.device, dtype=dtype)))
