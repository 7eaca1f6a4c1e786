"""Each case's weights are saved as the original's are, and loaded as a user's would be. The encoder is not used."""

import pytest
import torch

from testkit.releases import read
from testkit.taehv import TAEHV, draw_taehv
from tests.conformance.vectors import Vectors
from worldsvc.sdk.wan import Taehv, TaehvConfig, TaehvFile
from worldsvc.slices import finish


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        cases = Vectors.chosen(metafunc.config, TAEHV).cases
        metafunc.parametrize("name", [name for name, case in cases.items() if case["operation"] == "decode"])


@pytest.fixture(scope="module")
def vectors(pytestconfig):
    return Vectors.chosen(pytestconfig, TAEHV)


def load_case(vectors, name, folder, device="cpu", dtype=torch.float32):
    """The network, and the case's latents."""
    case = vectors.cases[name]
    weights = draw_taehv(case, vectors.folder)
    assert sum(each.double().sum() for each in weights.values()) == pytest.approx(case["weights_sum"], abs=1e-3)
    torch.save(weights, folder / f"{case['model']}.pth")
    latents = vectors.arrays[case["input"]][None].to(device, dtype)
    file = TaehvFile.find(str(folder / f"{case['model']}.pth"), z_dim=latents.shape[1])
    with torch.device("meta"):
        network = Taehv(file.config())
    file.load_into(network, torch.device(device), dtype)
    return network, latents


def test_decode(vectors, name, tmp_path):
    case = vectors.cases[name]
    network, latents = load_case(vectors, name, tmp_path)
    videos = []
    cache = ()
    for chunk in latents.split(case["chunks"], dim=2):
        video, cache = finish(network.decode(chunk, cache))
        videos.append(video[0])
    assert [video.shape[1] for video in videos] == case["frames_per_chunk"]
    vectors.check((torch.cat(videos, dim=1) + 1) / 2, f"{name}.frames")
    for which, memory in {"first": cache[0], "last": cache[-1]}.items():
        if (expected := f"{name}.memory_{which}") in vectors.arrays:
            vectors.check(memory[0, 0].permute(2, 0, 1).view_as(vectors.arrays[expected]), expected)
    assert torch.equal(finish(network.decode(latents))[0][0], torch.cat(videos, dim=1))
    assert sum(each.numel() for each in cache) == network.config.cache_elements(*video.shape[3:])


def test_eight_latents_rebuild_the_cache_and_seven_do_not(vectors, tmp_path):
    vectors.need("taew2_1_decode.frames")
    network, _ = load_case(vectors, "taew2_1_decode", tmp_path)
    latents = torch.randn(1, 16, 11, 2, 2, generator=torch.Generator().manual_seed(0))
    whole, eight, seven = (finish(network.decode(latents[:, :, -count:]))[1] for count in (11, Taehv.decoder_memory, 7))
    assert all(map(torch.equal, whole, eight))
    assert not all(map(torch.equal, whole, seven))


@pytest.mark.gpu
def test_beside_bfloat16_it_runs_in_float16_and_stays_within_a_level(vectors, tmp_path):
    vectors.need("taew2_1_decode.frames")
    network, _ = load_case(vectors, "taew2_1_decode", tmp_path, "cuda", torch.bfloat16)
    video, _ = finish(network.decode(vectors.arrays["taew2_1.latents"][None].cuda()))
    assert video.dtype == torch.float16
    vectors.check((video[0].float() + 1) / 2, "taew2_1_decode.frames", 1 / 255)


def test_the_released_sizes():
    for model, keys in read(TAEHV / "keys.json").items():
        config = TaehvConfig(keys["latent_channels"], keys["patch_size"], is_super=model.endswith("super"))
        with torch.device("meta"):
            shapes = {config.stored_name(name): list(each.shape) for name, each in Taehv(config).named_parameters()}
        assert shapes == {name: shape for name, shape in keys["tensors"].items() if name.startswith("decoder.")}
    assert 2 * TaehvConfig(16, 1).cache_elements(480, 832) == 67_092_480
