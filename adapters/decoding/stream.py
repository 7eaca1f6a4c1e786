"""Decoding a session's latents, with the decoder that it chose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldsvc.adapters.decoding.config import DecoderConfig
from worldsvc.sdk import Item, SessionView, Slices
from worldsvc.sdk.wan import Taehv, WanVae, batched


class DecoderState(SessionView):
    """The cache may lag behind: it has yet to meet the last `undecoded` of `decoder_latents`."""

    decoder: Item[str] = Item(lambda: "wan")  # Sessions from before there was a choice have none.
    vae_decoder_cache: Item[tuple[Tensor, ...]] = Item(tuple)
    decoder_latents: Item[tuple[Tensor, ...]] = Item(tuple)  # The newest frames, each [1, C, 1, h, w].
    undecoded: Item[int] = Item(int)

    @property
    def is_decoding(self) -> bool:
        """Whether the next latents continue a video."""
        return bool(self.vae_decoder_cache or self.undecoded)

    def end_video(self) -> None:
        self.vae_decoder_cache = ()
        self.decoder_latents = ()
        self.undecoded = 0


def without_taehv_cache(items: dict[str, Any]) -> dict[str, Any]:
    """For a snapshot. The latents that TAEHV's sessions keep are a fortieth of its cache, and rebuild it exactly."""
    if items.get("decoder") != "taehv":
        return items
    return items | {"vae_decoder_cache": (), "undecoded": len(items.get("decoder_latents", ()))}


class Decoders:
    """With `batches`, several sessions may be decoded at once. That pays only for a small model."""

    def __init__(self, config: DecoderConfig, vae: WanVae, taehv: Taehv | None = None, batches: bool = False) -> None:
        self._batches = batches
        self.config = config
        self._vae = vae
        self._taehv = taehv

    def network(self, name: str | None) -> WanVae | Taehv:
        """None is the default one. Raises `ServiceError` for one that the model does not have."""
        is_taehv = self.config.choose(name) == "taehv"
        return self._taehv if is_taehv and self._taehv is not None else self._vae

    def decode(
        self, state: DecoderState, latents: Tensor, on_frames: Callable[[Tensor], None] | None = None
    ) -> Slices[Tensor]:
        """The session's next video frames."""
        yield from self._catch_up(state)
        video = yield from self._advance(state, latents, on_frames)
        _keep(state, latents, undecoded=0)
        return video

    def skip(self, state: DecoderState, latents: Tensor) -> None:
        """Decode nothing now. The next frames that are asked for are the same as if these had been decoded.

        The cache depends only on the newest latents. Once those are all skipped ones, it is dropped.
        """
        enough = self.frames_to_settle(state)
        frames = [frame.clone() for frame in latents.split(1, dim=2)]
        state.undecoded = min(state.undecoded + len(frames), enough)
        state.decoder_latents = _newest((*state.decoder_latents, *frames), max(_kept_frames(state), state.undecoded))
        if state.undecoded == enough:
            state.vae_decoder_cache = ()

    def frames_to_settle(self, state: DecoderState) -> int:
        """So many latent frames give the same cache, whatever came before them."""
        # One more than the decoder remembers, because with an empty cache it treats a frame as a stream's first.
        return self.network(state.decoder).decoder_memory + 1

    def defer(self, state: DecoderState, latents: Tensor) -> Slices[None]:
        """Leave these latents for `decode_deferred`. If that is not called, their frames are passed over."""
        yield from self._catch_up(state)
        _keep(state, latents, undecoded=latents.shape[2])

    def decode_deferred(self, state: DecoderState, frames: int) -> Slices[Tensor]:
        """The video of the last so many latent frames. From its first pause on, the next ones may be deferred."""
        waiting = _take_undecoded(state)
        for latent in waiting[:-frames]:
            yield from self._advance(state, latent)
        return (yield from self._advance(state, torch.cat(waiting[-frames:], dim=2)))

    def warm_up(self, height: int, width: int) -> Slices[None]:
        """Run the decoders that the warm-up's sessions do not choose: a stream's first frame, and a later one."""
        vae = self.config.vae
        latents = self._vae.post_quant_conv.weight.new_zeros(
            1, vae.z_dim, 2, height // vae.spatial_scale, width // vae.spatial_scale
        )
        for name in self.config.names[1:]:
            yield from self.network(name).decode(latents)

    def _catch_up(self, state: DecoderState) -> Slices[None]:
        for latent in _take_undecoded(state):
            yield from self._advance(state, latent)

    def _advance(
        self, state: DecoderState, latents: Tensor, on_frames: Callable[[Tensor], None] | None = None
    ) -> Slices[Tensor]:
        network = self.network(state.decoder)
        if self._batches:
            axes = 0, WanVae.CACHE_BATCH_AXIS
            video, cache = yield from batched(network.decode, axes, axes, latents, state.vae_decoder_cache)
        else:
            video, cache = yield from network.decode(latents, state.vae_decoder_cache, on_frames=on_frames)
        state.vae_decoder_cache = tuple(cache)
        return video


def _take_undecoded(state: DecoderState) -> tuple[Tensor, ...]:
    waiting = _newest(state.decoder_latents, state.undecoded)
    state.undecoded = 0
    state.decoder_latents = _newest(state.decoder_latents, _kept_frames(state))
    return waiting


def _keep(state: DecoderState, latents: Tensor, undecoded: int) -> None:
    count = _kept_frames(state) + undecoded
    frames = [frame.clone() for frame in _newest(latents.split(1, dim=2), count)]
    state.decoder_latents = _newest((*state.decoder_latents, *frames), count)
    state.undecoded = undecoded


def _kept_frames(state: DecoderState) -> int:
    return Taehv.decoder_memory if state.decoder == "taehv" else 0


def _newest(tensors: tuple[Tensor, ...], count: int) -> tuple[Tensor, ...]:
    return tensors[max(len(tensors) - count, 0) :]
