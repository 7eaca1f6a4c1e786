"""Images, edits and audio: formats, bad input, the command line, and life beside sessions."""

import base64
import io
import json
import shutil
import sys

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

from testkit.running_cases import saved_pipeline
from tests.support.servers import until, worldsvc
from tests.support.videos import as_file, photo
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.client import Client
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.protocol.errors import StartupError
from worldsvc.worker.models.discovery import find_adapters

QUICK = {"prompt": "a fox", "size": "64x48", "num_inference_steps": 2, "seed": 1}
SOUND = {"input": "rain", "audio_length": 1, "num_inference_steps": 2, "seed": 1}
PHOTO = as_file(photo(96, 64))


def opened(entry):
    return Image.open(io.BytesIO(base64.b64decode(entry["b64_json"])))


def generate(studio, **fields):
    return studio.http.post("/v1/images/generations", json=QUICK | fields).raise_for_status().json()


def test_formats_and_urls(studio):
    from openai import OpenAI

    (png,), (webp,), (jpeg,) = (generate(studio, output_format=form)["data"] for form in ("png", "webp", "jpeg"))
    assert [opened(each).format for each in (png, webp, jpeg)] == ["PNG", "WEBP", "JPEG"]
    np.testing.assert_array_equal(opened(png), opened(webp))
    (small,) = generate(studio, output_format="jpeg", output_compression=10)["data"]
    assert len(small["b64_json"]) < len(jpeg["b64_json"]) / 2
    assert studio.stats()["jobs"] == []
    with OpenAI(base_url=f"{studio.http.base_url}/v1", api_key="none") as client:
        extra = {"seed": 1, "num_inference_steps": 2}
        reply = client.images.generate(prompt="a fox", size="64x48", n=2, response_format="url", extra_body=extra)
        assert list(client.videos.list()) == []
    first, second = (np.asarray(Image.open(io.BytesIO(httpx.get(each.url).content))) for each in reply.data)
    assert np.abs(np.int16(first) - opened(png)).max() <= 1 < np.abs(np.int16(first) - second).max()
    assert httpx.get(reply.data[0].url.replace("images", "videos")).status_code == 404


def test_an_edit_takes_files_or_urls(studio):
    url = "data:image/png;base64," + base64.b64encode(PHOTO).decode()
    replies = [
        studio.http.post("/v1/images/edits", data=QUICK, files=[("image[]", PHOTO)] * 2),
        studio.http.post("/v1/images/edits", data=QUICK, files=[("image", PHOTO)] * 2),
        studio.http.post("/v1/images/edits", data=QUICK | {"url[]": [url] * 2}),
        studio.http.post("/v1/images/edits", json=QUICK | {"images": [{"image_url": url}] * 2}),
        studio.http.post("/v1/images/edits", data=QUICK, files={"image": PHOTO}),
    ]
    *same, other = (each.raise_for_status().json()["data"][0]["b64_json"] for each in replies)
    assert len(set(same)) == 1 and other not in same


@pytest.mark.parametrize("form", ["wav", "flac", "mp3", "opus"])
def test_audio_formats(studio, form):
    import av

    raw = studio.http.post("/v1/audio/generate", json=SOUND | {"response_format": "pcm"}).content
    response = studio.http.post("/v1/audio/generate", json=SOUND | {"response_format": form})
    assert response.headers["content-type"].startswith("audio/")
    with av.open(io.BytesIO(response.content)) as container:
        frames = list(container.decode(audio=0))
    assert sum(frame.samples for frame in frames) / frames[0].sample_rate == pytest.approx(1, abs=0.05)
    if form in ("wav", "flac"):
        assert b"".join(frame.to_ndarray().tobytes() for frame in frames) == raw


@pytest.mark.parametrize(
    ("route", "fields", "files", "name"),
    [
        ("images/edits", QUICK, [], "image"),
        ("images/edits", QUICK, [("image[]", PHOTO)] * 5, "image"),
        ("images/edits", QUICK, [("image[]", PHOTO)] * 40, "image"),
        ("images/edits", QUICK, [("image", b"text")], "image"),
        ("images/edits", QUICK, [("image", as_file(photo(32, 32)))], "image"),
        ("images/edits", QUICK, [("image", PHOTO), ("mask", PHOTO)], "mask"),
        ("images/edits", QUICK | {"model": "flux"}, [("image", PHOTO)], "model"),
        ("images/generations", QUICK | {"model": "stable-audio"}, [], "model"),
        ("images/generations", QUICK | {"prompt": " "}, [], "prompt"),
        ("images/generations", QUICK | {"n": 9}, [], "n"),
        ("images/generations", QUICK | {"size": "9000x16"}, [], "size"),
        ("images/generations", QUICK | {"layers": 2}, [], "layers"),
        ("images/generations", QUICK | {"stream": True}, [], "stream"),
        ("images/generations", QUICK | {"quality": "hd"}, [], "quality"),
        ("videos", {"prompt": "a fox", "model": "flux"}, [], "model"),
        ("videos", {"prompt": "a fox", "model": "tabletop", "enable_teacache": True}, [], "enable_teacache"),
        ("audio/generate", SOUND | {"audio_length": 2.5}, [], "audio_length"),
        ("audio/generate", SOUND | {"audio_length": 0}, [], "audio_length"),
        ("audio/generate", SOUND | {"audio_start": 1.5}, [], "audio_length"),
        ("audio/generate", SOUND | {"speed": 2}, [], "speed"),
        ("audio/generate", SOUND | {"stream_format": "sse"}, [], "stream_format"),
        ("audio/generate", SOUND | {"model": "flux"}, [], "model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_queueing(studio, route, fields, files, name):
    before = studio.stats()["jobs"]
    response = studio.http.post(f"/v1/{route}", **{"data": fields, "files": files} if files else {"json": fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert studio.stats()["jobs"] == before


def test_a_session_steps_while_a_pipeline_runs_and_hanging_up_stops_that(studio):
    def running():
        return [job for job in studio.stats()["jobs"] if job["status"] == "in_progress"]

    long, expected = QUICK | {"size": "1024x1024", "num_inference_steps": 200}, generate(studio)["data"]
    with studio.unanswered("/v1/images/generations", long), Client(studio.url) as client:
        until(running)
        with client.open(image=TabletopEnv().reset(seed=0)[0]["image"]) as session:
            assert session.step(actions=np.zeros((4, 2))).index == 0
        assert running()
    until(lambda: not running())
    assert generate(studio)["data"] == expected


def test_generate_writes_what_the_routes_give(studio, tmp_path):
    def run(model, output, *flags):
        result = worldsvc(
            "generate", studio.folder / model, "--steps", 2, "--seed", 1, "--output", tmp_path / output, *flags
        )
        assert result.returncode == 0, result.stderr

    (tmp_path / "in.png").write_bytes(PHOTO)
    lora = ["--lora-dir", studio.folder / "loras", "--lora", "klein/a:0.5", "--offload", "layers"]
    run("klein", "out.webp", "--prompt", "a fox", "--size", "64x48", "--n", 2, "--image", tmp_path / "in.png", *lora)
    fields = QUICK | {"n": 2, "lora[path]": "klein/a", "lora[scale]": 0.5}
    served = studio.http.post("/v1/images/edits", data=fields, files={"image": PHOTO}).json()["data"]
    for number, entry in enumerate(served):
        np.testing.assert_array_equal(Image.open(tmp_path / f"out-{number}.webp"), opened(entry))
    run("stable-audio", "out.wav", "--prompt", "rain", "--seconds", 1)
    assert (tmp_path / "out.wav").read_bytes() == studio.http.post("/v1/audio/generate", json=SOUND).content
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.png", "out-0.webp", "out-1.webp", "out.wav"]


@pytest.mark.parametrize("name", ["flux", "klein", "stable-audio"])
def test_the_plan_counts_the_weights(studio, name):
    (adapter,), pipeline = find_adapters([str(studio.folder / name)], {}), saved_pipeline(name, studio.folder)
    networks = {part: each for part, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    expected = {part: sum(t.nbytes for t in (*each.parameters(), *each.buffers())) for part, each in networks.items()}
    assert adapter.plan(torch.float32).weights == expected


def test_what_is_missing_or_foreign_is_said_in_one_line(studio, tmp_path, monkeypatch):
    def load():
        find_adapters([str(folder)], {})[0].load(torch.device("cpu"), torch.float32, Workspace())

    folder = shutil.copytree(studio.folder / "stable-audio", tmp_path / "audio")
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=r"pip install 'worldsvc\[audio\]'"):
        patch.setitem(sys.modules, "torchsde", None)
        load()
    next((folder / "vae").glob("*.safetensors")).unlink()
    with pytest.raises(StartupError, match=r"^[^\n]*vae has no diffusion_pytorch_model\.safetensors$"):
        load()
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["my_code", "Vae"]}))
    with pytest.raises(StartupError, match="only stock classes"):
        load()
