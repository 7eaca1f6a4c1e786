"""Finding and loading TAEHV's weights. The files have no configuration, and their shapes give the sizes."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Self

import torch
from torch import nn

from worldsvc.diffusion.vae.taehv import Taehv, TaehvConfig
from worldsvc.diffusion.weights.checkpoint import CheckpointFile
from worldsvc.diffusion.weights.loading import Stored
from worldsvc.protocol.errors import StartupError
from worldsvc.repository import Repository

# By the channels of the latents: the name of the release that decodes them, and its sizes.
_RELEASES = {16: ("taew2_1", TaehvConfig(16, patch_size=1)), 48: ("taew2_2", TaehvConfig(48, patch_size=2))}
_SUFFIXES = (".safetensors", ".pth", ".pt")
# These have the same tensors as the right files, so only their names tell them apart.
_TAKES_UNNORMALISED_LATENTS = re.compile(r"light[\W_]?tae")
_OF_ANOTHER_MODEL = re.compile(r"taehv|taecvx|taeos|taeltx")


class TaehvFile(CheckpointFile):
    """TAEHV for latents of `z_dim` channels. Only its decoder is read."""

    HUB_ID = "lightx2v/Autoencoders"  # A third party's copies. The author publishes on GitHub alone.

    def __init__(self, repository: Repository, name: str, z_dim: int) -> None:
        super().__init__(repository, name)
        self._release, self._released = _release_for(z_dim)
        self._refuse_look_alikes()

    @classmethod
    def find(cls, location: str, z_dim: int) -> Self:
        """`location` is a file, a folder or hub id that has the release under its own name, or `OWNER/REPO/FILE`."""
        path = Path(os.path.expanduser(location))  # noqa: PTH111  Path.expanduser raises for an unknown ~user.
        if path.is_file():
            return cls(Repository(path.parent), path.name, z_dim)
        if path.suffix in _SUFFIXES:
            owner, _, rest = location.partition("/")
            repository, _, name = rest.partition("/")
            if not name or owner in ("", "~") or Path(owner).exists():
                raise StartupError(f"there is no file {location}")
            return cls(Repository(f"{owner}/{repository}"), name, z_dim)
        place = Repository(location)
        release, _ = _release_for(z_dim)
        names = f"{release}.safetensors", f"safetensors/{release}.safetensors", f"{release}.pth"
        return cls(place, next(filter(place.on_disk, names), None) or next(filter(place.has, names), names[0]), z_dim)

    def config(self) -> TaehvConfig:
        if not (weights := self.weights()):
            return replace(self._released, is_super="super" in self.name)
        is_super = "decoder.0.weight" in weights
        first = "decoder.0.weight" if is_super else "decoder.1.weight"
        if not {first, "decoder.22.weight"} <= weights.keys():
            raise StartupError(f"{self.name} does not hold TAEHV's decoder; use {self._release}")
        config = TaehvConfig(weights.shape(first)[1], math.isqrt(weights.shape("decoder.22.weight")[0] // 3), is_super)
        if replace(config, is_super=False) != self._released:
            made_for = f"latents of {config.z_dim} channels and {config.spatial_scale} pixels a side"
            raise StartupError(f"{self.name} decodes {made_for}, which this model does not make; use {self._release}")
        return config

    def load_into(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """On a GPU, float16 takes the place of bfloat16, whose rounding would move pixels by five levels."""
        assert isinstance(network, Taehv)
        self.fetch()
        weights = self.weights()
        for name, parameter in network.named_parameters():
            stored_name = network.config.stored_name(name)
            if ".grow." in name and stored_name in weights:
                weights[stored_name] = _last_rows(weights[stored_name], len(parameter))
        if device.type == "cuda" and dtype == torch.bfloat16:
            dtype = torch.float16
        encoder = [name for name in weights if name.startswith("encoder.")]
        weights.load_strictly(network, device, dtype, network.config.stored_name, ignored=encoder)
        for parameter in network.parameters():
            if parameter.ndim == 4:  # In the activations' order, so that no convolution converts them.
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def _refuse_look_alikes(self) -> None:
        stem = PurePosixPath(self.name).stem.casefold()
        if _TAKES_UNNORMALISED_LATENTS.search(stem):
            cause = "LightX2V's retrained decoder, which takes latents on another scale"
        elif _OF_ANOTHER_MODEL.search(stem) and "taew2" not in stem:
            cause = "a decoder for another model's latents"
        else:
            return
        raise StartupError(f"{self.name} has the name of {cause}; use {self._release}, under its own name")


def _release_for(z_dim: int) -> tuple[str, TaehvConfig]:
    if z_dim not in _RELEASES:
        raise StartupError(f"TAEHV decodes only Wan's latents, of 16 or 48 channels; this model's have {z_dim}")
    return _RELEASES[z_dim]


def _last_rows(stored: Stored, rows: int) -> Stored:
    """A file may hold a grow for more frames than are made. The original then uses its last rows."""
    shape = (min(rows, stored.shape[0]), *stored.shape[1:])
    return replace(stored, shape=shape, read=lambda device: stored.read(device)[-rows:])
