"""The decoders that a model has, and what the most demanding of them needs."""

from dataclasses import dataclass

import torch

from worldsvc.sdk import bad_input
from worldsvc.sdk.wan import Taehv, TaehvConfig, VaeConfig, WanVae


@dataclass(frozen=True)
class DecoderConfig:
    """Sizes are counts of tensor elements, for video of that height and width."""

    names: tuple[str, ...]  # The first is the default.
    vae: VaeConfig
    taehv: TaehvConfig | None = None

    def choose(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names:
            remedy = "a server that is started with --option decoder=wan,taehv has both"
            raise bad_input("decoder", f"expected {' or '.join(self.names)}; {remedy}")
        return asked or self.names[0]

    def outline_taehv(self) -> Taehv | None:
        with torch.device("meta"):
            return None if self.taehv is None else Taehv(self.taehv)

    @property
    def most_kept_frames(self) -> int:
        """The most latent frames that a session keeps to rebuild its cache from, which it does when it skips them."""
        wan = self.vae.decoder_memory(exact_taps=False) if "wan" in self.names else 0
        return 1 + max(wan, 0 if self.taehv is None else Taehv.decoder_memory)

    def cache_elements(self, height: int, width: int) -> int:
        wan = WanVae.cache_elements(self.vae, height, width)[1] if "wan" in self.names else 0
        return max(wan, 0 if self.taehv is None else self.taehv.cache_elements(height, width))

    def activation_elements(self, height: int, width: int) -> int:
        wan = self.vae.activation_elements(height, width) if "wan" in self.names else 0
        return max(wan, 0 if self.taehv is None else self.taehv.activation_elements(height, width))

    def frame_flops(self, height: int, width: int) -> int:
        """The operations with which the default one decodes a latent frame."""
        if self.taehv is None or self.names[0] == "wan":
            return WanVae.frame_flops(self.vae, height, width)[1]
        return Taehv.frame_flops(self.taehv, height, width)
