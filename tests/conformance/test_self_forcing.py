"""Each case is written as a release, and runs through the adapter. Only the noise and umT5's rows are put in."""

import pytest
import torch

from testkit.releases import SELF_FORCING, write_self_forcing
from tests.conformance.vectors import Run, Vectors
from worldsvc.adapters.self_forcing.state import StreamState
from worldsvc.sdk.wan import FewStepSampler, TransformerConfig, WanTransformer, shift_sigma
from worldsvc.slices import finish


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        cases = Vectors.chosen(metafunc.config, SELF_FORCING).cases
        metafunc.parametrize("name", [pytest.param(n, marks=pytest.mark.long) if n == "far" else n for n in cases])


@pytest.fixture(scope="module")
def vectors(pytestconfig):
    return Vectors.chosen(pytestconfig, SELF_FORCING)


def release_and_options(vectors, case):
    options = vectors.options(case)
    preset = "causvid" if case.get("produced_by") == "CausVid" else "self_forcing"
    if "lora" in case:
        preset = "longlive"
        options["lora_alpha"] = case["lora"]["alpha"]
    if "switches" in case:
        options |= {"cache": "recache", "global_sink": case.get("global_sink", True)}
    if case.get("rope") == "cache_relative":
        options["positions"] = "relative"
    if "recompute_context" in case:
        options["window"] = case["recompute_context"] + case["chunk"]
        preset = "krea"
        options["keep_first_frame"] = case["keep_first_frame"]
    if "blend" in case:
        options["blend"] = case["blend"]["steps"]
    return preset, options


def run_case(vectors, name, folder, **where):
    case = vectors.cases[name]
    preset, options = release_and_options(vectors, case)
    run = Run(vectors, write_self_forcing(folder, preset, vectors.folder), options, **where)
    run.take_prompts_from_vectors()
    finish(run.model.open(run.step, {}, 0))
    run.state = StreamState("a", run.step.manager)
    run.videos = []
    changes = [{"frame": 0, **case}, *case.get("switches", ()), *filter(None, [case.get("blend")])]
    for start in range(0, case["frames"], case["chunk"]):
        if start < case.get("prefix_frames", 0):
            given = run.tensor(vectors.arrays["prefix"][None, :, start : start + case["chunk"]])
            finish(run.model.take(run.step, run.state, given))
        else:
            newest = [change for change in changes if change["frame"] <= start][-1]
            run.videos.append(run.advance({"prompt": f"{newest['prompt']} {newest['frame']}"}))
    return run


def test_latents(vectors, name, tmp_path):
    vectors.check_case(name, run_case(vectors, name, tmp_path))


@pytest.mark.parametrize(("steps", "shift"), [((1000, 600, 200), 3), ((1000, 750, 500, 250), 5), ((999, 333, 1), 8)])
def test_timesteps_are_rounded_as_in_the_originals_float32_table(steps, shift):
    unshifted = torch.linspace(1, 0, 1001)
    table = shift * unshifted / (1 + (shift - 1) * unshifted) * 1000
    transformer = WanTransformer(TransformerConfig(8, 8, 1, 1, 1, 1))
    timesteps = FewStepSampler(transformer, steps, warp=True, shift=shift).timesteps
    assert timesteps == [table[1000 - step].item() for step in steps]
    assert timesteps != [1000 * shift_sigma(step / 1000, shift) for step in steps]


def test_the_cache_and_the_frames(vectors, tmp_path):
    vectors.need("sink.cache_k", "vae.frames", "vae.encoded")
    run = run_case(vectors, "sink", tmp_path)
    case = vectors.cases["sink"]
    vectors.check(torch.cat(run.videos, dim=1)[:, : vectors.arrays["vae.frames"].shape[1]], "vae.frames")
    vectors.check(finish(run.model.networks.vae.encode(vectors.arrays["vae.frames"][None]))[0][0], "vae.encoded")
    # The newest chunk is not committed yet, so this is the cache that it saw.
    held = torch.cat([block[-1, :, 0] for block in run.state.kv_cache], dim=1)
    for ours, name in zip(held, ("sink.cache_k", "sink.cache_v"), strict=True):
        expected = vectors.arrays[name].unflatten(0, (case["local_attn_size"], -1))[: -case["chunk"]]
        torch.testing.assert_close(ours, expected.flatten(0, 1), rtol=0, atol=5e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["longlive_relative", "krea"])
def test_bfloat16_stays_within_3_percent(vectors, case, device, tmp_path):
    vectors.need(f"{case}.latents")
    ours = run_case(vectors, case, tmp_path, device=device, dtype=torch.bfloat16).latents.float().cpu()
    expected = vectors.arrays[f"{case}.latents"]
    assert (ours - expected).norm() < 0.03 * expected.norm()
