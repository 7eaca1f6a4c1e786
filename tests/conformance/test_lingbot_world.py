"""Each case is written as a release, and runs through the adapter. Only the noise and umT5's rows are put in."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from testkit.releases import LINGBOT_WORLD, read, write_lingbot_world
from tests.conformance.vectors import Run, Vectors
from worldsvc.adapters.lingbot_world import poses
from worldsvc.adapters.lingbot_world.camera import Camera
from worldsvc.adapters.lingbot_world.model import WorldState
from worldsvc.adapters.lingbot_world.networks import CameraLayers, ray_tokens
from worldsvc.adapters.lingbot_world.presets import PRESETS
from worldsvc.adapters.lingbot_world.schedule import noise_levels
from worldsvc.sdk import Timing, Video, video_request
from worldsvc.sdk.wan import WanTransformer, resize_bicubic
from worldsvc.slices import finish


def pytest_generate_tests(metafunc):
    cases = Vectors.chosen(metafunc.config, LINGBOT_WORLD).cases
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", cases)
    if "unsqueezed" in metafunc.fixturenames:
        names = [name for name, case in cases.items() if case["video_frames"] == 4 * case["frames"] - 3]
        metafunc.parametrize("unsqueezed", names)


@pytest.fixture(scope="module")
def vectors(pytestconfig):
    return Vectors.chosen(pytestconfig, LINGBOT_WORLD)


def start(vectors, name, folder, release="v1", options=None, **where):
    run = Run(
        vectors,
        write_lingbot_world(folder, release, vectors.folder),
        options or vectors.options(vectors.cases[name]),
        **where,
    )
    run.take_prompts_from_vectors()
    return run


def pixels(vectors, name):
    """On the scale of 8-bit pixels, but not on their grid."""
    return (127.5 * (vectors.arrays[name] + 1)).permute(1, 2, 0).numpy()


def render(vectors, name, run):
    """As a one-shot request along the case's path. Returns the video."""
    case = vectors.cases[name]
    request = video_request(
        run.adapter.describe(),
        prompt=case["prompt"],
        num_frames=case["video_frames"],
        poses=vectors.arrays[case["poses"]].tolist(),
        intrinsics=vectors.arrays[case["intrinsics"]].tolist(),
    )
    reports = run.model.generate(request, pixels(vectors, case["image"]), 0, Timing())
    video = torch.cat([each.tensor[0] for each in reports if isinstance(each, Video)], dim=1)
    assert video.shape[1] == request.frames
    return video


def open_session(vectors, name, run, **inputs):
    case = vectors.cases[name]
    image = resize_bicubic(pixels(vectors, case["image"]), *run.adapter.describe().video.size[::-1])
    inputs |= {"image": image, "intrinsics": vectors.arrays[case["intrinsics"]][0].numpy()}
    finish(run.model.open(run.step, inputs, 0))


def chunks_of_path(vectors, name):
    case = vectors.cases[name]
    path = vectors.arrays[case["poses"]].double().numpy()[: case["video_frames"]]
    return np.split(path, range(4 * case["chunk"] - 3, len(path), 4 * case["chunk"]))


def test_latents(vectors, name, tmp_path):
    case = vectors.cases[name]
    run = start(vectors, name, tmp_path)
    render(vectors, name, run)
    vectors.check_case(name, run)
    timesteps, sigmas, noise_sigmas = noise_levels(case["denoising_step_list"], case["shift"])
    levels = {"timesteps": (timesteps, 0), "sigmas": (sigmas, 1e-6), "renoise_sigmas": (noise_sigmas[:-1], 1e-6)}
    for array, (ours, tolerance) in levels.items():
        if f"{name}.{array}" in vectors.arrays:
            vectors.check(torch.tensor(ours), f"{name}.{array}", tolerance)


def test_latents_of_a_live_session_that_is_given_the_poses(vectors, unsqueezed, tmp_path):
    case = vectors.cases[unsqueezed]
    run = start(vectors, unsqueezed, tmp_path, mode="poses")
    open_session(vectors, unsqueezed, run, unit=np.array([case["translation_unit"]]))
    steps = []
    for chunk in chunks_of_path(vectors, unsqueezed):
        run.advance({"prompt": case["prompt"], "poses": chunk if len(chunk) > 1 else chunk[0]})
        steps.append(Camera("a", run.step.manager).steps)
    vectors.check_case(unsqueezed, run)
    if f"{unsqueezed}.camera_steps" in vectors.arrays:
        vectors.check(torch.tensor(np.concatenate(steps)), f"{unsqueezed}.camera_steps")


def test_latents_of_a_live_session_that_is_given_the_keys(vectors, tmp_path):
    vectors.need("keys.latents", "keys_per_chunk")
    case = vectors.cases["keys"]
    run = start(vectors, "keys", tmp_path)
    open_session(vectors, "keys", run)
    for keys in vectors.arrays["keys_per_chunk"][: case["frames"] // case["chunk"]]:
        run.advance({"prompt": case["prompt"], "keyboard": keys.double().numpy()})
    vectors.check_case("keys", run)


@pytest.mark.parametrize(("release", "case"), [("v1", "fast"), ("v2_14b", "v2"), ("v2_1.3b", "v2_small")])
def test_each_release_is_recognised_and_has_its_own_settings(release, case, tmp_path):
    vectors = Vectors(LINGBOT_WORLD)
    run = start(vectors, case, tmp_path, release, {"size": "48x32"})
    render(vectors, case, run)
    vectors.check_case(case, run)


def test_keys_make_the_originals_path_up_to_the_limit_of_the_pitch(vectors):
    vectors.need("keys_tour", "keys_tour.poses")
    w, a, s, d, i, j, k, ell = (vectors.arrays["keys_tour"].numpy() > 0.5).astype(float).T
    path, _ = poses.walk(np.eye(4), 0, np.stack([w - s, d - a, 2 * (i - k), 2 * (ell - j)], axis=1))
    vectors.check(torch.tensor(np.concatenate([[np.eye(4)], path])), "keys_tour.poses")


def test_a_squeezed_path_and_a_scaled_image(vectors):
    vectors.need("resampled.latent_poses", "resampled.image")
    case = vectors.cases["resampled"]
    path = vectors.arrays[case["poses"]].double().numpy()[: case["video_frames"]]
    vectors.check(torch.tensor(poses.resample(path, case["frames"])), "resampled.latent_poses")
    image = resize_bicubic(pixels(vectors, case["image"]), *vectors.arrays["resampled.image"].shape[1:])
    vectors.check(torch.tensor(image).permute(2, 0, 1) / 127.5 - 1, "resampled.image")


def test_the_rays_the_scale_and_shift_the_cache_and_the_frames(vectors, tmp_path):
    vectors.need("window.rays", "window.camera_scale", "window.cache_k", "vae.frames")
    case = vectors.cases["window"]
    run = start(vectors, "window", tmp_path, mode="poses")
    open_session(vectors, "window", run, unit=np.array([case["translation_unit"]]))
    state = WorldState("a", run.step.manager)
    camera = Camera("a", run.step.manager)
    scale_shifts = []
    run.model.networks.camera.rays.register_forward_hook(lambda *_: scale_shifts.append(state.position))
    for index, chunk in enumerate(chunks_of_path(vectors, "window")):
        video = run.advance({"prompt": case["prompt"], "poses": chunk})
        if index == 0:
            vectors.check(video, "vae.frames")
        if index == 1:
            rays = ray_tokens(camera.steps, camera.intrinsics, state.size, torch.device("cpu"))
            on_latent_grid = functional.pixel_shuffle(rays.view(3, 2, 3, -1).permute(0, 3, 1, 2), 2)
            vectors.check(on_latent_grid.transpose(0, 1), "window.rays")
            vectors.check(state.camera_scale_shift[0][-1, 0, 0], "window.camera_scale")
            vectors.check(state.camera_scale_shift[0][-1, 1, 0], "window.camera_shift")
    assert scale_shifts == list(range(0, case["frames"], case["chunk"])), "once for a chunk, its commit pass included"
    # The newest chunk is not committed yet, so this is the cache that it saw.
    held = torch.cat([block[-1, :, 0] for block in state.kv_cache], dim=1)
    for ours, name in zip(held, ("window.cache_k", "window.cache_v"), strict=True):
        expected = vectors.arrays[name].unflatten(0, (case["local_attn_size"], -1))[: -case["chunk"]]
        torch.testing.assert_close(ours, expected.flatten(0, 1), rtol=0, atol=5e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_stays_within_3_percent(vectors, device, tmp_path):
    vectors.need("v2_small.latents")
    run = start(vectors, "v2_small", tmp_path, device=device, dtype=torch.bfloat16)
    render(vectors, "v2_small", run)
    expected = vectors.arrays["v2_small.latents"]
    assert (run.latents.float().cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(("release", "size"), [("v1", "14B"), ("v2_14b", "14B"), ("v2_1.3b", "1.3B")])
def test_the_released_names_and_shapes(release, size):
    config = PRESETS[release].sizes
    keys = read(LINGBOT_WORLD / "keys.json")[f"transformer_{size}"]
    with torch.device("meta"):
        parameters = [*WanTransformer(config).named_parameters(), *CameraLayers(config).named_parameters()]
    expected = {
        name.format(i=layer): shape for name, shape in keys["tensors"].items() for layer in range(config.num_layers)
    }
    assert {CameraLayers.stored_name(name): list(each.shape) for name, each in parameters} == expected
