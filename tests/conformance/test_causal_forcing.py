"""Each case is written as a release, and runs through the adapter. Only the noise and umT5's rows are put in."""

import pytest
import torch

from testkit.releases import CAUSAL_FORCING, write_self_forcing
from tests.conformance.vectors import Run, Vectors
from worldsvc.slices import finish

PRESET_OF_CASE = {
    "chunkwise": "causal_forcing",
    "framewise": "causal_forcing_framewise",
    "framewise_2step": "causal_forcing_2step",
    "framewise_1step": "causal_forcing_1step",
}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", Vectors.chosen(metafunc.config, CAUSAL_FORCING).cases)


@pytest.fixture(scope="module")
def vectors(pytestconfig):
    return Vectors.chosen(pytestconfig, CAUSAL_FORCING)


def check_run(vectors, name, release, options):
    case = vectors.cases[name]
    run = Run(vectors, release, options)
    run.take_prompts_from_vectors()
    start = {}
    if "image" in case:  # It is not on the grid of 8-bit pixels.
        start["image"] = (127.5 * (vectors.arrays[case["image"]] + 1)).permute(1, 2, 0).numpy()
    finish(run.model.open(run.step, start, 0))
    while len(run.chunks) * case["chunk"] < case["frames"]:
        run.advance({"prompt": case["prompt"]})
    vectors.check_case(name, run)
    if f"{name}.first_timesteps" in vectors.arrays:
        vectors.check(torch.tensor(run.model.first_sampler.timesteps), f"{name}.first_timesteps", 0)


def test_latents(vectors, name, tmp_path):
    case = vectors.cases[name]
    options = vectors.options(case)
    if first := case.get("denoising_step_list_first_chunk"):
        options["first_timesteps"] = ",".join(map(str, first))
    preset = "causal_forcing_framewise" if case["chunk"] == 1 else "causal_forcing"
    check_run(vectors, name, write_self_forcing(tmp_path, preset, vectors.folder), options)


@pytest.mark.parametrize("case", PRESET_OF_CASE)
def test_each_release_is_recognised_and_has_its_own_settings(case, tmp_path):
    vectors = Vectors(CAUSAL_FORCING)
    release = write_self_forcing(tmp_path, PRESET_OF_CASE[case], CAUSAL_FORCING)
    check_run(vectors, case, release, {"size": "48x32"})


def test_naming_a_releases_file_chooses_its_settings(tmp_path):
    for preset in PRESET_OF_CASE.values():
        write_self_forcing(tmp_path, preset, CAUSAL_FORCING)
    options = {"size": "48x32", "weights": "causal-forcing++/framewise-1step.pt"}
    check_run(Vectors(CAUSAL_FORCING), "framewise_1step", tmp_path, options)
