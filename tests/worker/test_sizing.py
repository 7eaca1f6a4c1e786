"""What is decided about memory before and at start-up, on simulated cards and at the released sizes."""

import json
import re

import pytest
import torch

from testkit.dreamzero import CHECKPOINT
from testkit.releases import SMALL, write_self_forcing
from testkit.simulated_gpu import Card
from tests.diffusion.test_acceleration import FAMILIES
from tests.support.hub import hub, unreachable_hub
from tests.support.servers import Server, python, worldsvc
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.diffusion.weights.offload import Offload
from worldsvc.ipc.sharing import Sharing
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings
from worldsvc.worker import devices
from worldsvc.worker.memory import limits
from worldsvc.worker.models import fitting
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.sizing import PlannedModel, Sizing

GIB = 1 << 30
SELF_FORCING = "gdhe17/Self-Forcing"
KREA = "krea/krea-realtime-video"
CPU = torch.device("cpu")


def sizing_of(model, gib, budget=None, is_gpu=True, dtype=torch.bfloat16, **settings):
    models = [PlannedModel.from_adapter(each, dtype) for each in find_adapters([str(model)], {})]
    memory = int(gib * GIB) - devices.CUDA_CONTEXT_BYTES
    return Sizing(models, memory, is_gpu, True, Settings(**settings)).resolve_offload(budget)


@pytest.mark.parametrize(
    ("gib", "offload", "sessions"), [(23.5, "text-encoder", 2), (31.4, "none", 1), (47.4, "none", 4), (79.2, "none", 8)]
)
def test_the_text_encoder_leaves_only_when_no_session_would_fit(gib, offload, sessions):
    sizing = sizing_of(SELF_FORCING, gib)
    assert (sizing.settings.offload, sizing.budget // sizing.session) == (offload, sessions)


def test_it_also_leaves_for_a_budget_that_was_given_but_never_against_a_flag():
    assert sizing_of(SELF_FORCING, 31.4, budget=20 * GIB).settings.offload == "text-encoder"
    assert sizing_of(SELF_FORCING, 23.5, offload="none").settings.offload == "none"
    assert sizing_of(SELF_FORCING, 23.5, is_gpu=False).settings.offload == "none"


@pytest.mark.parametrize("family", ["self_forcing", "matrix_game", "dreamzero", "tabletop"])
@pytest.mark.parametrize("mode", ["text-encoder", "components", "layers"])
def test_the_plan_knows_which_weights_offload_moves(family, mode, tmp_path):
    location = FAMILIES[family](tmp_path)
    sizing = sizing_of(location, 1, offload=mode)
    with Offload(mode, 1, CPU, None).loading() as offload:
        model = find_adapters([str(location)], {})[0].load(CPU, torch.bfloat16, Workspace())
    offload.release()
    assert sizing.weights_while_serving == sum(each.nbytes for each in tensors_of(model.networks))
    assert sizing.weights_while_loading - sizing.weights_while_serving == offload.peak_bytes


def test_planning_leaves_a_fingerprint_as_it_was():
    (adapter,) = find_adapters([str(CHECKPOINT)], {})
    before = adapter.fingerprint()
    PlannedModel.from_adapter(adapter, torch.float32).adapter.plan(torch.float32, "this reads the tokenizer")
    assert adapter.fingerprint() == before


@pytest.mark.parametrize(
    ("model", "gib", "settings", "said"),
    [
        (SELF_FORCING, 23.5, {"offload": "none"}, "no session fits on cpu.*help: --offload text-encoder, or a card"),
        (SELF_FORCING, 11.7, {}, "no session fits on cpu.*a session 6.7 GiB. What would help: a card with more"),
        (KREA, 23.5, {}, "the weights do not fit on cpu.*help: --offload layers, or --parallel tensor=4, or a card"),
        (KREA, 23.5, {"cuda_graphs": True}, "or --parallel fsdp=4, or a card"),
        (KREA, 15.5, {"parallel": {"tensor": 2}}, "the weights take 16.1 GiB.*help: a card"),
        (KREA, 23.5, {"parallel": {"ulysses": 2}}, "the weights take 27.2 GiB.*help: --parallel tensor=4, or a card"),
    ],
)
def test_a_refusal_names_only_what_would_help(model, gib, settings, said, monkeypatch):
    monkeypatch.setattr(limits, "total_memory", lambda: 128 * GIB)
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    with pytest.raises(StartupError, match=said):
        fitting.check_plans(sizing_of(model, gib, **settings), CPU, needs_session=True)


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"fsdp": 2}, {"guidance": 2, "tensor": 2}])
def test_a_group_is_judged_by_its_leaders_share(parallel, monkeypatch):
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    with pytest.raises(StartupError, match="the weights do not fit"):
        fitting.check_plans(sizing_of(KREA, 31.3, offload="none"), CPU, needs_session=True)
    fitting.check_plans(sizing_of(KREA, 31.3, offload="none", parallel=parallel), CPU, needs_session=True)


def test_workers_on_one_host_pin_their_weights_side_by_side(monkeypatch):
    monkeypatch.setattr(limits, "total_memory", lambda: 64 * GIB)
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    with pytest.raises(StartupError, match=r"take 84\.\d GiB, and the host has 64\.0 GiB"):
        fitting.check_plans(sizing_of(SELF_FORCING, 23.5), CPU, True, Sharing(host=8))


def test_a_plan_that_fails_is_left_for_loading_to_explain(monkeypatch):
    (adapter,) = find_adapters([str(CHECKPOINT)], {})
    monkeypatch.setattr(type(adapter), "outline", lambda _: {}["a size"])
    sizing = Sizing([PlannedModel.from_adapter(adapter, torch.bfloat16)], GIB, True, True, Settings(offload="layers"))
    assert not sizing.knows_device_weights and sizing.offloaded_weights == 0


def test_offloaded_weights_must_fit_the_host(monkeypatch):
    monkeypatch.setattr(limits, "total_memory", lambda: 8 * GIB)
    monkeypatch.setattr("worldsvc.repository.Repository.is_offline", True)
    with pytest.raises(StartupError, match=r"take 10\.6 GiB, and the host has 8\.0 GiB; use --offload-to disk"):
        fitting.check_plans(sizing_of(SELF_FORCING, 23.5), CPU, needs_session=True)
    fitting.check_plans(sizing_of(SELF_FORCING, 23.5, offload_to="disk"), CPU, needs_session=True)


@pytest.mark.slow
@pytest.mark.skipif(limits.total_memory() > 70 * GIB, reason="this machine could hold it")
def test_weights_that_cannot_fit_are_refused_before_any_download(tmp_path):
    with unreachable_hub() as address:  # A download would be refused too, but in other words.
        variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        result = worldsvc("serve", KREA, "--port", 0, "--device", "cpu", "--state-dir", tmp_path / "state", **variables)
    (line,) = result.stderr.splitlines()
    assert re.search(r"do not fit on cpu.*the weights take 7\d\.\d GiB.*--dtype bfloat16.*in float32", line)


@pytest.mark.slow
def test_a_release_that_is_smaller_than_its_name_says_is_served(tmp_path):
    write_self_forcing(tmp_path / "hub" / KREA, "krea")
    options = ["--option", f"base_model={KREA}", "--option", f"size={SMALL['size']}"]
    with hub(tmp_path / "hub") as (address, downloads):
        variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        for name in ("config.json", "vae_config.json"):  # The tiny release needs them, and no real one does.
            python(f"import huggingface_hub; huggingface_hub.hf_hub_download({KREA!r}, {name!r})", **variables)
        with Server(KREA, "--device", "cpu", *options, **variables) as server:
            said = server.log
    assert f"{KREA}/krea-realtime-video-14b.safetensors" in downloads
    assert said.index("running on cpu") < said.index("downloading")


def test_a_torch_that_finds_no_gpu_says_which_driver_it_needs(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    said = devices.explain(CPU, torch.float32, "auto", "auto")
    assert re.fullmatch(r"running on cpu .*driver 580 or later.*; in float32, the default on a CPU", said)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # As it is with an older driver.
    with pytest.raises(StartupError, match="driver 580 or later"):
        devices.choose_device("cuda")
    assert "as --device says; in float16, as --dtype says" in devices.explain(CPU, torch.float16, "cpu", "float16")


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["auto", "layers"])
def test_plan_and_serve_give_the_same_budget(offload, tmp_path):
    flags = [write_self_forcing(tmp_path), "--option", f"size={SMALL['size']}", "--option", "window=6"]
    flags += ["--offload", offload]
    plan = json.loads(worldsvc("plan", *flags, "--memory", "1GiB", "--json").stdout)["bfloat16"]
    with Server(*flags, "--no-compile", card=Card(gib=1)) as server:
        served = server.stats()["devices"]["cuda:0"]
    assert served["weights"] == plan["weights_on_device"]
    assert 0 <= plan["budget"] - served["budget"] < 1 << 20  # Each of a toy's tensors is rounded up to 512 bytes.


@pytest.mark.slow
def test_a_server_with_no_room_for_a_session_starts_only_if_the_budget_was_given(tmp_path):
    card = Card(gib=0.875)  # Its context and the margin take all of this.
    result = worldsvc("serve", "--port", 0, "--state-dir", tmp_path, card=card)
    assert result.returncode == 1
    assert "no session fits on cuda:0" in result.stderr
    with Server("--memory-budget", "cuda=0", "--no-compile", card=card) as server:
        assert "no session of tabletop fits in the budget of 0 B" in server.log
    made = worldsvc("generate", "--prompt", "red", "--frames", 5, "--output", tmp_path / "clip.npy", card=card)
    assert made.returncode == 0, made.stderr
    assert "warming up" not in made.stderr


def test_pinned_weights_take_their_own_size_and_come_back_equal():
    printed = python(
        """
        import torch
        from testkit.simulated_gpu.device import installed
        from worldsvc.diffusion.transfers import Pinned

        weight = torch.randn(1536, 8960).bfloat16()
        pinned = Pinned(weight)
        print(installed().report().pinned_bytes == weight.nbytes)
        print(torch.equal(pinned.send(torch.device("cuda", 0)).cpu(), weight))
        """,
        card=Card(),
    )
    assert printed.split() == ["True", "True"]
