"""Scaling a picture in the way that a model was trained with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_NEAR_CUBIC = (1.25, -2.25, 0, 1)  # The two pieces of the cubic kernel with a = -0.75.
_FAR_CUBIC = (-0.75, 3.75, -6, 3)


@dataclass(frozen=True)
class Target:
    """The size that a model wants its pictures in, and how it scales them."""

    height: int
    width: int
    scaling: str

    def is_smaller_than(self, height: int, width: int) -> bool:
        return self.height * self.width < height * width


def fit(image: NDArray[np.uint8], height: int, width: int, scaling: str = "lanczos") -> NDArray[np.uint8]:
    """Scale an image [H, W, 3] to cover the size, and crop the rest around its centre.

    `bilinear` is for models that were trained on a crop to whole pixels and then torchvision's `Resize`.
    `stretch` and `stretch_bilinear` crop nothing, and so change the proportions.
    """
    if image.shape[:2] == (height, width):
        return image
    return np.asarray(scale(Image.fromarray(image), Target(height, width, scaling)))


def resize_bicubic(image: NDArray[Any], height: int, width: int) -> NDArray[np.float32]:
    """As torch's `interpolate` does: with no crop, no antialiasing, and values that are neither rounded nor clipped."""
    for size in (height, width):
        centres = (np.arange(size) + 0.5) * len(image) / size - 0.5
        taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
        distances = np.abs(centres - taps)
        weights = np.where(distances <= 1, np.polyval(_NEAR_CUBIC, distances), np.polyval(_FAR_CUBIC, distances))
        rows = image.take(taps, axis=0, mode="clip")
        image = np.einsum("ty,tyxc->xyc", weights.astype(np.float32), rows)  # Transposed, so the other axis comes next.
    return np.ascontiguousarray(image, np.float32)


def scale(image: Image.Image, target: Target) -> Image.Image:
    width = target.width
    height = target.height
    if target.scaling == "stretch":
        return image.resize((width, height), Image.Resampling.LANCZOS)
    if target.scaling == "stretch_bilinear":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if target.scaling == "lanczos":
        return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    kept = min(image.width, image.height * width // height), min(image.height, image.width * height // width)
    left, top = ((whole - max(part, 2)) / 2 for whole, part in zip(image.size, kept, strict=True))
    left = max(left, 0)
    top = max(top, 0)
    cropped = image.crop((left, top, image.width - left, image.height - top))
    return cropped.resize((width, height), Image.Resampling.BILINEAR)
