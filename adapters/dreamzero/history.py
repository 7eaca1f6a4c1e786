"""A session's camera frames, and the two ways to encode them into latent frames."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from worldsvc.adapters.dreamzero import observation
from worldsvc.adapters.dreamzero.config import BLOCK, DreamZeroConfig
from worldsvc.adapters.dreamzero.state import EpisodeState
from worldsvc.adapters.encoder_stream import encoder_cache
from worldsvc.sdk import Slices, Values, bad_input
from worldsvc.sdk.wan import FRAMES_PER_LATENT, WanVae


class History(ABC):
    buffered: int  # How many views of each camera a session keeps.

    def __init__(self, vae: WanVae, config: DreamZeroConfig) -> None:
        self._vae = vae
        self._config = config

    def receive(self, state: EpisodeState, inputs: Values) -> Tensor:
        """Buffer the cameras' frames. Returns this call's canvases [T, 3, H, W], each with all the cameras' views."""
        count = self._canvas_count([len(inputs.get(camera, ())) for camera in self._config.robot.cameras])
        views = {}
        for camera in self._config.robot.cameras:
            parts = [state.camera_frames[camera]] if camera in state.camera_frames else []
            if camera in inputs:
                parts.append(observation.prepare_views(inputs[camera][-count:], self._config))
            if not parts:
                height, width = self._config.resolution
                raise bad_input(
                    camera, f"never sent in this session; expected uint8 RGB of shape [{height}, {width}, 3]"
                )
            views[camera] = observation.newest(torch.cat(parts), count)
        state.camera_frames = {camera: observation.newest(each, self.buffered) for camera, each in views.items()}
        return observation.stitch(views, self._config)

    def as_video(self, canvases: Tensor) -> Tensor:
        weight = self._vae.quant_conv.weight
        return observation.as_video(canvases, self._config, weight.device, weight.dtype)

    @abstractmethod
    def restart(self, state: EpisodeState, anchor: Tensor, cache: Sequence[Tensor]) -> None:
        """Start over at an episode's or a prompt's first frame, given its latent and its encoder cache."""

    @abstractmethod
    def push(self, state: EpisodeState, canvases: Tensor, inputs: Values) -> Slices[None]:
        """Take the canvases of a call that does not start over."""

    @abstractmethod
    def observed(self, state: EpisodeState, canvases: Tensor) -> Slices[Tensor]:
        """The two latent frames to commit, in a call that is not the first of its window."""

    @abstractmethod
    def _canvas_count(self, frames_by_camera: list[int]) -> int:
        """How many canvases a call has, given how many frames each camera sent."""


class ReferenceHistory(History):
    """As the authors' server does: each call encodes its newest four frames from scratch."""

    buffered = 4

    def restart(self, state: EpisodeState, anchor: Tensor, cache: Sequence[Tensor]) -> None:
        """No encoder runs between calls."""

    def push(self, state: EpisodeState, canvases: Tensor, inputs: Values) -> Slices[None]:
        yield from ()

    def observed(self, state: EpisodeState, canvases: Tensor) -> Slices[Tensor]:
        stretched = canvases[[0, 0, 0, 1, 1, 2, 2, 3, 3]]  # The VAE takes one frame, and then groups of four.
        latents, _ = yield from self._vae.encode(self.as_video(stretched))
        return latents[:, :, 1:]

    def _canvas_count(self, frames_by_camera: list[int]) -> int:
        return self.buffered


class StreamingHistory(History):
    """A streaming encoder takes every frame, four at a time. A call commits its newest two latent frames."""

    buffered = 1

    def restart(self, state: EpisodeState, anchor: Tensor, cache: Sequence[Tensor]) -> None:
        state.vae_enc_feat_map = list(cache)
        state.vae_encoder_out = anchor
        state.pending_frames = ()

    def push(self, state: EpisodeState, canvases: Tensor, inputs: Values) -> Slices[None]:
        if not any(camera in inputs for camera in self._config.robot.cameras):
            return
        for canvas in canvases:
            state.pending_frames = (*state.pending_frames, canvas.clone())
            if len(state.pending_frames) == FRAMES_PER_LATENT:
                video = self.as_video(torch.stack(state.pending_frames))
                latent, cache = yield from self._vae.encode(video, encoder_cache(state))
                state.vae_enc_feat_map = list(cache)
                state.pending_frames = ()
                state.append_vae_encoder_chunk(latent)

    def observed(self, state: EpisodeState, canvases: Tensor) -> Slices[Tensor]:
        yield from ()
        ring = state.vae_encoder_out
        assert ring is not None, "the first call puts a frame into the ring"
        return ring.expand(-1, -1, BLOCK, -1, -1)  # A single entry serves twice.

    def _canvas_count(self, frames_by_camera: list[int]) -> int:
        return max(1, *frames_by_camera)
