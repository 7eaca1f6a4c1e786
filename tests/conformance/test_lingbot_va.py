"""LingBot-VA against what its authors' server answered."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.lingbot import TOLERANCE, VECTORS, Case, as_rows
from tests.support.servers import Server
from worldsvc.adapters.lingbot_va import config, networks, robot
from worldsvc.adapters.lingbot_va.model import State
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.vae.config import WAN_22
from worldsvc.sdk.adapter import Step
from worldsvc.server.validation import validate
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager
from worldsvc.worker.models.discovery import find_adapters


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        folder = Path(metafunc.config.getoption("--vectors") or VECTORS)
        folders = sorted(file.parent for file in folder.glob("*/robot.json"))
        metafunc.parametrize("case", [Case(each) for each in folders], ids=[each.name for each in folders])


def play(case, has_stored_noise, device="cpu", dtype=torch.float32):
    """Each event of a prediction or a commit, with its outputs and the session's state."""
    (adapter,) = find_adapters([str(case.checkpoint)], {"robot": str(case.robot_file)})
    model = adapter.load(torch.device(device), dtype, Workspace())
    fields = adapter.describe().modes["half_rounds"].inputs
    for event in case.events:
        if event["kind"] == "reset":
            prompt = event["prompt"]
            step = Step("a", SessionStateManager(), "half_rounds")
            finish(model.open(step, {}, None))
            continue
        inputs = case.clips(event) | {"prompt": prompt}
        if event["kind"] == "commit":
            inputs |= {"commit": True, "executed": as_rows(case.array(event, "state"))}
        elif has_stored_noise:
            video, actions = (torch.tensor(case.array(event, f"noise_{each}")).float() for each in ("video", "action"))
            noise = video[None].to(device), actions.permute(1, 2, 0).to(device)
            model.noise = lambda state, noise=noise: noise
        yield event, finish(model.step(step, validate(inputs, fields))), State("a", step.manager)


def test_the_actions_are_the_originals(case):
    for event, outputs, state in play(case, has_stored_noise=True):
        assert state.position == event["position_after"]
        observed = state.kv_cache[: len(state.kv_cache) - state.predicted_entries]
        assert sum(entry[0].shape[3] for entry in observed) == event["observed_tokens"]
        if event["kind"] == "infer":
            np.testing.assert_allclose(
                outputs["action"], case.array(event, "action"), rtol=0, atol=TOLERANCE, strict=True
            )


@pytest.mark.parametrize(
    "name", ["options", *(pytest.param(each, marks=pytest.mark.slow) for each in ("robotwin", "libero"))]
)
def test_the_authors_requests_give_the_same_through_a_socket_and_each_connection_has_its_own_history(name):
    """The server draws its own noise, so its replies are compared with those of the model that the vectors check."""
    case = Case(VECTORS / name)
    expected = {event["index"]: outputs for event, outputs, _ in play(case, has_stored_noise=False)}
    with Server(case.checkpoint, "--option", f"robot={case.robot_file}") as server:
        with server.robot() as first, server.robot() as second:
            assert first.metadata == {}
            for event in case.events:
                for client in (first, second):
                    reply = client.ask(case.request(event))
                    assert ("prev_total_ms" in reply.pop("server_timing")) == (event["index"] > 0)
                    np.testing.assert_equal(reply, expected.get(event["index"], {}))
            assert len(server.stats()["sessions"]) == 2
        assert "Traceback" not in server.log


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, TOLERANCE), (torch.bfloat16, 0.1)])
def test_it_runs_on_a_gpu(dtype, tolerance, monkeypatch):
    """The original in bfloat16 is 0.07 from its float32 result."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = Case(VECTORS / "options")
    for event, outputs, _ in play(case, has_stored_noise=True, device="cuda", dtype=dtype):
        if event["kind"] == "infer":
            np.testing.assert_allclose(outputs["action"], case.array(event, "action"), rtol=0, atol=tolerance)


def test_the_released_names_and_shapes_are_all_used_but_the_second_text_embedder():
    listed = json.loads((VECTORS / "keys.json").read_text())["tensors"]
    released = {name.format(i=layer): tuple(shape) for name, shape in listed.items() for layer in range(30)}
    sizes = config.LingBotConfig(config._Transformer().resolve(), WAN_22, {}, robot.read_robot("robotwin", ""))
    with torch.device("meta"):
        ours = networks.Networks(sizes)
    wanted = {}
    for network, locate in {
        ours.transformer: networks.locate_in_transformer,
        ours.actions: networks.locate_action_layer,
    }.items():
        for name, parameter in network.named_parameters():
            source = locate(name, tuple(parameter.shape))
            wanted |= {source: tuple(parameter.shape)} if isinstance(source, str) else {source.name: source.shape}
    assert wanted == {name: shape for name, shape in released.items() if "action.text_embedder" not in name}
    assert (sizes.cached_tokens, sizes.video_tokens, sizes.action_tokens) == (9792, 240, 32)
