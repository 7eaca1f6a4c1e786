"""A photo gives the colours that a viewer shows."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.videos import as_file, frames_of, photo
from worldsvc.media.encoding import load_codecs
from worldsvc.media.images import decode_image

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The XYZ of Display P3's primaries, adapted to D50.
P3_PRIMARIES = {
    b"rXYZ": (0.5151, 0.2412, -0.0011),
    b"gXYZ": (0.2920, 0.6922, 0.0419),
    b"bXYZ": (0.1571, 0.0666, 0.7841),
}
IN_P3 = (90, 180, 100)
IN_SRGB = (41, 183, 90)
LOSSLESS = {
    "PNG": {},
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "HEIF": {"quality": -1, "chroma": 444},
}


@pytest.fixture(autouse=True, scope="module")
def codecs():
    load_codecs()


def display_p3():
    """It has sRGB's curves and white, with other primaries."""
    profile = bytearray(SRGB)
    for tag, primary in P3_PRIMARIES.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * each) for each in primary))
    return bytes(profile)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_display_p3_becomes_srgb(kind):
    file = as_file(Image.new("RGB", (64, 64), IN_P3), kind, icc_profile=display_p3(), **LOSSLESS[kind])
    assert np.abs(decode_image(file).astype(int) - IN_SRGB).max() <= (1 if kind == "PNG" else 4)


def test_transparency_and_a_palette_keep_working_with_a_profile():
    picture = Image.new("RGBA", (2, 1), (*IN_P3, 255))
    picture.putpixel((1, 0), (0, 0, 0, 0))
    for each in (picture, picture.quantize()):
        file = as_file(each, icc_profile=display_p3())
        np.testing.assert_allclose(decode_image(file)[0], [IN_SRGB, (255, 255, 255)], atol=1)
        assert decode_image(file, keep_alpha=True)[0, :, 3].tolist() == [255, 0]


@pytest.mark.parametrize(("mode", "profile"), [("RGB", SRGB), ("RGB", b"damaged"), ("L", SRGB)], ids=range(3))
def test_srgb_and_a_profile_that_cannot_apply_change_nothing(mode, profile):
    picture = photo().convert(mode)
    np.testing.assert_array_equal(decode_image(as_file(picture, icc_profile=profile)), picture.convert("RGB"))


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_turned_photo_is_turned_once_and_a_cut_file_is_refused(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = as_file(photo(), kind, exif=exif.tobytes(), **LOSSLESS[kind])
    assert np.abs(decode_image(file).astype(int) - np.rot90(np.asarray(photo()), -1)).max() <= 4
    with pytest.raises(ValueError, match=r"cannot be decoded|are not a|end of file"):
        decode_image(file[: len(file) // 2])


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_the_server_takes_them(server, kind):
    file = as_file(photo(), kind, icc_profile=display_p3(), **LOSSLESS[kind])
    request = {"model": "tabletop", "prompt": "red", "num_frames": 5, "seed": 1}
    same = as_file(Image.fromarray(decode_image(file)))
    np.testing.assert_array_equal(frames_of(server, file, **request), frames_of(server, same, **request))
