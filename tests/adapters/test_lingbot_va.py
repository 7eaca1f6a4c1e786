"""LingBot-VA in a session, under a controller, and with input that is wrong."""

import json
import shutil

import numpy as np
import pytest

from tests.support.lingbot import CHECKPOINT, VECTORS, Case, as_rows
from tests.support.servers import Server
from tests.support.tick_link import HZ, TickLink
from worldsvc.adapters.lingbot_va.robot import PRESETS
from worldsvc.client import Client, Controller
from worldsvc.protocol.errors import StartupError
from worldsvc.worker.models.discovery import find_adapters

CASE = Case(VECTORS / "options")
RESET, FIRST, COMMIT, SECOND, LATER_COMMIT, *_ = CASE.events
(CAMERA,) = CASE.robot["obs_cam_keys"]


@pytest.fixture(scope="module")
def shared_server():
    with Server(CHECKPOINT, "--option", f"robot={CASE.robot_file}") as server:
        yield server


def adapter(folder=CHECKPOINT, **options):
    return find_adapters([str(folder)], {name: str(each) for name, each in options.items()})[0]


@pytest.mark.parametrize("says_what_it_did", [False, True])
def test_a_step_of_the_policy_is_a_commit_and_a_prediction(server, client, says_what_it_did):
    session = client.open(prompt=RESET["prompt"])
    with server.robot() as robot:
        robot.ask(CASE.request(RESET))
        action = robot.ask(CASE.request(FIRST))["action"]
        rows = session.step(**CASE.clips(FIRST)).actions
        assert np.array_equal(rows, as_rows(action[:, 1:]))
        for is_first, event in zip((True, False), (COMMIT, LATER_COMMIT), strict=True):
            executed = action.copy()
            executed[:, is_first:] += 0.1 * says_what_it_did
            robot.ask(CASE.request(event) | {"state": executed})
            action = robot.ask(CASE.request(SECOND))["action"]
            told = {"executed": as_rows(executed[:, is_first:])} if says_what_it_did else {}
            np.testing.assert_allclose(session.step(**CASE.clips(event), **told).actions, as_rows(action), atol=1e-4)


def test_a_controller_sends_whole_latent_frames_and_what_was_really_carried_out(server):
    frame = CASE.clips(FIRST)[CAMERA][0]
    with TickLink(server.url, delay=1) as link, Client(link.url) as client:
        with Controller(client.open(), hz=HZ, timeout=1000, action_kind="position") as robot:
            actions = [link.act(robot, **{CAMERA: np.full_like(frame, tick)}) for tick in range(30)]
        assert robot.report.held <= 1  # The first chunk is one latent frame long, and so has no room for the delay.
    later = [step["inputs"] for step in link.steps[1:]]
    executed = np.concatenate([inputs["executed"] for inputs in later])
    assert len(executed) >= 24 and np.array_equal(executed, actions[: len(executed)])
    assert np.concatenate([inputs[CAMERA] for inputs in later])[:, 0, 0, 0].tolist() == list(
        range(1, len(executed) + 1)
    )
    assert all(len(inputs["executed"]) % 4 == 0 for inputs in later)


@pytest.mark.parametrize(
    ("before", "request_", "cause"),
    [
        ([], CASE.request(FIRST), "`reset` true"),
        ([], {"reset": True}, "prompt: missing"),
        ([RESET], {"obs": {}}, f"{CAMERA}: missing"),
        ([RESET], {"obs": 7}, "obs: expected a map"),
        ([RESET], CASE.request(COMMIT), "begins with a prediction"),
        ([RESET, FIRST], CASE.request(FIRST), "followed by a commit"),
        ([RESET, FIRST], CASE.request(COMMIT) | {"obs": CASE.request(COMMIT)["obs"][:3]}, "groups of 4 frames"),
        ([RESET, FIRST], CASE.request(LATER_COMMIT), "expected 3 x 4 control steps"),
        ([RESET, FIRST], CASE.request(COMMIT) | {"state": np.zeros((7, 2, 4))}, "[16, frames, 4]"),
        ([RESET, FIRST], CASE.request(COMMIT) | {"state": None}, "state: expected"),
        ([RESET, FIRST, COMMIT], CASE.request(COMMIT) | {"obs": []}, "groups of 4 frames"),
    ],
)
def test_a_request_out_of_order_or_out_of_shape_is_refused_with_its_cause(server, before, request_, cause):
    with server.robot() as robot:
        for event in before:
            assert "server_timing" in robot.ask(CASE.request(event))
        assert cause in robot.ask(request_)


def test_a_release_knows_its_robot_and_any_other_checkpoint_is_told(tmp_path):
    release = tmp_path / "lingbot-va-posttrain-libero-long"
    shutil.copytree(CHECKPOINT, release)
    assert adapter(release).describe().modes["policy"].outputs["actions"].shape == (16, 7)
    with pytest.raises(StartupError, match="--option robot=, with one of demo, franka, libero, robotwin"):
        adapter()
    tokens = {name: adapter(robot=name)._config.frame_tokens for name in PRESETS}
    assert tokens == {"robotwin": 120, "libero": 32, "franka": 210, "demo": 128}


def test_a_post_trained_transformer_takes_the_rest_from_its_base(tmp_path):
    shutil.copytree(CHECKPOINT / "transformer", tmp_path / "transformer")
    assert adapter(tmp_path, robot="demo", base_model=CHECKPOINT)._config == adapter(robot="demo")._config


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hieght": 32}, "did you mean height"),
        ({"height": 40}, "multiple of 16"),
        ({"env_type": "robotwin_tshape"}, "three cameras"),
        ({"guidance_scale": 1}, "action guidance needs video guidance"),
        ({"used_action_channel_ids": [30]}, "below action_dim"),
        ({"video_exec_step": 9}, "video_exec_step"),
    ],
)
def test_a_wrong_robot_file_is_refused_with_its_cause(tmp_path, change, cause):
    (tmp_path / "mine.json").write_text(json.dumps(CASE.robot | change))
    with pytest.raises(StartupError, match=cause):
        adapter(robot=tmp_path / "mine.json")
