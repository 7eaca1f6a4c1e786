"""DreamZero's conformance vectors, and ways to run and to make checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.numpy import load_file
from safetensors.torch import save_file

from testkit.weights import draw
from worldsvc.adapters.dreamzero.config import read_config
from worldsvc.adapters.dreamzero.networks import Networks
from worldsvc.adapters.dreamzero.weights import _locate
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.repository import Repository
from worldsvc.sdk.adapter import Step
from worldsvc.server.validation import validate
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager
from worldsvc.worker.models.discovery import find_adapters

VECTORS = Path(__file__).parents[1] / "tests/data/dreamzero"
CHECKPOINT = VECTORS / "checkpoint"
EMBODIMENTS = VECTORS / "embodiments"
EPISODE = json.loads((VECTORS / "episode.json").read_text())
EVENTS = EPISODE["events"]
ARRAYS = load_file(VECTORS / "episode.safetensors") | load_file(VECTORS / "variants.safetensors")
TOLERANCE = 5e-5
CAMERAS = [f"observation/{name}" for name in ("exterior_image_0_left", "exterior_image_1_left", "wrist_image_left")]


def observation(index, newest_only=False):
    fields = {name[3:]: array for name, array in ARRAYS.items() if name.startswith(f"{index:02}/observation/")}
    if newest_only:
        fields = {name: array[-1] if array.ndim == 4 else array for name, array in fields.items()}
    return fields | {"prompt": EVENTS[index]["prompt"]}


def assert_matches(actions, index, variant=""):
    expected = ARRAYS[f"{variant}/{index:02}/actions".lstrip("/")]
    np.testing.assert_allclose(actions, expected, rtol=0, atol=TOLERANCE, strict=True, equal_nan=False)


def released_shapes():
    keys = json.loads((VECTORS / "keys-14b.json").read_text())
    shapes = dict(keys["single"])
    for prefix, group in keys["repeated"].items():
        shapes |= {prefix.format(i=i) + n: s for i in range(group["count"]) for n, s in group["tensors"].items()}
    assert len(shapes) == keys["tensor_count"] == 2146
    return shapes


class Local:
    """A model in this process."""

    def __init__(self, folder=CHECKPOINT, dtype=torch.float32, device="cpu", **options):
        (self.adapter,) = find_adapters([str(folder)], options)
        self.model = self.adapter.load(torch.device(device), dtype, Workspace())
        self.manager = SessionStateManager()

    def slices(self, fields, session_id="a"):
        step = Step(session_id, self.manager, "policy")
        if session_id not in self.manager:
            finish(self.model.open(step, {}, None))
        return self.model.step(step, validate(fields, self.adapter.describe().modes["policy"].inputs))

    def infer(self, fields, session_id="a"):
        outputs = dict(finish(self.slices(fields, session_id)))
        if "frames" in outputs:
            outputs["frames"] = as_payload(prepare_for_transport(outputs["frames"]))["data"]
        return outputs


def configure(folder, head=None, resolution=None, view=None, conf=None):
    """The test checkpoint's files without weights, with the given changes. A None in `head` removes a key."""
    shutil.copytree(CHECKPOINT, folder, ignore=shutil.ignore_patterns("model*"))

    def edit(name, change):
        document = (
            yaml.safe_load((folder / name).read_text()) if "yaml" in name else json.loads((folder / name).read_text())
        )
        change(document)
        (folder / name).write_text(yaml.safe_dump(document) if "yaml" in name else json.dumps(document))

    def merge(target, changes):
        for key, value in changes.items():
            if isinstance(value, dict):
                merge(target[key], value)
            elif value is None:
                del target[key]
            else:
                target[key] = value

    edit("config.json", lambda config: merge(config["action_head_cfg"]["config"], head or {}))
    edit("experiment_cfg/conf.yaml", lambda document: document.update(conf or {}))
    if view:
        sizes = {"height": view[0], "width": view[1]}
        edit(
            "experiment_cfg/conf.yaml",
            lambda document: document["transforms"]["oxe_droid"]["transforms"][2].update(sizes),
        )
    if resolution:
        cameras = {
            name: {"resolution": resolution[::-1]}
            for name in ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
        }
        edit(
            "experiment_cfg/metadata.json",
            lambda document: merge(document["oxe_droid"]["modalities"]["video"], cameras),
        )
    return folder


def with_robot(folder, robot):
    """The test checkpoint, with the configuration files of that folder of EMBODIMENTS."""
    shutil.copytree(CHECKPOINT, folder)
    return shutil.copytree(EMBODIMENTS / robot, folder, dirs_exist_ok=True)


def write_random_weights(folder):
    """The stock modules load these strictly, which is what vouches for the names."""
    config = read_config(Repository(folder))
    with torch.device("meta"):
        networks = Networks(config)
    shapes = {}
    for name, parameter in networks.named_parameters():
        source = _locate(config, name, tuple(parameter.shape))
        shapes |= {source: parameter.shape} if isinstance(source, str) else {source.name: source.shape}
    clip = config.head.image_encoder_cfg
    visual = "action_head.image_encoder.model.visual."
    for name, shape in list(shapes.items()):
        if name.startswith(f"{visual}transformer.0."):
            shapes[name.replace("transformer.0.", f"transformer.{clip.vision_layers - 1}.")] = shape
    shapes |= {visual + name: (clip.vision_dim,) for name in ("post_norm.weight", "post_norm.bias", "head")}
    torch.manual_seed(0)
    save_file(
        {name: draw(name, tuple(shape), torch.device("cpu")) for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    return folder


def random_observation(rng, resolution, frames=4):
    cameras = {camera: rng.integers(0, 256, (frames, *resolution, 3), np.uint8) for camera in CAMERAS}
    state = {"observation/joint_position": rng.normal(size=7), "observation/gripper_position": rng.random(1)}
    return cameras | state | {"prompt": "wipe the table"}
