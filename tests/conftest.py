import math
import os
import signal

import pytest
import torch
from hypothesis import settings

from testkit.dreamzero import CHECKPOINT
from testkit.releases import write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.simulated_gpu import Card
from tests.support.servers import PUPPET, ROOT, Server
from worldsvc.client import Client

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", max_examples=4000, deadline=None, database=None, derandomize=False)
settings.load_profile("seeded")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu(reason): the simulated card cannot run it")
    if config.getoption("--simulated-gpu"):
        from testkit.simulated_gpu.on_import import install_with_torch

        os.environ.update(Card().variables())
        install_with_torch()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if (marker := item.get_closest_marker("real_gpu")) and item.config.getoption("--simulated-gpu"):
        pytest.skip(f"it needs a real card: {marker.args[0]}")


@pytest.fixture(autouse=True)
def patience_with_a_gpu(request, monkeypatch):
    """There a server compiles, and warms up with a whole window, before it is ready."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("worldsvc.testing.server.PATIENCE_S", 300)


@pytest.fixture(autouse=True)
def snapshots_by_count_alone(monkeypatch):
    """For a worker in the test's own process, so that what it does will not depend on the machine's speed."""
    monkeypatch.setattr("worldsvc.worker.sessions.snapshots._LONGEST_REPLAY_S", math.inf)


@pytest.fixture
def simulated(request):
    """The simulated card of this process. Mark the test `gpu`."""
    if not request.config.getoption("--simulated-gpu"):
        pytest.skip("it reads the simulated card; see `make test-simulated`")
    from testkit.simulated_gpu.device import installed

    return installed()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def gradients(no_gradients):
    with torch.enable_grad():
        yield


@pytest.fixture(scope="session")
def shared_server():
    with Server("tabletop", CHECKPOINT, PUPPET, cold=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """It serves the built-in model, the DreamZero test checkpoint and the puppet, and has no sessions."""
    yield shared_server
    shared_server.close_sessions()


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def wire(server):
    """A socket on which the test speaks the session protocol by hand."""
    with server.robot("/v1/session") as connection:
        yield connection


@pytest.fixture(scope="session")
def shared_worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worlds")
    texts = [write_self_forcing(folder / preset, preset) for preset in ("self_forcing", "longlive", "krea")]
    games = [write_matrix_game(folder / variant, variant) for variant in ("universal", "templerun")]
    others = [write_lingbot_world(folder / "lingbot"), write_self_forcing(folder / "causal", "causal_forcing_2step")]
    with Server(*texts, *games, *others, "--option", "size=48x32") as server:
        server.folder = folder
        yield server


@pytest.fixture
def worlds(shared_worlds):
    """It serves tiny releases of the Self-Forcing family, Matrix-Game and LingBot-World."""
    yield shared_worlds
    shared_worlds.close_sessions()


@pytest.fixture(scope="session")
def studio(tmp_path_factory):
    """It serves tiny stock pipelines beside the built-in model, with two LoRAs for each."""
    from testkit.running_cases import saved_pipeline  # Slow to import.

    folder = tmp_path_factory.mktemp("studio")
    names = ["flux", "klein", "stable-audio", "wan-a14b"]
    for name in names:
        saved_pipeline(name, folder)
    with Server(*(folder / name for name in names), "tabletop", "--lora-dir", folder / "loras") as server:
        server.folder = folder
        yield server


@pytest.fixture
def reference_data():
    folder = ROOT.parent / "shared"
    if not (folder / "recordings/droid").is_dir():
        pytest.skip("the DROID recording is not part of the repository, and is not beside it")
    return folder
