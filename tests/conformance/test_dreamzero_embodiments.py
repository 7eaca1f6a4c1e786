"""DreamZero on other robots than DROID, against what the original's policy class computed."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file

from testkit.dreamzero import CHECKPOINT, EMBODIMENTS, TOLERANCE, Local, with_robot
from tests.support.servers import OMNI, Server
from worldsvc.adapters.dreamzero import observation
from worldsvc.client import Controller
from worldsvc.protocol.errors import StartupError
from worldsvc.worker.models.discovery import find_adapters

YAM = load_file(EMBODIMENTS / "yam/episode.safetensors")
EVENTS = json.loads((EMBODIMENTS / "yam/episode.json").read_text())["events"]
CASES = json.loads((EMBODIMENTS / "transforms/cases.json").read_text())
CASE_ARRAYS = load_file(EMBODIMENTS / "transforms/cases.safetensors")
LORA_ACTIONS = load_file(EMBODIMENTS / "yam/lora.safetensors")


def readings(arrays, prefix):
    under = {name.removeprefix(f"{prefix}/"): each for name, each in arrays.items() if name.startswith(f"{prefix}/")}
    return {name: each for name, each in under.items() if name.startswith(("video.", "state."))}


def yam_call(index):
    return readings(YAM, f"{index:02}") | {"prompt": EVENTS[index]["prompt"]}


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def edit(folder, change):
    """`change` is given the robot's transforms by their kinds, conf.yaml, and metadata.json."""
    conf_file, metadata_file = folder / "experiment_cfg/conf.yaml", folder / "experiment_cfg/metadata.json"
    conf, metadata = yaml.safe_load(conf_file.read_text()), json.loads(metadata_file.read_text())
    transforms = {each["_target_"].rpartition(".")[2]: each for each in conf["transforms"]["yam"]["transforms"]}
    change(transforms, conf, metadata)
    conf_file.write_text(yaml.safe_dump(conf))
    metadata_file.write_text(json.dumps(metadata))


@pytest.fixture
def yam(tmp_path):
    return with_robot(tmp_path / "yam", "yam/checkpoint")


@pytest.fixture
def lora(tmp_path):
    folder = shutil.copytree(EMBODIMENTS / "yam/checkpoint-lora", tmp_path / "lora")
    shutil.copytree(CHECKPOINT / "tokenizer", folder / "tokenizer")
    return folder


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    cases = [with_robot(folder / name, f"transforms/{name}") for name in CASES]
    with Server(with_robot(folder / "yam", "yam/checkpoint"), *cases) as server:
        yield server


def test_the_yam_episode_through_a_socket(server):
    with server.robot() as robot:
        assert list(robot.metadata["actions"].values()) == [6, 1, 6, 1]
        assert {*robot.metadata["cameras"], *robot.metadata["state"], "prompt"} == set(yam_call(0))
        for index, event in enumerate(EVENTS):
            if event["frames"] == 1:
                robot.ask({"endpoint": "reset"})
            assert_close(robot.infer("a", **yam_call(index)), YAM[f"{index:02}/actions"])


@pytest.mark.parametrize("name", CASES)
def test_each_layout_and_normalisation_through_a_socket(server, name):
    request = readings(CASE_ARRAYS, name) | {CASES[name]["language_key"]: CASES[name]["prompt"]}
    with server.robot(model=name) as robot:
        assert_close(robot.ask(request)["actions"], CASE_ARRAYS[f"{name}/actions"])


@pytest.mark.parametrize("name", CASES)
def test_the_state_is_the_originals_and_held_actions_are_normalised_back(tmp_path, name):
    (adapter,) = find_adapters([str(with_robot(tmp_path / name, f"transforms/{name}"))], {})
    config = adapter._config
    inputs = {key: each[0] for key, each in readings(CASE_ARRAYS, name).items()}
    assert_close(observation.normalise_state(inputs, config)[0].numpy(), np.float32(CASE_ARRAYS[f"{name}/state"]), 1e-6)
    actions = CASE_ARRAYS[f"{name}/actions"]
    normalised = torch.from_numpy(observation.normalise_actions(actions, inputs, config))
    assert_close(observation.restore_actions(normalised[None], inputs, config), actions, 1e-6)


def test_no_prompt_is_the_default_instruction_and_an_empty_one_stays_empty(server, client):
    inputs = readings(YAM, "00")
    prompts = {"default": "Perform the default behavior.", "absent": None, "empty": ""}
    with server.robot() as robot:
        default, absent, empty = (robot.infer(name, **inputs, prompt=prompt) for name, prompt in prompts.items())
    assert np.array_equal(default, absent) and not np.array_equal(default, empty)
    assert np.array_equal(client.open().step(**inputs).actions, default)


@pytest.mark.parametrize("key", ["state.left_gripper_pos", "video.left_camera-images-rgb"])
def test_a_missing_reading_is_refused(server, key):
    with server.robot(OMNI) as robot:
        robot.infer("a", **yam_call(0))
        assert robot.infer("a", **yam_call(1) | {key: None})["message"].startswith(f"{key}: missing")


def test_the_safe_action_goes_by_each_fields_kind_and_is_not_guessed(client):
    kinds = {model["name"]: model["modes"]["policy"]["policy"]["action_kind"] for model in client.models}
    assert kinds["yam"] == "position" and kinds["two_cameras"] is None
    assert kinds["agibot"] == ["position"] * 20 + ["velocity"] * 2
    with Controller(client.open(), hz=30, timeout=60) as robot:
        assert_close(robot.act(**yam_call(0)), YAM["00/actions"][0])


@pytest.mark.parametrize("base_is", ["named", "beside it"])
def test_a_lora_goes_on_the_dreamzero_checkpoint_that_it_was_trained_on(lora, base_is):
    if base_is == "beside it":
        lora.with_name("DreamZero-AgiBot").symlink_to(CHECKPOINT)
    model = Local(lora, **{"base_model": str(CHECKPOINT)} if base_is == "named" else {})
    for index in range(3):
        assert_close(model.infer(yam_call(index))["actions"], LORA_ACTIONS[f"{index:02}/actions"])


@pytest.mark.parametrize("base", [None, "no DreamZero", "a LoRA"])
def test_a_lora_without_its_base_is_refused(lora, tmp_path, base):
    edit(lora, lambda transforms, conf, metadata: conf.update(pretrained_model_path="/training/run-7"))
    options = {} if base is None else {"base_model": str(lora if base == "a LoRA" else tmp_path)}
    with pytest.raises(StartupError, match=r"trained on .* /training/run-7.*--option base_model="):
        Local(lora, **options)


def test_options_choose_among_robots_and_give_an_unknown_one_its_template(yam):
    def add_a_robot(transforms, conf, metadata):
        conf["transforms"]["mine"] = conf["transforms"]["yam"]
        metadata["mine"] = metadata["yam"] | {"embodiment_tag": "mine"}

    edit(yam, add_a_robot)
    for options, cause in [
        ({}, r"--option embodiment=yam\|mine"),
        ({"embodiment": "other"}, "only yam, mine"),
        ({"embodiment": "mine"}, "--option template="),
        ({"embodiment": "mine", "template": "a robot"}, "must have {prompt}"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Local(yam, **options)
    template = EVENTS[0]["text"].replace(EVENTS[0]["prompt"].lower(), "{prompt}")
    assert_close(Local(yam, embodiment="mine", template=template).infer(yam_call(0))["actions"], YAM["00/actions"])


UNSUPPORTED = {
    "relative_action_keys": lambda transforms, conf, metadata: conf.update(relative_action_keys=None),
    "relative_action_per_horizon": lambda transforms, conf, metadata: conf.update(relative_action_per_horizon=True),
    "no state has its name": lambda transforms, *_: transforms["ConcatTransform"]["state_concat_order"].pop(),
    "PerHorizon": lambda transforms, *_: transforms["VideoToNumpy"].update(_target_="a.PerHorizonActionTransform"),
    "SinCos": lambda transforms, *_: transforms["VideoToNumpy"].update(_target_="a.StateActionSinCosTransform"),
    "target_rotations": lambda transforms, *_: transforms["StateActionTransform"].update(target_rotations={"a": "b"}),
    "backend": lambda transforms, *_: transforms["VideoCrop"].update(backend="albumentations"),
    "interpolation": lambda transforms, *_: transforms["VideoResize"].update(interpolation="cubic"),
    "by scale": lambda transforms, *_: transforms["StateActionTransform"]["normalization_modes"].update(
        {"action.left_joint_pos": "scale"}
    ),
    "one resolution": lambda transforms, conf, metadata: metadata["yam"]["modalities"]["video"][
        "top_camera-images-rgb"
    ].update(resolution=[64, 48]),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_would_give_wrong_actions_is_refused_at_the_start(yam, cause):
    edit(yam, UNSUPPORTED[cause])
    with pytest.raises(StartupError, match=cause):
        find_adapters([str(yam)], {})
