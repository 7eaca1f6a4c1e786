"""Pictures as people send them.

A large picture is converted in strips. So it is copied less, and no call into Pillow holds the GIL for long.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from worldsvc.media.scaling import Target, scale

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
_STRIP_PIXELS = 1 << 18
_MAX_INSPECTED_BYTES = 4 << 20  # Even the header of a longer file can take seconds to read.
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    data: bytes, max_pixels: int = MAX_PIXELS, keep_alpha: bool = False, must_be_still: bool = False
) -> NDArray[np.uint8]:
    """An image file as upright RGB [H, W, 3], with transparency laid over white or kept as a fourth channel.

    Raises ValueError with the reason.
    """
    return to_array(load_image(data, max_pixels, keep_alpha, must_be_still))


def load_image(
    data: bytes, max_pixels: int = MAX_PIXELS, keep_alpha: bool = False, must_be_still: bool = False
) -> Image.Image:
    """As `decode_image`, but the pixels stay with Pillow."""
    with _reading_errors():
        image = _open(data)
        if image.width * image.height > max_pixels:  # Known from the header, before any pixel is decoded.
            raise ValueError(f"{image.width}x{image.height} is more than the {max_pixels} pixels allowed")
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):  # A guess would often give black.
            raise ValueError("the image holds floats or 32-bit integers, whose scale is not known")
        # A phone's JPEG may carry further pictures, such as a depth map.
        if must_be_still and image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError("the file holds several frames; send each as a file of its own")
        image.load()
        # Pillow's `exif_transpose` also rewrites the other tags, and fails on those that cameras mistype.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        image = _in_srgb(image)
        image.info = {key: value for key, value in image.info.items() if key == "transparency"}
        image = image.convert("RGBA") if keep_alpha and image.has_transparency_data else _as_rgb(image)
        if isinstance(orientation, int) and orientation in _TURNS:
            return image.transpose(_TURNS[orientation])
        return image


def pixels_in_file(data: bytes) -> int:
    """How many pixels decoding may take, judged from the header. 0 if the file will be refused at once."""
    if len(data) > _MAX_INSPECTED_BYTES:
        return MAX_PIXELS
    try:
        with _reading_errors():
            width, height = _open(data).size
    except ValueError:
        return 0
    return max(width * height, len(data) // 3)  # A small picture in a long file is slow too.


def write_image(path: Path, form: str, pixels: NDArray[np.uint8], quality: int) -> None:
    options = {
        "png": {},
        "jpeg": {"quality": quality},
        "webp": {"quality": quality, "lossless": quality == 100, "exact": True},
    }
    Image.fromarray(pixels).save(path, form, **options[form])


def from_array(pixels: NDArray[np.uint8]) -> Image.Image:
    """Grey [H, W, 1], RGB [H, W, 3] or RGBA [H, W, 4] in RGB, as a file of that mode would be read."""
    height, width, channels = pixels.shape
    rgb = Image.new("RGB", (width, height), None)
    for top, bottom in _strips(rgb):
        strip = pixels[top:bottom, :, 0] if channels == 1 else pixels[top:bottom]
        rgb.paste(_strip_as_rgb(Image.fromarray(strip)), (0, top))
    return rgb


def to_array(image: Image.Image, shrink_to: Target | None = None) -> NDArray[np.uint8]:
    """[H, W, 3 or 4]. An image with more pixels than `shrink_to` is scaled to it. A smaller one is not blown up."""
    if shrink_to is not None and shrink_to.is_smaller_than(image.height, image.width):
        image = scale(image, shrink_to)
    pixels = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    for top, bottom in _strips(image):
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return pixels


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


@contextlib.contextmanager
def _reading_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ValueError("the bytes are not a JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or HEIC image") from error
    except (
        OSError,
        SyntaxError,
        EOFError,
        TypeError,
        RuntimeError,
        struct.error,
        Image.DecompressionBombError,
    ) as error:
        raise ValueError(f"the image cannot be decoded: {error}") from error


def _strips(image: Image.Image) -> list[tuple[int, int]]:
    """Each one's first row, and the row after its last."""
    rows = max(_STRIP_PIXELS // image.width, 1)
    return [(top, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _in_srgb(image: Image.Image) -> Image.Image:
    """Models were trained on sRGB. Like a viewer, this skips a profile that is damaged or for other channels."""
    profile = image.info.get("icc_profile")
    if not profile or image.mode.startswith("I"):
        return image
    mode = "RGBA" if image.has_transparency_data else "RGB"
    given_mode = image.mode if image.mode in ("L", "CMYK") and mode == "RGB" else mode
    transform = _to_srgb(profile, given_mode, mode)
    if transform is None:
        return image
    converted = Image.new(mode, image.size, None)
    for top, bottom in _strips(image):
        converted.paste(transform.apply(image.crop((0, top, image.width, bottom)).convert(given_mode)), (0, top))
    return converted


@functools.lru_cache(maxsize=4)  # A camera sends one profile with every frame, and building takes the most time.
def _to_srgb(profile: bytes, given_mode: str, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb = ImageCms.createProfile("sRGB")
    try:  # Threads may share a transform that has no cache of its own.
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, given_mode, mode, flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb = Image.new("RGB", image.size, None)
    for top, bottom in _strips(image):
        rgb.paste(_strip_as_rgb(image.crop((0, top, image.width, bottom))), (0, top))
    return rgb


def _strip_as_rgb(strip: Image.Image) -> Image.Image:
    if strip.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        strip = Image.fromarray(np.rint(np.asarray(strip) / 257).clip(0, 255).astype(np.uint8))
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip.convert("RGB")
