"""New weights never strand the sessions that were made with the earlier ones."""

import shlex
import shutil

import numpy as np
import pytest
import torch

from tests.support.servers import OMNI, Server, run_module
from worldsvc.adapters.tabletop import TabletopEnv
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.adapters.tabletop.training import checkpoints
from worldsvc.adapters.tabletop.training.__main__ import Trainer
from worldsvc.client import Client, ServiceError
from worldsvc.repository import fingerprint_of

SHIPPED = TabletopAdapter.built_in
RELEASED_FINGERPRINTS = {"511e3cf3cba2098f04aff7b29eb79aac"}  # Add that of each release's weights, and remove none.
SEEN = TabletopEnv().reset(seed=0)[0]
MOVES = np.ones((4, 2))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_released_checkpoint_is_still_shipped():
    folders = [SHIPPED, *checkpoints.earlier_checkpoints(SHIPPED)]
    shipped = {fingerprint_of(sorted(folder.iterdir())) for folder in folders}
    assert shipped >= RELEASED_FINGERPRINTS, (
        "The built-in weights have been replaced, and users' stored sessions need the released ones. Restore them, and "
        "replace them with `make train ARGS='export --output adapters/tabletop/weights'`. That keeps the released "
        "files in a folder beside the new ones, which must be committed too."
    )
    assert fingerprint_of(sorted(SHIPPED.iterdir())) in RELEASED_FINGERPRINTS, "list the new weights' fingerprint"


def test_each_replaced_checkpoint_is_kept_once_and_other_files_stay(tmp_path):
    output = tmp_path / "checkpoint"
    output.mkdir()
    (output / "notes").write_text("mine")
    for weights in ("first", "first", "second", "first", "third"):
        (new := tmp_path / "new").mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            (new / name).write_text(weights)
        checkpoints.install(new, output)
    kept = [(folder / "model.safetensors").read_text() for folder in checkpoints.earlier_checkpoints(output)]
    assert sorted(kept) == ["first", "second"]
    assert [(output / name).read_text() for name in ("model.safetensors", "notes")] == ["third", "mine"]


def test_the_built_in_folder_is_served_by_its_name():
    assert checkpoints.serve_command(SHIPPED).split()[:3] == ["worldsvc", "serve", "tabletop"]


@pytest.mark.long
def test_sessions_go_on_with_the_weights_that_training_has_replaced(tmp_path):
    """`output` begins as a copy of the built-in folder, so it stands for that too."""
    output = shutil.copytree(SHIPPED, tmp_path / "weights")
    state = ("--state-dir", tmp_path / "state")
    with Server("tabletop", *state) as server, Client(server.url) as client, server.robot() as robot:
        session = client.open("play", image=SEEN["image"], seed=0)
        session.step(actions=MOVES)
        expected_frames = session.fork().step(actions=MOVES).frames
        robot.infer("stored", **SEEN)
        robot.infer("control", **SEEN)
        expected_actions = robot.infer("control", **SEEN)

    for part, module in Trainer(tmp_path).modules.items():
        torch.save({"model": module.state_dict()}, tmp_path / f"{part}.pt")
    printed = run_module("worldsvc.adapters.tabletop.training", "export", "--run", tmp_path, "--output", output).stdout
    (kept,) = checkpoints.earlier_checkpoints(output)
    assert contents(kept) == contents(SHIPPED) != contents(output)
    assert shlex.split(printed.splitlines()[-1]) == ["worldsvc", "serve", str(output), "tabletop", str(kept)]

    with Server(output, *state) as server, Client(server.url) as client, server.robot(OMNI) as robot:
        with pytest.raises(ServiceError, match="earlier weights are served too") as refusal:
            client.attach(session.id)
        assert refusal.value.code == "model_mismatch"
        assert "earlier weights are served too" in robot.infer("stored", **SEEN)["message"]

    with Server(output, kept, *state) as server, Client(server.url) as client, server.robot(model=kept.name) as robot:
        np.testing.assert_array_equal(client.attach(session.id).step(actions=MOVES).frames, expected_frames)
        np.testing.assert_array_equal(robot.infer("stored", **SEEN), expected_actions)
