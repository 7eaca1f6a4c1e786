"""A job's start image is scaled in the server only where the model then sees the same pixels."""

import numpy as np
import pytest
import torch

from testkit.dreamzero import CHECKPOINT
from testkit.releases import write_matrix_game, write_self_forcing
from tests.support.videos import as_file, photo
from worldsvc.engine.jobs.intake import decode_images, prepare_video
from worldsvc.protocol.videos import VideoParameters
from worldsvc.sdk import Description, Timing, Video, VideoOffer, Workspace
from worldsvc.worker.models.discovery import find_adapters

PHOTO = photo(333, 500)
FILES = [as_file(PHOTO)]


def tiny_wan(folder):
    from testkit.running_cases import saved_pipeline  # Slow to import.

    saved_pipeline("wan-ti2v", folder)
    return folder / "wan-ti2v"


@pytest.mark.parametrize(
    ("write", "fields"),
    [
        pytest.param(lambda _: "tabletop", {}, id="tabletop"),
        pytest.param(lambda _: CHECKPOINT, {}, id="dreamzero"),
        pytest.param(lambda folder: write_self_forcing(folder, "self_forcing"), {"size": "48x32"}, id="self_forcing"),
        pytest.param(lambda folder: write_matrix_game(folder, "universal"), {"size": "48x32"}, id="matrix_game"),
        pytest.param(tiny_wan, {"size": "64x32", "num_inference_steps": 2}, id="wan", marks=pytest.mark.slow),
    ],
)
def test_the_video_is_the_one_that_the_whole_image_gives(tmp_path, write, fields):
    (adapter,) = find_adapters([str(write(tmp_path / "model"))], {})
    model = adapter.load(torch.device("cpu"), torch.float32, Workspace())
    description = adapter.describe()
    request = prepare_video(VideoParameters(prompt="red", num_frames=5, **fields), description, FILES, "image")
    (prescaled,) = decode_images(FILES, request, description)
    assert prescaled.shape == (request.height, request.width, 3)

    def video(image):
        return [part.tensor for part in model.generate(request, image, 0, Timing()) if isinstance(part, Video)]

    torch.testing.assert_close(video(prescaled), video(np.asarray(PHOTO)), rtol=0, atol=0)


def test_a_model_that_does_not_ask_for_it_gets_the_whole_image():
    description = Description(
        name="outside", family="outside", modes={}, fps=1, video=VideoOffer(size=(16, 16), frames=1, image="required")
    )
    request = prepare_video(VideoParameters(prompt="red"), description, FILES, "image")
    np.testing.assert_array_equal(decode_images(FILES, request, description), [np.asarray(PHOTO)])
