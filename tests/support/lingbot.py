"""LingBot-VA's vectors, and the requests that its authors' clients would send for them."""

import json

import numpy as np
from safetensors.numpy import load_file

from tests.support.servers import ROOT

VECTORS = ROOT / "tests/data/lingbot-va"
CHECKPOINT = VECTORS / "checkpoint"
TOLERANCE = 1e-4


class Case:
    def __init__(self, folder):
        self.checkpoint = folder.with_name("checkpoint")
        self.robot_file = folder / "robot.json"
        self.robot = json.loads(self.robot_file.read_text())
        self.events = json.loads((folder / "events.json").read_text())
        self.arrays = load_file(folder / "inputs.safetensors") | load_file(folder / "expected.safetensors")

    def array(self, event, name):
        return self.arrays.get(f"{event['index']:02}/{name}")

    def clips(self, event):
        return {camera: self.array(event, camera) for camera in self.robot["obs_cam_keys"] if event.get("frames")}

    def request(self, event):
        clips = self.clips(event)
        moments = [
            dict(zip(clips, frames, strict=True)) | {"task": "ignored"} for frames in zip(*clips.values(), strict=True)
        ]
        if event["kind"] == "reset":
            return {"reset": True, "prompt": event["prompt"], "save_visualization": False}
        if event["kind"] == "commit":
            return {"compute_kv_cache": True, "obs": moments, "state": self.array(event, "state"), "imagine": False}
        return {"obs": moments[0] if moments else {}, "prompt": "ignored", "video_guidance_scale": 5}


def as_rows(action):
    """From [channels, frames, steps]."""
    return np.asarray(action).reshape(len(action), -1).T
