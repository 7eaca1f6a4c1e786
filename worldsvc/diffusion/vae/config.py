"""The sizes of a Wan VAE, and those of the two released ones."""

import math
from dataclasses import dataclass

from pydantic import BaseModel, PositiveInt

from worldsvc.diffusion.vae import names
from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.parsing import parse

# How many tensors of four full-size frames the largest stage holds at once, rounded up: its input, a unit's input, and
# a convolution's input with its history and its result. Wan 2.2 also holds a shortcut around the stage.
_TENSORS_HELD = 7
_TENSORS_HELD_WITH_SHORTCUT = 10


@dataclass(frozen=True)
class VaeConfig:
    """A Wan VAE's layout, and the statistics that its latents are normalised with."""

    base_dim: int
    decoder_base_dim: int
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    halves_time: tuple[bool, ...] = (False, True, True)  # For each encoder stage but the last.
    is_residual: bool = False  # The 2.2 layout: a shortcut around each stage.
    patch_size: int = 1

    @staticmethod
    def from_diffusers(settings: object) -> "VaeConfig":
        """From the content of a `vae/config.json`."""
        return parse(_DiffusersConfig, settings, "vae/config.json").resolve()

    @property
    def z_dim(self) -> int:
        return len(self.latents_mean)

    @property
    def spatial_scale(self) -> int:
        return self.patch_size << len(self.halves_time)

    def activation_elements(self, height: int, width: int) -> int:
        """The most numbers that encoding or decoding video of this size holds at once, besides the caches."""
        pixels = 4 * height * width // self.patch_size**2
        channels = max(self.base_dim, self.decoder_base_dim)
        tensors = _TENSORS_HELD_WITH_SHORTCUT if self.is_residual else _TENSORS_HELD
        return tensors * pixels * channels

    @property
    def receptive_field(self) -> int:
        """How many video frames back the encoder sees. Each causal convolution adds two of its own input frames."""
        frames = 2
        stride = 1
        for halves_time in (*self.halves_time, False):
            convolutions = 2 * self.num_res_blocks + halves_time
            frames += 2 * stride * convolutions
            stride <<= halves_time
        return frames + 2 * stride * 5  # The middle block has four convolutions, and the head one.

    def decoder_memory(self, exact_taps: bool) -> int:
        """After so many latent frames, the decoder's cache no longer depends on what it held before them.

        Each causal convolution remembers two of its own input frames. Without `exact_taps`, as with Winograd's
        transform, their rounding reaches every frame of the next latent frame.
        """
        convolutions = 2 * (self.num_res_blocks + 1)
        by_stage = [5 + convolutions, *[convolutions] * len(self.halves_time)]  # The first and the middle block's too.
        by_stage[-1] += 1
        latents = 0.0
        frames_per_latent = 1
        for count, doubles_time in zip(by_stage, (*reversed(self.halves_time), False), strict=True):
            each = 2 / frames_per_latent
            latents += (count + doubles_time) * (each if exact_taps else max(each, 1))
            frames_per_latent <<= doubles_time
        return math.ceil(latents)

    @property
    def encoder_reach(self) -> int:
        """The first release's name for `receptive_field`."""
        return self.receptive_field

    def native_name(self, name: str) -> str:
        """A parameter's name in Wan's own files."""
        return names.native_name(name, self)

    def diffusers_name(self, name: str) -> str:
        """A parameter's name in diffusers' files."""
        return names.diffusers_name(name, self)


# The released VAE files do not hold their latent statistics.
# fmt: off
_MEAN_21 = (
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
    -0.1922, -0.9497, 0.2503, -0.2921,
)
_STD_21 = (
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
    1.6382, 1.1253, 2.8251, 1.916,
)
_MEAN_22 = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)
_STD_22 = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)
# fmt: on

WAN_21 = VaeConfig(96, 96, _MEAN_21, _STD_21)
WAN_22 = VaeConfig(160, 256, _MEAN_22, _STD_22, is_residual=True, patch_size=2)


class _DiffusersConfig(BaseModel):
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt = 16
    dim_mult: tuple[PositiveInt, ...] = WAN_21.dim_mult
    num_res_blocks: PositiveInt = 2
    attn_scales: tuple[()] = ()
    temperal_downsample: tuple[bool, ...] = WAN_21.halves_time
    latents_mean: tuple[float, ...] = WAN_21.latents_mean
    latents_std: tuple[float, ...] = WAN_21.latents_std
    is_residual: bool = False
    patch_size: PositiveInt | None = None

    def resolve(self) -> VaeConfig:
        halves_time = self.temperal_downsample
        if len(halves_time) != len(self.dim_mult) - 1 or sum(halves_time) != 2:
            raise StartupError("vae/config.json: temperal_downsample must halve time twice, with an entry a stage")
        if not self.z_dim == len(self.latents_mean) == len(self.latents_std):
            raise StartupError("vae/config.json: latents_mean and latents_std must have z_dim entries")
        return VaeConfig(
            decoder_base_dim=self.decoder_base_dim or self.base_dim,
            halves_time=halves_time,
            patch_size=self.patch_size or 1,
            **self.model_dump(
                include={"base_dim", "dim_mult", "num_res_blocks", "latents_mean", "latents_std", "is_residual"}
            ),
        )
