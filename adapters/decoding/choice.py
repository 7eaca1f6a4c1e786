"""The decoders that an adapter's options ask for, and TAEHV's file."""

from typing import Annotated, Literal, Protocol

import pydantic
import torch

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.adapters.decoding.stream import Decoders
from worldsvc.adapters.fields import COMMA_SEPARATED
from worldsvc.sdk import CheckpointFile, Field, VideoOffer
from worldsvc.sdk.wan import Taehv, TaehvFile, VaeConfig, WanVae

_Names = Annotated[tuple[Literal["wan", "taehv"], ...], COMMA_SEPARATED]


class HasDecoders(Protocol):
    vae: WanVae
    taehv: Taehv | None


class DecoderOptions(pydantic.BaseModel, frozen=True):
    """Both are left out of a dump, and so of the fingerprint. `DecoderChoice.fingerprint` adds what matters."""

    decoder: _Names = pydantic.Field(default=("wan",), min_length=1, exclude=True)  # The first is the default.
    taehv: str | None = pydantic.Field(default=None, exclude=True)  # Naming its weights also loads it.


class DecoderChoice:
    def __init__(self, options: DecoderOptions, z_dim: int) -> None:
        implied = ["taehv"] if options.taehv else []
        self._names = tuple(dict.fromkeys([*options.decoder, *implied]))
        self._default = self._names[0]
        self._file = TaehvFile.find(options.taehv or TaehvFile.HUB_ID, z_dim) if "taehv" in self._names else None

    def field(self) -> Field:
        """The start input `decoder`."""
        return Field(kind="text", about=" or ".join(self._names), default=self._default)

    def add_to(self, offer: VideoOffer) -> VideoOffer:
        where = "sampling" if len(self._names) > 1 else "fixed"
        return offer.model_copy(update={where: getattr(offer, where) | {"decoder": self._default}})

    def fingerprint(self) -> str:
        """Only the default counts, so stored sessions go on when a second decoder is added."""
        if self._file is None or self._default == "wan":
            return ""
        return f"/taehv/{CheckpointFile.fingerprint([self._file])}"

    def fetch(self) -> None:
        """Call this first, so that a wrong file is refused before gigabytes have been loaded."""
        if self._file is not None:
            self._file.fetch()
            self._file.config()

    def config(self, vae: VaeConfig) -> DecoderConfig:
        return DecoderConfig(self._names, vae, None if self._file is None else self._file.config())

    def load_beside(self, networks: HasDecoders, device: torch.device, dtype: torch.dtype) -> Decoders:
        """Add TAEHV to networks that have their VAE, if it is asked for."""
        config = self.config(networks.vae.config)
        networks.taehv = config.outline_taehv()
        if self._file is not None and networks.taehv is not None:
            self._file.load_into(networks.taehv, device, dtype)
        return Decoders(config, networks.vae, networks.taehv)
