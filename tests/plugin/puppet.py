"""A model that counts its steps, and that a test can hold up or break in mid-step. Found through its entry point."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from worldsvc.media.video import Video
from worldsvc.protocol.description import Description, Field, Mode
from worldsvc.protocol.videos import VideoOffer
from worldsvc.sdk.adapter import Adapter, MemoryPlan, Model, Progress

STATE_BYTES = 4096


class Puppet(Model):
    networks = torch.nn.Linear(1, 1)

    def session_bytes(self, mode, inputs):
        return STATE_BYTES

    def step(self, step, inputs):
        session = step.manager.get_or_create_session(step.session_id)
        count = session.get("count", torch.zeros(STATE_BYTES // 4)) + 1
        session.put("count", count)
        if (gate := inputs.get("gate")) and not step.replaying:
            Path(f"{gate}.reached").touch()
            while not Path(gate).exists():
                time.sleep(0.01)
                if not inputs.get("one_slice"):
                    yield
        if inputs.get("fail") == "crash":
            os._exit(1)
        if inputs.get("fail") == "bug":
            raise ZeroDivisionError("a secret detail")
        if inputs.get("fail") == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        return {"actions": np.full((1, 1), count[0].item(), np.float32)}

    def generate(self, request, image, output, timing):
        yield Video(torch.zeros(1, 3, 1, 16, 16))
        yield Progress(0.5)
        while request.prompt.startswith("wait for ") and not Path(request.prompt.removeprefix("wait for ")).exists():
            time.sleep(0.01)
            yield
        if request.prompt == "crash":
            os._exit(1)
        if request.prompt == "raise when ended":
            try:
                while True:
                    yield Progress(0.5)
            finally:
                raise ZeroDivisionError
        if request.prompt == "take memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        if request.prompt == "take most memory":  # Linux grants each part, for they are never touched.
            [torch.empty(psutil.virtual_memory().total // 4, dtype=torch.uint8) for _ in range(8)]
        yield Video(torch.ones(1, 3, 1, 16, 16))


class PuppetAdapter(Adapter):
    @staticmethod
    def recognises(repository):
        return bool(repository.find("config.json")) and repository.document("config.json") == {"model_type": "puppet"}

    def describe(self):
        inputs = {"gate": Field(kind="text"), "fail": Field(kind="text"), "one_slice": Field(kind="flag")}
        policy = Mode(inputs=inputs, outputs={"actions": Field(kind="array", shape=(1, 1))})
        camera = Mode(
            inputs=inputs | {"camera": Field(kind="frames", shape=(1, 1, 3), any_size=True)}, outputs=policy.outputs
        )
        return Description(
            name="puppet",
            family="puppet",
            modes={"policy": policy, "camera": camera},
            fps=100,
            video=VideoOffer(size=(16, 16), frames=2, image="unsupported"),
            robot_metadata={},
        )

    def plan(self, dtype, prompt=None):
        return MemoryPlan({}, {"count": STATE_BYTES}, STATE_BYTES, {}, 0)

    def load(self, device, dtype, workspace):
        while self._repository.on_disk("closed"):
            time.sleep(0.01)
        return Puppet()
