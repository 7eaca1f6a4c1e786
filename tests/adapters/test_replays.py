"""A replay decodes only what can still be seen, and leaves a session as its live steps did."""

import numpy as np
import pytest
import torch

from testkit.dreamzero import CHECKPOINT
from testkit.releases import write_matrix_game, write_self_forcing
from tests.support.workers import LocalWorker, failed
from worldsvc.adapters.rollout.state import RolloutState
from worldsvc.diffusion.vae import WanVae
from worldsvc.diffusion.vae.config import WAN_21
from worldsvc.ipc.sessions import RecallStep
from worldsvc.slices import finish
from worldsvc.state import trees


def start(family, folder):
    if family in ("tabletop", "dreamzero"):
        return LocalWorker(folder, CHECKPOINT if family == "dreamzero" else family)
    write = write_matrix_game if family == "universal" else write_self_forcing
    return LocalWorker(folder, write(folder / family, family), options={"size": "16x16"})


def count_decoded_frames(local):
    calls = []
    local.loaded.model.networks.vae.post_quant_conv.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def test_what_the_released_decoder_remembers():
    assert [WAN_21.decoder_memory(exact_taps) for exact_taps in (True, False)] == [38, 44]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["winograd", "plain"])
def test_the_decoder_forgets_exactly_then(dtype, tmp_path):
    """NaN reaches all that depends on a frame, however little."""
    vae = WanVae(start("self_forcing", tmp_path).loaded.model.networks.vae.config).to(dtype)
    latents = torch.zeros(1, vae.config.z_dim, vae.decoder_memory + 3, 1, 1, dtype=dtype)
    latents[:, :, 2] = torch.nan
    _, cache = finish(vae.decode(latents[:, :, :-1]))
    assert any(each.isnan().any() for each in cache)
    _, cache = finish(vae.decode(latents[:, :, -1:], cache))
    assert not any(each.isnan().any() for each in cache)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["self_forcing", "krea", "universal"])
def test_a_long_replay_skips_early_chunks_and_ends_in_the_same_state(family, tmp_path):
    local = start(family, tmp_path)
    local.open("a")
    steps = local.loaded.model.chunks_to_replay(RolloutState(local.record("a").key, local.manager)) + 4
    for _ in range(steps):
        local.step("a")
    expected_last = local.record("a").last_outputs["frames"]["data"]
    items = local.record("a").state.copy_items()
    local.mover.unload(local.record("a"))
    decoded = count_decoded_frames(local)
    again = local.ask(RecallStep(local.metadata["a"])).outputs
    assert len(decoded) == 3 * (steps - 4)
    np.testing.assert_array_equal(again["frames"]["data"], expected_last)
    for name in ("vae_decoder_cache", "anchors"):
        before, after = (trees.flatten(each.get(name))[1] for each in (items, local.record("a").state))
        assert len(before) == len(after) and all(map(torch.equal, before, after))


def test_a_policys_replay_predicts_no_frames_but_the_last_steps(tmp_path):
    local = start("tabletop", tmp_path)
    local.open("a", mode="policy")
    for _ in range(4):
        last = local.step("a", return_frames=True)
    local.mover.unload(local.record("a"))
    decoded = count_decoded_frames(local)
    again = local.ask(RecallStep(local.metadata["a"])).outputs
    assert len(decoded) == 2
    np.testing.assert_array_equal(again["frames"]["data"], last["frames"]["data"])


@pytest.mark.parametrize("family", ["tabletop", "self_forcing", "universal", "dreamzero"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_latents_that_are_not_finite_fail_the_step_and_spoil_nothing(family, value, tmp_path):
    def frames(session):
        return local.step(session, return_frames=True)["frames"]["data"]

    local = start(family, tmp_path)
    for session in ("a", "twin"):
        local.open(session)
    networks = local.loaded.model.networks
    transformer = getattr(networks, "network", networks).transformer
    with transformer.head.register_forward_hook(lambda _, __, output: torch.full_like(output, value)):
        reply = local.answer(local.send_step("a", return_frames=True))
    assert failed(reply) and "not finite" in reply.message
    local.mover.unload(local.record("a"))
    np.testing.assert_array_equal(frames("a"), frames("twin"))
