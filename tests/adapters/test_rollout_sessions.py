"""The Self-Forcing family, Matrix-Game and LingBot-World, served."""

import io

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from PIL import Image

from testkit.taehv import write_taehv
from tests.support.servers import Server, until, worldsvc
from tests.support.videos import as_file, frames_of, photo, post
from tests.support.worlds import PICTURE, equal, play
from worldsvc.client import Client, ServiceError
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.vae.names import diffusers_name
from worldsvc.media.scaling import fit
from worldsvc.sdk.adapter import Step
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager
from worldsvc.worker.models.discovery import find_adapters

START = {
    "self_forcing": {"prompt": "a cat"},
    "causal": {"prompt": "a cat"},
    "universal": {"image": PICTURE},
    "lingbot": {"image": PICTURE, "prompt": "a cat"},
}
CHUNK = {"self_forcing": 3, "causal": 1, "universal": 3, "lingbot": 4}


@pytest.fixture
def client(worlds):
    with Client(worlds.url) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("name", START)
def test_chunks_between_other_work_equal_a_whole_clip_decode(worlds, client, name):
    (adapter,) = find_adapters([str(worlds.folder / name)], {"size": "48x32"})
    model = adapter.load(torch.device("cpu"), torch.float32, Workspace())
    step = Step("a", SessionStateManager(), "play")
    finish(model.open(step, START[name], 1))
    session, other = (client.open(model=name, seed=seed, **START[name]) for seed in (1, 2))
    latents = []
    frames = []
    for _ in range(7):
        finish(model.step(step, START[name]))
        latents.append(step.sampled["latents"])
        frames.append(session.step().frames)
        other.step()
        frames_of(worlds, as_file(photo()), model=name, prompt="a dog", num_frames=13)
    vae = model.networks.vae
    stock = AutoencoderKLWan(base_dim=4)
    stock.load_state_dict({diffusers_name(key, vae.config): each for key, each in vae.state_dict().items()})
    whole = stock.decode(
        torch.cat(latents, dim=2) * vae.std[:, None, None, None] + vae.mean[:, None, None, None]
    ).sample
    expected = (127.5 * (whole[0].permute(1, 2, 3, 0) + 1)).numpy()
    assert [len(each) for each in frames] == [4 * CHUNK[name] - 3] + [4 * CHUNK[name]] * 6
    assert np.abs(np.concatenate(frames) - expected).max() < 0.51


@pytest.mark.long
@pytest.mark.parametrize("decoder", ["wan", "taehv"])
@pytest.mark.parametrize("name", START)
def test_a_session_runs_past_latent_frame_1100_with_flat_bytes(worlds, name, decoder, tmp_path):
    options = ["--option", "size=48x32", "--option", f"taehv={write_taehv(tmp_path)}"]
    sizes = set()
    with Server(worlds.folder / name, *options) as server, Client(server.url) as client:
        session = client.open(decoder=decoder, **START[name])
        for position in range(0, 1140, CHUNK[name]):
            frames = session.step().frames
            if position > 30 and position % 60 == 48:
                sizes.add(server.stats()["total_nbytes"])
    assert len(sizes) == 1
    assert frames.std() > 1


@pytest.mark.parametrize(("name", "delay"), [("self_forcing", 0), ("longlive", 0), ("krea", 1)])
def test_a_prompt_applies_from_the_acknowledged_chunk(client, name, delay):
    """Krea's blend begins there, with a weight of 0."""
    session = client.open(model=name, prompt="the red one")
    session.step()
    twin = session.fork()
    with session.stream(fps=0) as stream:
        chunks = [next(stream)]
        first = session.set_prompt("and now the blue one")
        while chunks[-1].index < first + delay:
            chunks.append(next(stream))
    for chunk in chunks:
        assert equal(chunk.frames, twin.step().frames) == (chunk.index < first + delay)
        assert ("blue" in chunk.prompt) == (chunk.index >= first)


def test_a_stream_keeps_a_displaced_prompt_and_holds_the_last_row(client):
    with client.open(model="longlive", prompt="red").stream(fps=20) as stream:
        stream.push(prompt="blue")
        last = stream.push()
        assert next(chunk for chunk in stream if chunk.input == last).prompt == "blue"
    rows = [["forward"]] * 11 + [["back"]]
    session = client.open(model="universal", seed=1, image=PICTURE)
    session.step()
    twin = session.fork()
    with session.stream(fps=40) as stream:
        stream.push(keyboard=rows)
        for inputs in ({"keyboard": rows}, {"keyboard": ["back"]}):
            while (chunk := next(stream)).input is None:
                twin.step()
            assert equal(chunk.frames, twin.step(**inputs).frames)


def test_a_blend_that_is_interrupted_goes_on_from_where_it_was(client):
    steps = [{"prompt": "the red one"}, {"prompt": "blue"}, {}, {}]
    interrupted, other = (play(client, "krea", [*steps, {"prompt": prompt}, {}]) for prompt in ("green", "a robot"))
    assert equal(interrupted[:-12], other[:-12])
    assert not equal(interrupted[-12:], other[-12:])


def test_a_long_prompt_is_cut_and_sessions_share_a_prompt(worlds, client):
    long = "the red one " * 100
    assert equal(*(play(client, "longlive", [{"prompt": prompt}]) for prompt in (long, long + "blue")))
    first, second = (client.open(model="longlive", prompt=long) for _ in range(2))
    first.step()
    second.step()
    held = worlds.session(first.id)
    assert held["nbytes"]["cpu"] - held["exclusive_nbytes"]["cpu"] == held["items"]["text_context"]
    with pytest.raises(ServiceError, match=r"prompt.*16384"):
        first.step(prompt=long * 100)
    assert first.step().index == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["self_forcing", "longlive", "krea"])
def test_a_stream_goes_on_from_given_frames(worlds, client, name):
    steps = [{"prompt": "a cat"}, {"prompt": "the red one"}]
    still = play(client, name, steps, image=PICTURE)
    assert len(still) == 24
    assert equal(still, play(client, name, steps, frames=np.stack([PICTURE] * 9)))
    clip = np.stack([np.roll(np.asarray(photo()), shift, axis=1) for shift in range(69)])
    assert not equal(still, play(client, name, steps, frames=clip))
    video = frames_of(worlds, as_file(Image.fromarray(PICTURE)), model=name, prompt="a cat", seed=1, num_frames=21)
    assert equal(video[9:], still[:12])
    with pytest.raises(ServiceError, match="frames: expected 1 frame, or 9 and then groups of 12; got 10"):
        client.open(model=name, frames=clip[:10])
    assert worlds.stats()["sessions"] == []


def test_a_frame_wise_model_goes_on_from_a_stretched_image_and_takes_a_prompt_with_each_frame(worlds, client):
    wide = photo(301, 100)
    stretched = np.asarray(wide.resize((48, 32), Image.Resampling.BILINEAR))
    steps = [{"prompt": "a cat"}] * 2
    video = play(client, "causal", steps, image=stretched)
    assert len(video) == 8
    assert equal(video, *(play(client, "causal", steps, **{name: as_file(wide)}) for name in ("image", "frames")))
    assert equal(video, frames_of(worlds, as_file(wide), model="causal", prompt="a cat", seed=1, num_frames=9)[1:])
    changed = play(client, "causal", [steps[0], {"prompt": "the red one"}], image=stretched)
    assert equal(changed[:4], video[:4]) and not equal(changed[4:], video[4:])


def test_every_form_of_an_action_gives_the_same_video(client):
    keys = [1, 0, 0, 1]
    mouse = [0, 0.1]
    forms = [
        [{"keyboard": keys, "mouse": mouse}] * 2,
        [{"keyboard": ["forward", "right"], "mouse": np.float64([mouse])}] * 2,
        [{"keyboard": np.bool_([keys] * frames), "mouse": [mouse] * frames} for frames in (9, 12)],
        [{"keyboard": [["right", "forward"]] * frames, "mouse": mouse} for frames in (9, 12)],
    ]
    videos = [play(client, "universal", steps, image=PICTURE) for steps in forms]
    assert equal(*videos)
    assert not equal(videos[0], play(client, "universal", [{}, {}], image=PICTURE))
    idle = [{}, {"keyboard": []}, {"keyboard": "idle"}, {"keyboard": [0] * 7}, {"keyboard": [1] + [0] * 6}]
    assert equal(*(play(client, "templerun", [inputs], image=PICTURE) for inputs in idle))


@pytest.mark.parametrize(
    ("name", "inputs", "problem"),
    [
        ("universal", {"keyboard": [1, 0]}, r"keyboard: expected 0 or 1 of shape \[4\] or \[frames, 4\].*\[2\]"),
        ("universal", {"keyboard": ["jump"]}, "keyboard: there is no key 'jump'; the keys are forward, back, left"),
        ("universal", {"keyboard": [0.5, 0, 0, 0]}, "keyboard: a key is either 0 or 1"),
        ("universal", {"mouse": np.zeros((12, 2))}, "mouse: .* the first chunk's 9 frames; got 12"),
        ("universal", {"mouse": [0, 1e25]}, "mouse: expected numbers from -10 to 10"),
        ("universal", {"keyboard": ["back"] * 9}, "keyboard: a key is named twice"),
        ("templerun", {"keyboard": ["jump", "slide"]}, "keyboard: only one key"),
        ("templerun", {"mouse": [0, 0]}, "mouse.*not an input here; the inputs are keyboard"),
    ],
)
def test_a_bad_action_is_refused_and_the_session_is_intact(client, name, inputs, problem):
    session = client.open(model=name, seed=1, image=PICTURE)
    with pytest.raises(ServiceError, match=problem):
        session.step(**inputs)
    assert equal(session.step().frames, play(client, name, [{}], image=PICTURE))


def test_a_start_image_is_cropped_and_scaled_as_the_original_does_in_any_mode(client):
    def video(image):
        return play(client, "universal", [{}], image=image)

    wide = photo(301, 100)
    expected = np.asarray(wide.crop((76, 0, 226, 100)).resize((48, 32), Image.Resampling.BILINEAR))
    assert equal(
        video(expected), video(np.asarray(wide)), video(as_file(wide)), video(np.asarray(wide.convert("RGBA")))
    )
    grey = wide.convert("L")
    assert equal(video(np.asarray(grey.convert("RGB"))), video(np.asarray(grey)), video(as_file(grey)))
    for image in (as_file(wide.convert("P")), as_file(wide.convert("CMYK"), "JPEG"), as_file(photo(1, 1))):
        assert video(image).shape == (9, 32, 48, 3)
    for size in [(1, 1), (1, 500), (500, 1), (2, 3), (3, 2), (5, 2)]:
        assert (fit(np.full((*size, 3), 200, np.uint8), 352, 640, "bilinear") == 200).all()


def test_a_one_shot_game_follows_its_script(worlds, client, tmp_path):
    picture = as_file(photo())
    script = "forward, left back yaw=-0.1"
    turning = {"keyboard": ["left", "back"], "mouse": [0, -0.1]}
    played = play(client, "universal", [{"keyboard": ["forward"]}, turning, turning], image=picture)
    assert equal(played, frames_of(worlds, picture, model="universal", controls=script, seed=1, num_frames=33))
    (tmp_path / "start.png").write_bytes(picture)
    flags = ["--image", tmp_path / "start.png", "--controls", script, "--size", "48x32", "--frames", 33, "--seed", 1]
    worldsvc("generate", worlds.folder / "universal", *flags, "--output", tmp_path / "out.npy").check_returncode()
    assert equal(played, np.load(io.BytesIO((tmp_path / "out.npy").read_bytes())))
    for model, controls in [
        ("universal", "fly"),
        ("universal", "yaw=fast"),
        ("templerun", "jump slide"),
        ("krea", "x"),
    ]:
        response = post(worlds, image=picture, model=model, prompt="a cat", controls=controls)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "controls")
    job = post(worlds, image=picture, model="universal", prompt="a cat", num_frames=1).json()
    assert "the prompt was not used: universal reads no text" in job["adjustments"]
    until(lambda: worlds.http.delete(f"/v1/videos/{job['id']}").is_success)
