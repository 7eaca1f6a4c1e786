"""A folder of vectors, and a session in this process that is given its noise."""

from functools import cached_property
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from testkit.releases import read
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.sdk.adapter import Step
from worldsvc.slices import finish
from worldsvc.state import SessionStateManager
from worldsvc.worker.models.discovery import find_adapters

TOLERANCE = 5e-5


class Vectors:
    def __init__(self, folder, are_complete=True):
        self.folder = folder
        self.are_complete = are_complete
        self.cases = read(folder / "cases.json")

    @classmethod
    def chosen(cls, config, default):
        """Those of `--vectors`, if they are of the same family as the default ones. Else there are no cases."""
        given = config.getoption("--vectors")
        vectors = cls(Path(given or default), are_complete=not given)
        if vectors.family != cls(default).family:
            vectors.cases = {}
        return vectors

    @property
    def family(self):
        """By what only that family's cases have."""
        keys = {key for case in self.cases.values() for key in case}
        if "operation" in keys:
            return "taehv"
        if "timestep_indices" in keys:
            return "lingbot_world"
        if read(self.folder / "config.json")["model_type"] == "i2v":
            return "matrix_game"
        makers = {case.get("produced_by") for case in self.cases.values()}
        is_causal = "Causal-Forcing" in makers or keys & {"denoising_step_list_first_chunk", "image"}
        return "causal_forcing" if is_causal else "self_forcing"

    @cached_property
    def arrays(self):
        both = load_file(self.folder / "inputs.safetensors") | load_file(self.folder / "expected.safetensors")
        return {name: each.float() for name, each in both.items()}

    def need(self, *names):
        """Only a folder that was given with `--vectors` may lack arrays. In the repository's own, that is a fault."""
        missing = [name for name in names if not self.cases or name not in self.arrays]
        if missing:
            (pytest.fail if self.are_complete else pytest.skip)(f"these vectors have no {' or '.join(missing)}")

    def check(self, actual, name, tolerance=TOLERANCE):
        torch.testing.assert_close(actual.float().cpu(), self.arrays[name], rtol=0, atol=tolerance)

    def check_case(self, name, run):
        last = self.cases[name].get("keep_last", 0)
        self.check(run.latents[:, -last:], f"{name}.latents")
        if f"{name}.timesteps" in self.arrays:
            self.check(torch.tensor(run.model.sampler.timesteps), f"{name}.timesteps", 1e-3)
        if f"{name}.first_flow" in self.arrays:
            self.check(run.first_flows[:, -last:], f"{name}.first_flow")

    def options(self, case):
        height, width = (8 * side for side in self.arrays["noise"].shape[3:])
        return {
            "size": f"{width}x{height}",
            "timesteps": ",".join(map(str, case["denoising_step_list"])),
            "window": case["local_attn_size"] if case["local_attn_size"] > 0 else case["frames"],
            "sink": case["sink_size"],
            **{name: case[name] for name in ("warp", "shift", "chunk")},
        }


class Run:
    def __init__(self, vectors, release, options, device="cpu", dtype=torch.float32, mode="play"):
        (self.adapter,) = find_adapters([str(release)], {name: str(value) for name, value in options.items()})
        self.model = self.adapter.load(torch.device(device), dtype, Workspace())
        self.step = Step("a", SessionStateManager(), mode)
        self.chunks = []
        self.flows = []  # Of each chunk.
        self.device = device
        self.dtype = dtype
        self._arrays = vectors.arrays
        noise = vectors.arrays["noise"]

        def given_noise(state):
            self.flows.append([])
            frames = torch.arange(state.position, state.position + self.model._chunk) % noise.shape[2]
            return noise[: len(self.model.sampler_for(state).timesteps), None, :, frames]

        def noted_flow(*arguments, flow=self.model.networks.transformer.flow):
            self.flows[-1].append(flow(*arguments))
            return self.flows[-1][-1]

        def noted_decode(step, state, latents, decode=self.model._decode):
            self.chunks.append(latents)
            return decode(step, state, latents)

        self.model.noise = given_noise
        self.model.networks.transformer.flow = noted_flow
        self.model._decode = noted_decode

    def take_prompts_from_vectors(self):
        """A prompt's first word names the array that stands for umT5's rows."""
        self.model.tokenize = lambda prompt: tuple(prompt.encode())
        encoder = self.model.networks.text_encoder
        encoder.forward = lambda ids: self.tensor(self._arrays[bytes(ids).decode().split()[0]])[None]

    def advance(self, inputs):
        return finish(self.model.step(self.step, inputs))["frames"].tensor[0]

    def tensor(self, value):
        return value.to(self.device, self.dtype)

    @property
    def latents(self):
        return torch.cat(self.chunks, dim=2)[0]

    @property
    def first_flows(self):
        return torch.cat([flows[0] for flows in self.flows], dim=2)[0]
