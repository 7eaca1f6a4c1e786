"""A model whose step takes STEP_S, and gives one frame in the shade that it is asked for."""

import time

import torch

from worldsvc.sdk import Adapter, Control, Description, Field, MemoryPlan, Mode, Model, Video

STEP_S = 0.2


class Metronome(Model):
    networks = torch.nn.Identity()
    warm_up_steps = 1

    def step(self, step, inputs):
        if not step.replaying:
            time.sleep(STEP_S)
        yield
        level = 100 + inputs["nudge"].item() if "nudge" in inputs else inputs.get("shade", 0)
        shade = level / 127.5 - 1
        return {"frames": Video(torch.full((1, 3, 1, 8, 8), shade))}


class MetronomeAdapter(Adapter):
    @staticmethod
    def recognises(repository):
        return repository.settings("config.json").get("model_type") == "metronome"

    def describe(self):
        frames = Field(kind="frames", shape=(8, 8, 3), required=True)
        play = Mode(inputs={"shade": Field(kind="integer")}, outputs={"frames": frames})
        nudge = Control(name="nudge", keys=("KeyD",), opposite_keys=("KeyA",))
        keys = Mode(
            inputs={"nudge": Field(kind="array", shape=(1,), required=True, controls=(nudge,))}, outputs=play.outputs
        )
        return Description(name="metronome", family="metronome", modes={"play": play, "keys": keys}, fps=0.47 / STEP_S)

    def plan(self, dtype, prompt=None):
        return MemoryPlan({}, {}, 0, {}, 0)

    def load(self, device, dtype, workspace):
        return Metronome()
