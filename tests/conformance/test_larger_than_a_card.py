"""A model whose weights exceed one simulated card is served by a group of such cards."""

import functools

import numpy as np
import pytest
import torch

from testkit.dreamzero import configure, observation, write_random_weights
from testkit.paths import ROOT
from testkit.simulated_gpu import Card
from testkit.simulated_gpu.report import request_report
from tests.support.servers import Server
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings
from worldsvc.worker.models import fitting
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.sizing import PlannedModel, Sizing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]

GIB = 1 << 30
# Each rank has its own simulated card. Ranks that gave it the same name would each plan with half of it.
TWO_CARDS = ("--device", "cuda:0,cuda")
# The default budget leaves a margin that is larger than this model.
FLAGS = ("--dtype", "float32", "--no-compile", "--memory-budget", "cuda=16MiB", "--option", "step_cache=5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """DreamZero, with blocks that outweigh its activations."""
    sizes = {"diffusion_model_cfg": {"dim": 256, "ffn_dim": 8192, "num_layers": 6, "max_chunk_size": 1}}
    return write_random_weights(configure(tmp_path_factory.mktemp("wide") / "model", head=sizes))


@pytest.fixture(scope="module")
def planned(model):
    return PlannedModel.from_adapter(find_adapters([str(model)], {})[0], torch.float32)


@pytest.fixture(scope="module")
def small_card(planned):
    weights = sum(planned.plan.weights.values())
    return Card(gib=Card.context_gib + 0.95 * weights / GIB)


@functools.cache
def actions_on_a_large_card(model):
    with Server(model, "--device", "cuda", *FLAGS) as server:
        return first_actions(server)


def first_actions(server):
    with server.robot() as robot:
        return robot.infer("a", **observation(0))


def rank_reports(server):
    return [request_report(rank["pid"]) for rank in server.stats()["workers"][0]["ranks"]]


def sizing_on(card, planned, **parallel):
    usable = int((card.gib - card.context_gib) * GIB)
    return Sizing([planned], usable, True, False, Settings(parallel=parallel, offload="none"))


def test_one_card_refuses_it(planned, small_card):
    with pytest.raises(StartupError, match="the weights do not fit on cuda:0"):
        fitting.check_plans(sizing_on(small_card, planned), torch.device("cuda", 0), needs_session=False)


@pytest.mark.parametrize("mode", ["tensor", pytest.param("fsdp", marks=pytest.mark.long)])
def test_two_cards_give_a_large_cards_actions(mode, model, planned, small_card):
    expected = actions_on_a_large_card(model)
    flags = [*TWO_CARDS, "--parallel", f"{mode}=2", "--offload", "none", *FLAGS]
    with Server(model, *flags, card=small_card) as server:
        leader, follower = rank_reports(server)
        np.testing.assert_allclose(first_actions(server), expected, rtol=0, atol=2e-4)
    share = sizing_on(small_card, planned, **{mode: 2}).weights_while_serving
    assert leader.allocated_bytes == pytest.approx(share, rel=0.1)  # Constants come on top.
    assert follower.allocated_bytes < leader.allocated_bytes


@pytest.mark.long
@pytest.mark.parametrize("mode", ["tensor", "fsdp"])
def test_dreamzero_14b_starts_on_two_cards_of_32_gb(mode):
    flags = [*TWO_CARDS, "--parallel", f"{mode}=2", "--fp8", "--option", "blank_weights=true"]
    plugin = ROOT / "benchmarks/random_models/plugin"
    with Server("random-dreamzero", *flags, card=Card(31.3, values=False), plugins=[plugin], cold=True) as server:
        _, follower = rank_reports(server)
    assert follower.peak_bytes < 14 * GIB  # Its share, and half of a session.
