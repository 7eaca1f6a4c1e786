"""TAEHV in place of the Wan VAE's decoder, in every family that has one."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.dreamzero import CHECKPOINT, observation
from testkit.releases import SMALL, write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.taehv import write_taehv
from testkit.tiny_wan import save_pipeline
from tests.support.servers import Server
from tests.support.videos import as_file, frames_of, photo, post
from tests.support.workers import LocalWorker
from tests.support.worlds import PICTURE
from worldsvc.client import Client, ServiceError
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.ipc.sessions import RecallStep, Rewind
from worldsvc.protocol.errors import StartupError
from worldsvc.sdk import Step, Timing, Video, video_request
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager
from worldsvc.worker.models.discovery import find_adapters

START = {"text": {"prompt": "a cat"}, "game": {"image": PICTURE}, "lingbot": {"image": PICTURE, "prompt": "a cat"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_self_forcing(folder / "text")
    write_self_forcing(folder / "krea", "krea")
    write_matrix_game(folder / "game")
    write_lingbot_world(folder / "lingbot")
    save_pipeline("t2v", folder / "wan")
    for model in ("taew2_1", "taew2_2"):
        write_taehv(folder / "taehv", model)
    return folder


@pytest.fixture(scope="module")
def both(folder):
    """Its default is the Wan VAE."""
    models = [CHECKPOINT, *(folder / name for name in (*START, "krea", "wan"))]
    with Server(*models, "--option", "size=48x32", "--option", f"taehv={folder / 'taehv'}") as server:
        yield server


def adapter_for(model, **options):
    return find_adapters([str(model)], {name: str(value) for name, value in options.items()})[0]


def load(model, **options):
    return adapter_for(model, **options).load(torch.device("cpu"), torch.float32, Workspace())


def as_pixels(video):
    return (127.5 * (video[0].permute(1, 2, 3, 0) + 1)).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", START)
def test_chunks_between_other_work_equal_a_whole_clip_of_the_same_latents(both, folder, name):
    model = load(folder / name, taehv=folder / "taehv", **SMALL)
    step = Step("a", SessionStateManager(), "play")
    finish(model.open(step, START[name], 1))
    latents, frames = [], []
    with Client(both.url) as client:
        session = client.open(model=name, seed=1, decoder="taehv", **START[name])
        others = [client.open(model=name, seed=1, decoder=decoder, **START[name]) for decoder in ("taehv", "wan")]
        for _ in range(4):
            wan_video = finish(model.step(step, START[name]))["frames"].tensor
            latents.append(step.sampled["latents"])
            frames.append(session.step().frames)
            others[0].step()
            assert np.abs(others[1].step().frames - as_pixels(wan_video)).max() < 0.51
    both.close_sessions()
    whole, _ = finish(model.networks.taehv.decode(torch.cat(latents, dim=2)))
    assert np.abs(np.concatenate(frames) - as_pixels(whole)).max() < 0.51
    request = {"model": name, "prompt": "a cat", "seed": 1, "num_frames": 21, "decoder": "taehv"}
    job = frames_of(both, None if name == "text" else as_file(photo(48, 32)), **request)
    np.testing.assert_array_equal(job, np.concatenate(frames)[:21])


@pytest.mark.slow
def test_a_wan_job_decodes_the_same_latents_with_either(both, folder):
    request = {"prompt": "a cat", "size": "64x32", "num_frames": 9, "num_inference_steps": 2, "seed": 3}
    adapter = adapter_for(folder / "wan", taehv=folder / "taehv")
    model = adapter.load(torch.device("cpu"), torch.float32, Workspace())
    latents = []
    decode = model.networks.vae.start_decoding()
    model.networks.vae.start_decoding = lambda: lambda latent: latents.append(latent) or decode(latent)
    reports = model.generate(video_request(adapter.describe(), **request), None, 0, Timing())
    exact = torch.cat([each.tensor for each in reports if isinstance(each, Video)], dim=2)
    small, _ = finish(model.networks.taehv.decode(torch.cat(latents, dim=2)))
    assert np.abs(frames_of(both, model="wan", **request) - as_pixels(exact)).max() < 0.51
    assert np.abs(frames_of(both, model="wan", decoder="taehv", **request) - as_pixels(small)).max() < 0.51


@pytest.mark.slow
def test_dreamzeros_actions_stay_the_same_and_kreas_anchors_come_from_it(both):
    with Client(both.url) as client:
        robots = [client.open(model="checkpoint", decoder=decoder) for decoder in ("wan", "taehv")]
        for index in range(5):
            exact, small = (robot.step(**observation(index), return_frames=True) for robot in robots)
            np.testing.assert_array_equal(exact.actions, small.actions)
            assert exact.frames.shape == small.frames.shape and not np.array_equal(exact.frames, small.frames)
        krea = client.open(model="krea", prompt="a cat", decoder="taehv")
        for _ in range(4):
            krea.step()
        twin = krea.fork()
        expected = twin.step().frames
        both.kill_worker()
        np.testing.assert_array_equal(krea.step().frames, expected)
        assert both.session(krea.id)["items"]["anchors"] > 0
        with pytest.raises(ServiceError, match="decoder: expected wan or taehv"):
            client.open(model="text", decoder="tiny")
    both.close_sessions()


def test_a_server_without_it_refuses_it_and_says_how_to_get_it(worlds):
    response = post(worlds, model="self_forcing", prompt="a cat", decoder="taehv")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "decoder")
    with Client(worlds.url) as client, pytest.raises(ServiceError, match="--option decoder=wan,taehv"):
        client.open(model="self_forcing", decoder="taehv")


@pytest.mark.parametrize("steps", [1, 5])
def test_a_snapshot_holds_its_latents_in_place_of_its_cache_also_for_a_mark(folder, steps, tmp_path):
    local = LocalWorker(tmp_path, folder / "text", options=SMALL | {"decoder": "taehv", "taehv": folder / "taehv"})
    for session in ("a", "twin"):
        local.open(session)
        for _ in range(steps):
            local.step(session)
    local.mark("a", "here")
    session = local.record("a")
    cache = {tuple(each.shape) for each in session.state.get("vae_decoder_cache")}
    assert finish(local.mover.spill(session))
    snapshot, changes = local.worker.sessions.store.read(session.key)
    assert cache and not changes and not cache & {tuple(blob.shape) for blob in snapshot.blobs}
    expected = local.step("twin")["frames"]["data"]
    np.testing.assert_array_equal(local.step("a")["frames"]["data"], expected)
    local.change("a", Rewind, mark="here")
    np.testing.assert_array_equal(local.step("a")["frames"]["data"], expected)


def test_a_replay_gives_the_last_steps_frames_again(folder, tmp_path):
    local = LocalWorker(tmp_path, folder / "text", options=SMALL | {"decoder": "taehv", "taehv": folder / "taehv"})
    local.open("a")
    for _ in range(6):
        last = local.step("a")["frames"]["data"]
    local.mover.unload(local.record("a"))
    np.testing.assert_array_equal(local.ask(RecallStep(local.metadata["a"])).outputs["frames"]["data"], last)


def test_stored_sessions_outlast_a_second_decoder_but_not_another_default(folder, tmp_path):
    def fingerprint(**options):
        return adapter_for(folder / "text", **options).fingerprint()

    other = tmp_path / "taew2_1.safetensors"
    save_file({name: 2 * each for name, each in load_file(folder / "taehv" / other.name).items()}, other)
    assert fingerprint() == fingerprint(decoder="wan,taehv", taehv=other)
    assert fingerprint(decoder="taehv", taehv=other) == fingerprint(decoder="taehv,wan", taehv=tmp_path)
    assert len({fingerprint(), *(fingerprint(decoder="taehv", taehv=each) for each in (other, folder / "taehv"))}) == 3


def test_the_plan_has_its_state_in_place_of_the_wan_decoders(monkeypatch):
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    wan, taehv = (adapter_for("gdhe17/Self-Forcing", decoder=name).plan(torch.bfloat16) for name in ("wan", "taehv"))
    assert [round(plan.items["vae_decoder_cache"] / 1e6) for plan in (wan, taehv)] == [1889, 67]
    assert taehv.weights["taehv"] == 2 * 9_844_611


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("lighttaew2_1.safetensors", "LightX2V's retrained decoder"),
        ("LightTAEW2_1 (1).safetensors", "LightX2V's retrained decoder"),
        ("taehv.safetensors", "another model's latents"),
        ("taecvx.safetensors", "another model's latents"),
        ("taeos1_3.safetensors", "another model's latents"),
    ],
)
def test_look_alikes_are_refused_by_their_names(folder, name, problem, tmp_path):
    shutil.copyfile(folder / "taehv/taew2_1.safetensors", tmp_path / name)
    for location in (tmp_path / name, f"lightx2v/Autoencoders/{name}"):
        with pytest.raises(StartupError, match=f"{problem}.*; use taew2_1"):
            adapter_for(folder / "text", decoder="taehv", taehv=location)


def test_other_wrong_files_are_refused_with_the_cause(folder, tmp_path):
    weights = load_file(folder / "taehv/taew2_1.safetensors")
    save_file(weights | {"decoder.23.weight": torch.zeros(1)}, tmp_path / "longer.safetensors")
    for location, problem in {
        folder / "taehv/taew2_2.safetensors": "latents of 48 channels .* use taew2_1",
        folder / "text/Wan2.1_VAE.pth": "does not hold TAEHV's decoder",
        tmp_path / "longer.safetensors": "decoder.23.weight .* has no place",
        tmp_path / "absent.pth": "there is no file",
        "absent.pth": "there is no file",
        folder / "game": "has no taew2_1.safetensors",
    }.items():
        with pytest.raises(StartupError, match=problem):
            load(folder / "text", decoder="taehv", taehv=location, **SMALL)
    with pytest.raises(StartupError, match=r"--option: decoder.*'wan' or 'taehv'"):
        adapter_for(folder / "text", decoder="tiny")
