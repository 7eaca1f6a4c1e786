"""TAEHV's decoder: a small, lossy stand-in for the Wan VAE's. Activations are [T, B, H, W, C]."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from worldsvc.diffusion.vae import convolution
from worldsvc.diffusion.vae.layers import History
from worldsvc.diffusion.vae.model import FRAMES_PER_LATENT, VaeCache
from worldsvc.slices import Slices, finish

_BLOCKS = 3  # In each stage.
_GROWTH = (1, 2, 2)  # How many frames each stage makes of one.
_SOFT_LIMIT = 3  # Of the latents.
_TENSORS_HELD = 4  # Of the last stage's output size: two of them, and a convolution's workspace.


@dataclass(frozen=True)
class TaehvConfig:
    z_dim: int
    patch_size: int
    is_super: bool = False  # The larger decoder, `taew2_2_super`.

    @property
    def widths(self) -> tuple[int, ...]:
        """Of each stage, and of the last one's output."""
        return (512, 256, 128, 64) if self.is_super else (256, 128, 64, 64)

    @property
    def spatial_scale(self) -> int:
        return self.patch_size << len(_GROWTH)

    def cache_elements(self, height: int, width: int) -> int:
        """Each block keeps its newest input. Each stage has four times the pixels of the one before."""
        latent_pixels = height * width // self.spatial_scale**2
        return _BLOCKS * latent_pixels * sum(channels * 4**stage for stage, channels in enumerate(self.widths[:-1]))

    def activation_elements(self, height: int, width: int) -> int:
        """The most numbers that decoding video of this size holds at once, besides the cache."""
        return _TENSORS_HELD * FRAMES_PER_LATENT * height * width // self.patch_size**2 * self.widths[-1]

    def stored_name(self, name: str) -> str:
        """A parameter's name in the released files, which number the layers in one sequence."""
        numbers = {"conv_in": 0 if self.is_super else 1, "conv_out": 22}
        for stage in range(len(_GROWTH)):
            first = 1 + 7 * stage if self.is_super else 3 + 6 * stage
            numbers |= {f"stages.{stage}.blocks.{block}": first + block for block in range(_BLOCKS)}
            numbers[f"stages.{stage}.upsample"] = first + (3 if self.is_super else 5)
            numbers[f"stages.{stage}.grow"] = first + (6 if self.is_super else 4)
        return re.sub("|".join(numbers), lambda layer: f"decoder.{numbers[layer[0]]}", name)


class Conv(nn.Conv2d):
    """Of each frame alone. It keeps the size."""

    def __init__(self, width: int, out_width: int, kernel: int = 3, bias: bool = True, groups: int = 1) -> None:
        super().__init__(width, out_width, kernel, padding=kernel // 2, bias=bias, groups=groups)

    def forward(self, input: Tensor) -> Tensor:
        return convolution.spatial(input, self.weight, self.bias, padding=self.kernel_size[0] // 2, groups=self.groups)


class MemoryBlock(nn.Module):
    """A residual block that reads each frame together with the one before it."""

    def __init__(self, width: int, is_super: bool) -> None:
        super().__init__()
        self._ends_with_relu = not is_super
        relu = nn.ReLU(inplace=True)
        if is_super:
            depthwise = Conv(2 * width, 2 * width, 7, bias=False, groups=2 * width)
            self.conv = nn.Sequential(depthwise, Conv(2 * width, 4 * width, 1), relu, Conv(4 * width, width, 1, False))
        else:
            self.conv = nn.Sequential(Conv(2 * width, width), relu, Conv(width, width), relu, Conv(width, width))

    def forward(self, x: Tensor, history: History) -> Tensor:
        past = torch.zeros_like(x[:1]) if history.starts_stream else history.take()
        history.append(x[-1:].clone())  # A view would keep the other frames alive.
        before = torch.cat([past, x[:-1]])
        result: Tensor = self.conv(torch.cat([x, before], dim=-1)).add_(x)
        return result.relu_() if self._ends_with_relu else result


class Grow(nn.Module):
    """Makes `factor` frames of each."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self._width = width
        self.conv = Conv(width, factor * width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        frames: Tensor = self.conv(x).unflatten(-1, (-1, self._width))
        return frames.movedim(-2, 1).flatten(0, 1)


class Stage(nn.Module):
    """Memory blocks, and then twice the height and width, and `growth` times the frames."""

    def __init__(self, width: int, out_width: int, growth: int, is_super: bool) -> None:
        super().__init__()
        self._is_super = is_super
        self.blocks = nn.ModuleList(MemoryBlock(width, is_super) for _ in range(_BLOCKS))
        self.upsample = Conv(width, 4 * out_width) if is_super else Conv(width, out_width, bias=False)
        self.grow = Grow(out_width if is_super else width, growth)

    def forward(self, x: Tensor, history: History) -> Slices[Tensor]:
        for block in self.blocks:
            x = block(x, history)
        yield
        if self._is_super:
            grown: Tensor = self.grow(_pixel_shuffle(self.upsample(x).relu_(), 2))
            return grown
        # The original grows after doubling the pixels. That gives the same, for four times the work.
        return convolution.doubled(self.grow(x), self.upsample.weight, None)


class Taehv(nn.Module):
    """It decodes as `WanVae` does, from the same latents and into as many frames. The video has its own dtype."""

    decoder_memory = 8  # So many latent frames alone decide the cache.

    def __init__(self, config: TaehvConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        self.conv_in = Conv(config.z_dim, widths[0], 1, False) if config.is_super else Conv(config.z_dim, widths[0])
        stages = zip(pairwise(widths), _GROWTH, strict=True)
        self.stages = nn.ModuleList(Stage(*pair, growth, config.is_super) for pair, growth in stages)
        self.conv_out = Conv(widths[-1], 3 * config.patch_size**2)

    @staticmethod
    @functools.cache
    def frame_flops(config: TaehvConfig, height: int, width: int) -> int:
        """The operations that decode one latent frame, for video of this size."""
        size = (side // config.spatial_scale for side in (height, width))
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            finish(Taehv(config).decode(torch.empty(1, config.z_dim, 1, *size)))
        return int(counter.get_total_flops())

    def decode(
        self, latents: Tensor, cache: VaeCache = (), on_frames: Callable[[Tensor], None] | None = None
    ) -> Slices[tuple[Tensor, VaeCache]]:
        """The next video frames of a stream, and the cache that continues it.

        `on_frames` is given the video of each latent frame but the last, as soon as that is decoded.
        """
        history = History(cache)
        video = yield from self._decode_onward(latents, history, on_frames)
        return video, list(history.cache)

    def start_decoding(self) -> Callable[[Tensor], Slices[Tensor]]:
        """A `decode` that keeps its own cache."""
        return partial(self._decode_onward, history=History(()))

    def _decode_onward(
        self, latents: Tensor, history: History, on_frames: Callable[[Tensor], None] | None = None
    ) -> Slices[Tensor]:
        """One latent frame at a time, so that how a stream is cut into calls does not even change the rounding."""
        chunks = []
        for latent in latents.permute(2, 0, 3, 4, 1).split(1):
            chunks.append((yield from self._decode_frame(latent, history)))
            if on_frames is not None and len(chunks) < latents.shape[2]:
                on_frames(chunks[-1])
        return torch.cat(chunks, dim=2)

    def _decode_frame(self, latent: Tensor, history: History) -> Slices[Tensor]:
        x = latent.to(self.conv_in.weight.dtype).contiguous()
        if self.config.is_super:
            x = self.conv_in(x)
        else:
            limited = _SOFT_LIMIT * torch.tanh(x / _SOFT_LIMIT)
            x = self.conv_in(limited).relu_()
        for stage in self.stages:
            x = yield from stage(x, history)
        pixels = _pixel_shuffle(self.conv_out(x if self.config.is_super else x.relu_()), self.config.patch_size)
        if history.starts_stream:  # A stream's first latent frame stands for one video frame.
            pixels = pixels[-1:]
            history.starts_stream = False
        return (2 * pixels.clamp(0, 1) - 1).permute(1, 4, 0, 2, 3)


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    return functional.pixel_shuffle(x.movedim(-1, -3), factor).movedim(-3, -1).contiguous()
