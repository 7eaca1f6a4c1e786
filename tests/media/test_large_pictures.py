"""Converting in strips and shrinking early give the pixels that converting the whole picture gives."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.videos import as_file
from worldsvc.media.frames import as_frames
from worldsvc.media.images import decode_image
from worldsvc.media.scaling import fit
from worldsvc.protocol.description import Field
from worldsvc.protocol.errors import ServiceError
from worldsvc.server.validation import pixels_to_convert, validate

HEIGHT = 501  # Two strips, of unequal heights.
WIDTH = 703
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)
RGBA = Image.fromarray(NOISE)
RGB = RGBA.convert("RGB")
PIXELS = np.asarray(RGB)
BMP = as_file(RGB, "BMP")
FILES = {
    **{mode: lambda mode=mode: as_file(RGBA.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "a palette with a clear colour": lambda: as_file(RGB.convert("P"), "GIF", transparency=40),
    "RGB with a clear colour": lambda: as_file(RGB, transparency=RGB.getpixel((5, 500))),
    "CMYK": lambda: as_file(RGB.convert("CMYK"), "JPEG"),
    "WebP": lambda: as_file(RGBA, "WEBP", method=0),
    "a turned TIFF": lambda: as_file(RGB, "TIFF", exif=turned(6)),
    **{f"orientation {n}": lambda n=n: as_file(RGB, "JPEG", exif=turned(n)) for n in range(1, 10)},
}
FORMS = {
    "a file": BMP,
    "a row of bytes": np.frombuffer(BMP, np.uint8),
    "a column of bytes": np.frombuffer(BMP, np.uint8)[:, None],
    "a list of files": [BMP, BMP],
    "an array": PIXELS,
    "a list of arrays": [PIXELS, PIXELS[::-1]],
    "a list of rows": list(PIXELS),
    "channels first": PIXELS.transpose(2, 0, 1),
    "grey": PIXELS[..., 0],
    "floats": PIXELS.astype(np.float32),
}


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def over_white(image):
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")))[..., :3]


def frames_field(**settings):
    return {"x": Field(kind="frames", shape=(32, 48, 3), any_size=True, **settings)}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_what_pillow_makes_of_the_whole(name):
    file = FILES[name]()
    np.testing.assert_array_equal(decode_image(file), over_white(ImageOps.exif_transpose(Image.open(io.BytesIO(file)))))


def test_an_array_with_alpha_is_what_pillow_makes_of_the_whole():
    np.testing.assert_array_equal(as_frames(NOISE, None)[0], over_white(RGBA))


@pytest.mark.parametrize("scaling", ["lanczos", "bilinear"])
@pytest.mark.parametrize("form", FORMS)
def test_prescaled_frames_are_those_that_an_adapter_would_scale(form, scaling):
    whole = validate({"x": FORMS[form]}, frames_field())["x"]
    assert whole.shape[1:] == (HEIGHT, WIDTH, 3)
    prescaled = validate({"x": FORMS[form]}, frames_field(prescale=True, scaling=scaling))["x"]
    np.testing.assert_array_equal(prescaled, [fit(frame, 32, 48, scaling) for frame in whole])


def test_prescaling_blows_no_frames_up_and_hides_no_mix_of_sizes():
    fields = frames_field(prescale=True)
    assert validate({"x": np.zeros((100, 8, 8, 3), np.uint8)}, fields)["x"].shape == (100, 8, 8, 3)
    with pytest.raises(ServiceError, match="of one size"):
        validate({"x": [PIXELS, PIXELS[1:]]}, fields)


@pytest.mark.parametrize("form", FORMS)
def test_the_work_is_known_before_it_is_done(form):
    frames = len(validate({"x": FORMS[form]}, frames_field())["x"])
    counted = sum(pixels_to_convert({"x": FORMS[form]}, frames_field(prescale=True)))
    assert frames * HEIGHT * WIDTH <= counted <= 5 * frames * HEIGHT * WIDTH


def test_frames_that_pass_as_they_are_count_for_nothing():
    assert sum(pixels_to_convert({"x": PIXELS}, frames_field())) == 0
