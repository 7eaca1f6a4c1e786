"""Each rank of a group loads only its share of a model."""

import weakref

import pytest
import torch

from testkit.running_cases import saved_pipeline
from tests.diffusion.test_acceleration import FAMILIES
from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.settings import Settings
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.loading import load_models
from worldsvc.worker.parallel.group import Team
from worldsvc.worker.parallel.weights import keep_some_heads

CPU = torch.device("cpu")
TEAM = Team(size=2, rank=1, devices=None, hosts=None)  # Loading exchanges nothing.


def load(location, split=lambda _: None, is_follower=False):
    adapters = find_adapters([str(location)], {})
    settings = Settings(parallel={"tensor": 2})
    (loaded,) = load_models(adapters, CPU, torch.float32, Workspace(), settings, None, split, is_follower)
    return loaded


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_holds_one_whole_block_at_a_time(family, tmp_path, monkeypatch):
    blocks = []
    whole_matrices = []
    construct = Block.__init__

    def note_block(block, *arguments):
        construct(block, *arguments)
        blocks.append(block)

    def split(module):
        if isinstance(module, Block):
            is_read = [not block.ffn[0].weight.is_meta for block in blocks]
            assert sum(is_read) == len(whole_matrices) + 1
            assert all(matrix() is None for matrix in whole_matrices)
            whole_matrices.append(weakref.ref(module.ffn[0].weight))
            keep_some_heads(module, TEAM)

    monkeypatch.setattr(Block, "__init__", note_block)
    networks = load(FAMILIES[family](tmp_path), split).model.networks
    assert len(whole_matrices) == sum(isinstance(module, Block) for module in networks.modules()) > 1


@pytest.mark.parametrize("family", [*FAMILIES, "flux"])
def test_a_follower_holds_no_encoder_and_has_the_leaders_fingerprint(family, tmp_path):
    if family in FAMILIES:
        location = FAMILIES[family](tmp_path)
    else:
        saved_pipeline(family, tmp_path)
        location = tmp_path / family
    leader = load(location)
    follower = load(location, is_follower=True)
    assert follower.fingerprint == leader.fingerprint
    names = {"text", "text_encoder", "text_encoder_2", "image_encoder"} | ({"vae"} if family in FAMILIES else set())
    unused = [network for name, network in follower.model.networks.named_children() if name in names]
    parameters = [parameter for network in unused for parameter in network.parameters()]
    assert {parameter.untyped_storage().nbytes() for parameter in parameters} == {torch.float32.itemsize}
