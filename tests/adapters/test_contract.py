"""Every family keeps the contract."""

import os
from typing import ClassVar
from unittest import mock

import pytest

from testkit.dreamzero import CHECKPOINT, with_robot
from testkit.releases import SMALL, write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.taehv import write_taehv
from testkit.tiny_wan import save_pipeline
from tests.support.servers import ROOT, environment
from worldsvc.testing import AdapterContract

LINGBOT = ROOT / "tests/data/lingbot-va"


@pytest.fixture(scope="module", autouse=True)
def variables_of_our_servers():
    with mock.patch.dict(os.environ, environment(), clear=True):
        yield


def model_fixture(write):
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        return write(tmp_path_factory.mktemp("release"))

    return model


class TestTabletop(AdapterContract):
    model = model_fixture(lambda folder: "tabletop")


class TestDreamZero(AdapterContract):
    model = model_fixture(lambda folder: CHECKPOINT)


@pytest.mark.slow
class TestDreamZeroOnYam(AdapterContract):
    model = model_fixture(lambda folder: with_robot(folder / "yam", "yam/checkpoint"))


@pytest.mark.slow
class TestLingBot(AdapterContract):
    model = model_fixture(lambda folder: LINGBOT / "checkpoint")
    options: ClassVar = {"robot": str(LINGBOT / "options/robot.json")}

    def step_inputs(self, mode, index):
        """At this size most of a planned session is the longest prompt."""
        inputs = super().step_inputs(mode, index)
        return inputs | {"prompt": f"{inputs['prompt']} " * 200}


class TestWan(AdapterContract):
    model = model_fixture(lambda folder: save_pipeline("t2v", folder) and folder)


@pytest.mark.slow
class TestLongLive(AdapterContract):
    """Its cache is Self-Forcing's and CausVid's, with the re-cache on top."""

    model = model_fixture(lambda folder: write_self_forcing(folder, "longlive"))
    options: ClassVar = SMALL | {"window": "9", "positions": "relative"}


@pytest.mark.slow
class TestKrea(AdapterContract):
    model = model_fixture(lambda folder: write_self_forcing(folder, "krea"))
    options = SMALL


@pytest.mark.slow
class TestMatrixGame(AdapterContract):
    model = model_fixture(write_matrix_game)
    options = SMALL


class LingBotWorld(AdapterContract):
    model = model_fixture(write_lingbot_world)
    options: ClassVar = SMALL | {"positions": "relative"}


class CausalForcingWithTaehv(AdapterContract):
    steps = 10  # More than the latent frames that TAEHV keeps.

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("release")
        cls.options = SMALL | {"window": "6", "decoder": "taehv", "taehv": str(write_taehv(folder))}
        return write_self_forcing(folder, "causal_forcing_1step")


@pytest.mark.slow
class TestLingBotWorld(LingBotWorld):
    pass


@pytest.mark.slow
class TestCausalForcingWithTaehv(CausalForcingWithTaehv):
    pass


@pytest.mark.gpu
@pytest.mark.long
class TestLingBotWorldOnAGpu(LingBotWorld):
    device = "cuda:0"


@pytest.mark.gpu
@pytest.mark.long
class TestCausalForcingWithTaehvOnAGpu(CausalForcingWithTaehv):
    device = "cuda:0"
