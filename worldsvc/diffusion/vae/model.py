"""The Wan VAE as two streams, an encoder and a decoder, whose caches belong to the caller."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from worldsvc.diffusion.vae import convolution, layers
from worldsvc.diffusion.vae.config import VaeConfig
from worldsvc.diffusion.vae.layers import CausalConv, Convolved, History, ResidualUnit
from worldsvc.slices import Slices, finish

FRAMES_PER_LATENT = 4

# The newest input frames of each causal layer. Empty starts a stream; after that the shapes never change.
VaeCache: TypeAlias = Sequence[Tensor]
_OnFrames: TypeAlias = Callable[[Tensor], None]


class Stage(nn.Module):
    """Residual units at one resolution, then the change to the next."""

    def __init__(
        self,
        widths: tuple[int, int],
        units: int,
        resample: nn.Module | None,
        shortcut: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> None:
        super().__init__()
        self.units = nn.ModuleList(ResidualUnit(widths[min(index, 1)], widths[1]) for index in range(units))
        self.resample = resample
        self.shortcut = shortcut

    def forward(self, x: Tensor, history: History) -> Slices[Tensor]:
        hidden = x
        for unit in self.units:
            hidden = unit(hidden, history)
            yield
        if self.resample is not None:
            hidden = self.resample(hidden, history)
            yield
        return hidden if self.shortcut is None else hidden + self.shortcut(x, hidden)


class Middle(nn.ModuleList):
    def __init__(self, width: int) -> None:
        super().__init__([ResidualUnit(width, width), layers.FrameAttention(width), ResidualUnit(width, width)])

    def forward(self, x: Tensor, history: History) -> Slices[Tensor]:
        for layer in self:
            x = layer(x, history)
            yield
        return x


class Coder(nn.Module):
    """An encoder or a decoder. The middle block follows an encoder's stages, and precedes a decoder's."""

    def __init__(self, channels: tuple[int, int], widths: list[int], stages: list[Stage], encodes: bool) -> None:
        super().__init__()
        self.conv_in = CausalConv(channels[0], widths[0])
        self.stages = nn.ModuleList(stages)
        self.middle = Middle(widths[-1] if encodes else widths[0])
        self.norm_out = layers.Norm(widths[-1])
        self.conv_out = CausalConv(widths[-1], channels[1])
        self._body = [*stages, self.middle] if encodes else [self.middle, *stages]

    def forward(self, x: Tensor, history: History) -> Slices[Tensor]:
        x = self.conv_in.stream(x, history)
        for part in self._body:
            x = yield from part(x, history)
        result = self.conv_out.stream_activated(self.norm_out, Convolved(x), history).biased()
        history.starts_stream = False
        return result


def _encoder(config: VaeConfig) -> Coder:
    widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    stages = []
    for index, halves_time in enumerate((*config.halves_time, False)):
        is_last = index == len(config.halves_time)
        resample = None if is_last else layers.Downsample(widths[index + 1], halves_time)
        shortcut = partial(layers.average_down, time_factor=1 + halves_time) if config.is_residual else None
        stages.append(Stage((widths[index], widths[index + 1]), config.num_res_blocks, resample, shortcut))
    return Coder((3 * config.patch_size**2, 2 * config.z_dim), widths, stages, encodes=True)


def _decoder(config: VaeConfig) -> Coder:
    widths = [config.decoder_base_dim * factor for factor in (config.dim_mult[-1], *reversed(config.dim_mult))]
    stages = []
    width = widths[0]
    units = config.num_res_blocks + 1
    for out_width, doubles_time in zip(widths[1:-1], reversed(config.halves_time), strict=True):
        next_width = out_width if config.is_residual else out_width // 2
        shortcut = partial(layers.duplicate_up, time_factor=1 + doubles_time) if config.is_residual else None
        stages.append(Stage((width, out_width), units, layers.Upsample(out_width, next_width, doubles_time), shortcut))
        width = next_width
    stages.append(Stage((width, widths[-1]), units, None, None))
    return Coder((config.z_dim, 3 * config.patch_size**2), widths, stages, encodes=False)


class WanVae(nn.Module):
    """Video is [B, 3, T, H, W] in [-1, 1]. Latents are [B, z_dim, F, h, w], normalised as the transformer takes them.

    A stream's first latent frame stands for one video frame, and each later one for four. How a stream is cut into
    calls does not change its result. A cache is never written: each call returns the next one.
    """

    CACHE_BATCH_AXIS = 1  # Of each tensor in a cache.

    def __init__(self, config: VaeConfig, encodes_in_float32: bool = False) -> None:
        super().__init__()
        self.config = config
        self._encodes_in_float32 = encodes_in_float32
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)
        self.quant_conv = layers.Pointwise(2 * config.z_dim, 2 * config.z_dim)
        self.post_quant_conv = layers.Pointwise(config.z_dim, config.z_dim)
        self.mean = nn.Buffer(torch.tensor(config.latents_mean, device="cpu"), persistent=False)
        self.std = nn.Buffer(torch.tensor(config.latents_std, device="cpu"), persistent=False)

    @staticmethod
    @functools.cache
    def cache_elements(config: VaeConfig, height: int, width: int) -> tuple[int, int]:
        """How many numbers the encoder's and the decoder's cache hold, for video of this size."""
        _, _, encoder_cache, decoder_cache = _after_a_first_frame(config, height, width)
        return sum(map(Tensor.numel, encoder_cache)), sum(map(Tensor.numel, decoder_cache))

    @staticmethod
    @functools.cache
    def frame_flops(config: VaeConfig, height: int, width: int) -> tuple[int, int]:
        """The operations that encode and that decode one latent frame in mid-stream, for video of this size."""
        vae, latent, encoder_cache, decoder_cache = _after_a_first_frame(config, height, width)
        with torch.device("meta"), torch.no_grad():
            with FlopCounterMode(display=False) as encoding:
                finish(vae.encode(torch.empty(1, 3, FRAMES_PER_LATENT, height, width), encoder_cache))
            with FlopCounterMode(display=False) as decoding:
                finish(vae.decode(latent, decoder_cache))
        return encoding.get_total_flops(), decoding.get_total_flops()

    @property
    def decoder_memory(self) -> int:
        """After so many latent frames, the decoder's cache is the same, bit for bit, whatever it held before them."""
        return self.config.decoder_memory(exact_taps=not convolution.may_use_winograd(self.post_quant_conv.weight))

    def float32_parameters(self, dtype: torch.dtype) -> list[Tensor]:
        return [*self.encoder.parameters(), *self.quant_conv.parameters()] if self._encodes_in_float32 else []

    def encode(self, video: Tensor, cache: VaeCache = ()) -> Slices[tuple[Tensor, VaeCache]]:
        """The posterior's mean, for 1 + 4n frames that start a stream or 4n that continue one."""
        single = 0 if cache else 1
        groups, left_over = divmod(video.shape[2] - single, FRAMES_PER_LATENT)
        if left_over or single + groups < 1:
            raise ValueError(f"a stream takes 1 frame and then groups of 4; got {video.shape[2]} frames")
        history = History(cache)
        latents = []
        for chunk in video.split([1] * single + [FRAMES_PER_LATENT] * groups, dim=2):
            hidden = yield from self.encoder(self._patchify(chunk), history)
            latents.append(self.quant_conv(hidden)[..., : self.config.z_dim])
        normalised = ((torch.cat(latents) - self.mean) / self.std).to(video.dtype)
        return normalised.permute(1, 4, 0, 2, 3).contiguous(), list(history.cache)

    def extend_with_grey(
        self, encoded: Tensor, cache: VaeCache, frames: int, total: int
    ) -> Slices[tuple[Tensor, tuple[Tensor, ...]]]:
        """Continue the encoding of an image with grey video, until `encoded` has `frames` latent frames.

        This is the condition of an image-to-video model, which is `total` frames long. Making it in parts lets the
        first chunk come sooner. Once it is complete, the cache that is returned is empty.
        """
        missing = min(frames, total) - encoded.shape[2]
        if missing > 0:
            size = (side * self.config.spatial_scale for side in encoded.shape[3:])
            grey = encoded.new_zeros(()).expand(1, 3, FRAMES_PER_LATENT * missing, *size)
            latents, cache = yield from self.encode(grey, cache)
            encoded = torch.cat([encoded, latents], dim=2)
        return encoded, () if encoded.shape[2] == total else tuple(cache)

    @staticmethod
    def with_image_mask(encoded: Tensor, starts_with_image: bool) -> Tensor:
        """Put four mask channels in front of a part of that condition. They are 1 in the image's own frame."""
        mask = encoded.new_zeros(len(encoded), FRAMES_PER_LATENT, *encoded.shape[2:])
        if starts_with_image:
            mask[:, :, 0] = 1
        return torch.cat([mask, encoded], dim=1)

    def decode(
        self, latents: Tensor, cache: VaeCache = (), clamp: bool = True, on_frames: _OnFrames | None = None
    ) -> Slices[tuple[Tensor, VaeCache]]:
        """The next video frames of a stream, and the cache that continues it.

        `on_frames` is given the video of each latent frame but the last, as soon as that is decoded.
        """
        history = History(cache)
        video = yield from self.decode_onward(latents, history, clamp, on_frames)
        return video, list(history.cache)

    def start_decoding(self) -> Callable[[Tensor], Slices[Tensor]]:
        """A `decode` that keeps its own cache. It needs memory for one cache in place of two, and cannot be undone."""
        return partial(self.decode_onward, history=History(()))

    def decode_onward(
        self, latents: Tensor, history: History, clamp: bool = True, on_frames: _OnFrames | None = None
    ) -> Slices[Tensor]:
        """Decode, and advance `history` in place."""
        raw = torch.addcmul(self.mean, latents.permute(2, 0, 3, 4, 1), self.std).to(latents.dtype)
        chunks = []
        for frame in raw.split(1):
            chunks.append((yield from self.decoder(self.post_quant_conv(frame), history)))
            if on_frames is not None and len(chunks) < len(raw):
                on_frames(self._unpatchify(chunks[-1]))
        video = self._unpatchify(torch.cat(chunks))
        return video.clamp(-1, 1) if clamp else video

    def use_channels_last(self) -> None:
        """Store the kernels in the activations' order, so that cuDNN converts nothing. It does not help on a CPU."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                order = torch.channels_last if isinstance(module, nn.Conv2d) else torch.channels_last_3d
                module.weight.data = module.weight.data.contiguous(memory_format=order)

    def _patchify(self, video: Tensor) -> Tensor:
        batch, _, frames, height, width = video.shape
        size = self.config.patch_size
        patches = video.reshape(batch, 3, frames, height // size, size, width // size, size)
        return patches.permute(2, 0, 3, 5, 1, 6, 4).flatten(4).contiguous()

    def _unpatchify(self, patches: Tensor) -> Tensor:
        frames, batch, rows, columns, _ = patches.shape
        size = self.config.patch_size
        video = patches.reshape(frames, batch, rows, columns, 3, size, size).permute(1, 4, 0, 2, 6, 3, 5)
        return video.reshape(batch, 3, frames, rows * size, columns * size)


def _after_a_first_frame(config: VaeConfig, height: int, width: int) -> tuple[WanVae, Tensor, VaeCache, VaeCache]:
    """A VAE on the meta device, with that frame's latent, and the encoder's and the decoder's cache."""
    with torch.device("meta"), torch.no_grad():
        vae = WanVae(config).to("meta")
        latent, encoder_cache = finish(vae.encode(torch.empty(1, 3, 1, height, width)))
        _, decoder_cache = finish(vae.decode(latent))
    return vae, latent, encoder_cache, decoder_cache
