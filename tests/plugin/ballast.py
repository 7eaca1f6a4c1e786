"""A model that only takes memory, as much as it is told, on whichever device. Found through its entry point."""

import numpy as np
import torch
from pydantic import BaseModel

from worldsvc.media.video import Video
from worldsvc.protocol.description import Description, Field, Mode
from worldsvc.protocol.videos import VideoOffer
from worldsvc.sdk.adapter import Adapter, MemoryPlan, Model, Progress


class Options(BaseModel):
    blocks: int = 4
    block_bytes: int = 1 << 20


class Ballast(Model):
    """A session is a ring of blocks. A step replaces the oldest, and holds `scratch` more bytes meanwhile."""

    networks = torch.nn.Module()

    def __init__(self, options, device):
        self._options, self._device = options, device
        self._leaked = []

    def session_bytes(self, mode, inputs):
        return self._options.blocks * self._options.block_bytes

    def open(self, step, inputs, seed):
        yield
        blocks = tuple(self._filled(self._options.block_bytes, 0) for _ in range(self._options.blocks))
        step.manager.get_or_create_session(step.session_id).put("blocks", blocks)

    def step(self, step, inputs):
        session = step.manager.get_or_create_session(step.session_id)
        newest = session.get("blocks")[-1] + 1
        session.put("blocks", (*session.get("blocks")[1:], newest))
        for _ in range(1 + inputs.get("slices", 0)):
            yield
        self._filled(inputs.get("scratch", 0), 0)
        self._leaked.append(self._filled(inputs.get("leak", 0), 1))
        return {"actions": np.full((1, 1), newest[0].item(), np.float32)}

    def generate(self, request, image, output, timing):
        """Its frames count up. Before the last, it takes as many bytes as the prompt says."""
        for frame in range(request.frames):
            yield Progress(frame / request.frames)
            if frame == request.frames - 1:
                self._filled(int(request.prompt), 0)
            yield Video(torch.full((1, 3, 1, 16, 16), frame / 255, device=self._device), value_range=(0, 1))

    def _filled(self, nbytes, value):
        return torch.full((nbytes,), value, dtype=torch.uint8, device=self._device)


class BallastAdapter(Adapter):
    Options = Options

    @staticmethod
    def recognises(repository):
        return bool(repository.find("config.json")) and repository.document("config.json") == {"model_type": "ballast"}

    def describe(self):
        inputs = {name: Field(kind="integer") for name in ("scratch", "leak", "slices")}
        return Description(
            name="ballast",
            family="ballast",
            modes={"policy": Mode(inputs=inputs, outputs={"actions": Field(kind="array", shape=(1, 1))})},
            fps=100,
            video=VideoOffer(size=(16, 16), frames=4, image="unsupported"),
        )

    def plan(self, dtype, prompt=None):
        nbytes = self._given_options.blocks * self._given_options.block_bytes
        return MemoryPlan({}, {"blocks": nbytes}, nbytes, {}, 0)

    def load(self, device, dtype, workspace):
        return Ballast(self._given_options, device)
