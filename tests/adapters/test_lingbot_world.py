"""LingBot-World, served: its controls, its one-shot requests, and its files."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.releases import SMALL, WORLD_FILES, write_lingbot_world
from tests.support.servers import until, worldsvc
from tests.support.videos import as_file, frames_of, photo
from tests.support.worlds import PICTURE, equal, play
from worldsvc.adapters.lingbot_world import poses
from worldsvc.adapters.lingbot_world.files import release_of
from worldsvc.client import Client, ServiceError
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.protocol.errors import StartupError
from worldsvc.repository import Repository
from worldsvc.worker.models.discovery import find_adapters

START = {"image": PICTURE, "prompt": "a cat"}
FRAMES = (13, 16, 16)  # Of the first chunks.


@pytest.fixture
def client(worlds):
    with Client(worlds.url) as client:
        yield client


def walked(count, move=(1, 0, 0, 2)):
    """So many poses, from the origin on. By default it walks forward and turns right."""
    return np.concatenate([[np.eye(4)], poses.walk(np.eye(4), 0, np.tile(move, (count - 1, 1)))[0]])


def in_chunks(path):
    return [{"poses": chunk} for chunk in np.split(path, np.cumsum(FRAMES)[:-1])]


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def close(*videos):
    return all(np.abs(np.int16(videos[0]) - other).max() <= 1 for other in videos)


def send(worlds, route="/v1/videos/sync", files=(), **fields):
    data = {"model": "lingbot", "prompt": "a cat", "seed": 1, "output_format": "npy", **fields}
    return worlds.http.post(route, data=data, files={"input_reference": as_file(photo(48, 32)), **dict(files)})


def test_keys_the_mouse_and_poses_that_say_the_same_give_the_same_video(client):
    keys = play(client, "lingbot", [{"keyboard": ["forward", "look_right"]}] * 3, **START)
    assert len(keys) == sum(FRAMES)
    by_frame = [{"keyboard": [["forward"]] * frames, "mouse": [[0, 2]] * frames} for frames in FRAMES]
    by_move = [{"keyboard": [["forward", "look_right"]] * moves} for moves in (12, 16, 16)]
    assert equal(keys, play(client, "lingbot", by_frame, **START), play(client, "lingbot", by_move, **START))
    elsewhere = walked(30, (1, 1, 1, 5))[-1] @ walked(45)  # Only the steps between poses count.
    assert close(keys, play(client, "lingbot", in_chunks(elsewhere), mode="poses", unit=0.2, **START))
    assert not close(keys, play(client, "lingbot", [{}] * 3, **START))
    assert not close(keys, play(client, "lingbot", by_move, intrinsics=[300, 300, 416, 240], **START))


def test_a_single_pose_is_reached_evenly_and_then_the_camera_rests(client):
    line = walked(17, (1, 0, 0, 0))
    single = [{"poses": line[0]}, {"poses": line[-1]}, {"poses": line[-1]}]
    each = [{}, {"poses": np.concatenate([line[:1], line[2:]])}, {}]  # Its first pose places the camera.
    assert close(*(play(client, "lingbot", steps, mode="poses", **START) for steps in (single, each)))


def test_a_step_longer_than_the_unit_is_shortened_to_it(client):
    def video(unit):
        return play(client, "lingbot", [{"keyboard": ["forward"]}], unit=unit, **START)

    assert close(video(0.2), video(0.01))
    assert not close(video(0.2), video(0.4))


@pytest.mark.parametrize(
    ("mode", "inputs", "problem"),
    [
        ("play", {"keyboard": [["forward"]] * 16}, "keyboard: .* this chunk's 13 frames; got 16"),
        ("play", {"mouse": [0, 90]}, "mouse: expected numbers from -20 to 20"),
        ("play", {"poses": np.eye(4)}, "poses.*not an input here"),
        ("poses", {"poses": walked(16)}, "poses: .* this chunk's 13 frames; got 16"),
        ("poses", {"poses": walked(13).swapaxes(1, 2)}, "poses: pose 1 .* may be transposed"),
        ("poses", {"poses": np.diag([1.0, -1, 1, 1])}, "poses: pose 0 is mirrored"),
        ("poses", {"poses": np.diag([2.0, 2, 2, 1])}, "poses: pose 0 has a rotation that also scales"),
        ("poses", {"poses": np.eye(4)[:3]}, r"poses: expected a camera-to-world matrix of shape \[4, 4\]"),
    ],
)
def test_a_bad_move_is_refused_and_the_session_is_intact(client, mode, inputs, problem):
    session = client.open(mode, model="lingbot", seed=1, **START)
    with pytest.raises(ServiceError, match=problem):
        session.step(**inputs)
    assert equal(session.step().frames, play(client, "lingbot", [{}], mode=mode, **START))


def test_a_bad_start_is_refused(worlds, client):
    for name, value in [("unit", -1), ("intrinsics", [0.6, 1.04, 0.5, 0.5]), ("decoder", "taehv")]:
        with pytest.raises(ServiceError, match=name):
            client.open(model="lingbot", **START, **{name: value})
    assert worlds.stats()["sessions"] == []


def test_a_new_prompt_applies_from_the_next_chunk(client):
    same, changed = (play(client, "lingbot", [{}, {"prompt": prompt}], **START) for prompt in ("a cat", "the red one"))
    assert equal(same[:13], changed[:13])
    assert not equal(same[13:], changed[13:])


def test_a_phones_photo_is_scaled_alike_in_a_session_and_a_job_and_is_not_kept(worlds, client):
    large = as_file(photo(4032, 3024), "JPEG")
    session = client.open(model="lingbot", seed=1, image=large, prompt="a cat")
    played = session.step(keyboard=["left"]).frames
    assert worlds.session(session.id)["kept_nbytes"] < 100_000
    request = {"prompt": "a cat", "controls": "left", "seed": 1, "num_frames": 13, "size": "48x32"}
    assert equal(played, frames_of(worlds, large, model="lingbot", **request))


def test_a_job_follows_a_path_in_every_form_as_a_session_does(worlds, client, tmp_path):
    path = walked(45)
    unit = poses.longest_step(path[::4])
    intrinsics = np.float32([[450, 450, 416, 240], [1, 1, 0, 0]])
    played = play(client, "lingbot", in_chunks(path), mode="poses", unit=unit, intrinsics=intrinsics[0], **START)
    as_files = send(worlds, files={"poses": as_npy(np.float32(path)), "intrinsics": as_npy(intrinsics)})
    as_text = send(worlds, poses=json.dumps(path.tolist()), intrinsics="[450, 450, 416, 240]")
    (tmp_path / "poses.json").write_text(json.dumps(path.tolist(), indent=1), encoding="utf-8-sig", newline="\r\n")
    np.save(tmp_path / "intrinsics.npy", intrinsics)
    photo(48, 32).save(tmp_path / "start.png")
    flags = ["--poses", tmp_path / "poses.json", "--intrinsics", tmp_path / "intrinsics.npy", "--size", "48x32"]
    flags += ["--image", tmp_path / "start.png", "--prompt", "a cat", "--seed", 1, "--output", tmp_path / "out.npy"]
    worldsvc("generate", worlds.folder / "lingbot", *flags).check_returncode()
    videos = [np.load(io.BytesIO(each.content)) for each in (as_files, as_text)]
    assert close(played, *videos, np.load(tmp_path / "out.npy"))


def test_a_path_decides_a_jobs_length_and_says_so(worlds):
    for fields, frames, used in [({}, 45, 53), ({"num_frames": 30}, 29, 29), ({"num_frames": 81}, 45, 53)]:
        job = send(worlds, "/v1/videos", {"poses": as_npy(walked(55))}, **fields).json()
        assert job["num_frames"] == frames
        assert f"{frames} frames follow {used} of the 55 poses" in job["adjustments"][0]
        until(lambda: worlds.http.delete(f"/v1/videos/{job['id']}").is_success)  # noqa: B023


@pytest.mark.parametrize(
    ("files", "fields", "problem"),
    [
        ({"poses": as_npy(walked(12))}, {}, "poses: the shortest video along a path has 13 frames"),
        ({"poses": as_npy(walked(13))}, {"num_frames": 9}, "num_frames: the shortest video"),
        ({"poses": as_npy(walked(13))}, {"controls": "left"}, "poses: give either"),
        ({"poses": as_npy(walked(13))}, {"model": "universal"}, "poses: universal does not follow a camera"),
        ({"poses": as_npy(walked(13))[:-9]}, {}, "poses: expected numbers, as JSON or in a .npy file"),
        ({"poses": as_npy(np.array([{}]))}, {}, "poses: expected numbers"),
        ({"poses": as_npy(walked(13)[:, :3])}, {}, "poses: expected the shape [N, 4, 4]"),
        ({"poses": as_npy(np.tile(np.eye(4), (5000, 1, 1)))}, {}, "poses: a video has at most 4097 frames"),
        ({"poses": as_npy(walked(13) * np.nan)}, {}, "poses: expected finite numbers"),
        ({}, {"intrinsics": "[[500, 0, 416], [0, 500, 240], [0, 0, 1]]"}, "intrinsics: expected fx, fy, cx and cy"),
        ({}, {"intrinsics": "[0.6, 1, 0.5, 0.5]"}, "intrinsics: the focal lengths are in pixels"),
    ],
    ids=range(11),
)
def test_a_bad_path_is_refused_before_it_is_queued(worlds, files, fields, problem):
    response = send(worlds, "/v1/videos", files, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(problem)


def load(folder, **options):
    (adapter,) = find_adapters([str(folder)], SMALL | options)
    adapter.load(torch.device("cpu"), torch.float32, Workspace())
    return adapter


def merged(release, file):
    """The same weights in one file."""
    weights = {name: each for shard in release.glob("*-of-*") for name, each in load_file(shard).items()}
    for part in release.glob("*.safetensors*"):
        part.unlink()
    (release / file).parent.mkdir(exist_ok=True)
    save_file(weights, release / file)
    return weights


def test_the_release_is_told_by_an_option_or_else_by_the_folders_name(tmp_path):
    def chunk(folder, **options):
        return load(folder, **options).describe().video.path_chunk

    release = write_lingbot_world(tmp_path / "lingbot-world-fast", "v2_1.3b")
    assert (chunk(release), chunk(release, release="v2_14b")) == (3, 4)
    merged(release, "transformer/diffusion_pytorch_model.safetensors")
    assert release_of(Repository(release, name="robbyant/lingbot-world-v2-14b-causal-fast-diffusers")) == "v2_14b"
    release = release.rename(tmp_path / "fine-tune")
    assert chunk(release) == 3
    with pytest.raises(StartupError, match="undistilled"):
        load(release.rename(tmp_path / "lingbot-world-v2-14b-bid"))


def test_a_stored_session_depends_on_every_shard_and_not_on_the_folder(tmp_path):
    release = write_lingbot_world(tmp_path / "a")
    fingerprint = load(release).fingerprint()
    assert load(shutil.copytree(release, tmp_path / "b")).fingerprint() == fingerprint
    shard = release / "model-00002-of-00002.safetensors"
    save_file({name: each + 1 for name, each in load_file(shard).items()}, shard)
    assert load(release).fingerprint() != fingerprint
    shard.unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        load(release)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"patch_embedding_wancamctrl.weight": torch.zeros(64, 1792)}, "Act models"),
        ({"blocks.0.cam_other.weight": torch.zeros(1)}, "blocks.0.cam_other.weight .* has no place"),
        ({"blocks.2.cam_scale_layer.bias": None}, "lacks the tensor blocks.2.cam_scale_layer.bias"),
    ],
)
def test_weights_of_another_kind_are_refused(change, problem, tmp_path):
    weights = merged(write_lingbot_world(tmp_path), WORLD_FILES["v2_1.3b"]) | change
    save_file({name: each for name, each in weights.items() if each is not None}, tmp_path / WORLD_FILES["v2_1.3b"])
    with pytest.raises(StartupError, match=problem):
        load(tmp_path)


@pytest.mark.parametrize(
    ("release", "kv_bytes"), [("fast", 18 * 1_277_952_000), ("v2-1.3b-causal-fast", 14 * 287_539_200)]
)
def test_a_release_is_planned_without_a_download(release, kv_bytes, monkeypatch):
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    (adapter,) = find_adapters([f"robbyant/lingbot-world-{release}"], {})
    assert adapter.plan(torch.bfloat16).items["kv_cache"] == kv_bytes
