"""The VAE's convolutions, each in the form that is fastest where it runs.

Activations are [T, B, H, W, C]: channels last, as both oneDNN and cuDNN prefer, and time first, so that any run of
frames is contiguous. In float32 on a CPU, exact rearrangements save operations. Elsewhere the plain form is used.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Winograd's F(2,3) and F(4,3), by the number of frames they yield: the input, kernel and output transforms.
_WINOGRAD = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
# Which of a 3-tap kernel's taps meet the same pixel once every pixel has been doubled.
_DOUBLED_TAPS = [[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]


def spatial(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 1, groups: int = 1
) -> Tensor:
    """Convolve each frame of `x` with a kernel [out, in, h, w]."""
    if _is_cpu_float32(x) and torch.backends.mkldnn.is_available():
        # `conv2d` picks another kernel for one small image, so batching would change the rounding.
        images = torch.mkldnn_convolution(_as_images(x), weight, bias, [padding] * 2, [stride] * 2, [1, 1], groups)
        return _as_frames(images, x)
    return _as_frames(functional.conv2d(_as_images(x), weight, bias, stride, padding, groups=groups), x)


def causal(frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with a kernel [out, in, 3, h, w]. The first two `frames` are history, and yield no output."""
    count = len(frames) - 2
    padding = weight.shape[-1] // 2
    if not _is_cpu_float32(frames):
        video = functional.conv3d(frames.permute(1, 4, 0, 2, 3), weight, bias, padding=(0, padding, padding))
        return video.permute(2, 0, 3, 4, 1)
    if count in _WINOGRAD and padding:
        return _winograd(frames, weight, bias)
    result = spatial(frames[2:], weight[:, :, 2], bias, padding=padding)
    for tap in (0, 1):
        result = result + spatial(frames[tap : tap + count], weight[:, :, tap], padding=padding)
    return result


def doubled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Nearest-neighbour doubling of each frame, then a 3x3 convolution."""
    if not _is_cpu_float32(x):
        images = functional.interpolate(_as_images(x), scale_factor=2.0, mode="nearest")
        return _as_frames(functional.conv2d(images, weight, bias, padding=1), x)
    # Each output pixel meets only 2x2 distinct inputs: 4 products in place of 9.
    taps = x.new_tensor(_DOUBLED_TAPS)
    kernel = (taps @ weight @ taps.T).transpose(0, 1)
    return _as_frames(functional.conv_transpose2d(_as_images(x), kernel, bias, stride=2, padding=1), x)


def may_use_winograd(like: Tensor) -> bool:
    return _is_cpu_float32(like)


def _winograd(frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Winograd along time only: n frames from n + 2 image convolutions in place of 3n."""
    to_input, to_kernel, to_output = (frames.new_tensor(matrix) for matrix in _WINOGRAD[len(frames) - 2])
    inputs = torch.tensordot(to_input, frames, dims=1).split(1)
    kernels = torch.tensordot(to_kernel, weight.permute(2, 0, 3, 4, 1), dims=1).permute(0, 1, 4, 2, 3)
    # The second product enters every output frame once, so it can carry the bias.
    products = [
        spatial(part, kernel, bias if index == 1 else None)
        for index, (part, kernel) in enumerate(zip(inputs, kernels, strict=True))
    ]
    result: Tensor = torch.tensordot(to_output, torch.cat(products), dims=1)
    return result


def _is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _as_images(x: Tensor) -> Tensor:
    return x.flatten(0, 1).permute(0, 3, 1, 2)


def _as_frames(images: Tensor, like: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(*like.shape[:2], *images.shape[2:], -1)
