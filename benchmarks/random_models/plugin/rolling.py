"""An outside adapter whose sessions are a rolling window of any size. Its steps sleep, as a host does for its GPU."""

import time
from pathlib import Path

import numpy as np
import torch

from worldsvc import sdk

MIB = 1 << 20
FEWEST_BLOCKS = 10
LARGEST_BLOCK_BYTES = 20 * MIB


class Window(sdk.SessionView):
    blocks: sdk.Item[tuple[torch.Tensor, ...]] = sdk.Item(tuple)


class Rolling(sdk.Model):
    """A step makes a new block from the oldest, so a byte that is lost anywhere shows in a later answer."""

    networks = torch.nn.Identity()
    cpu_threads = 1
    journal_length = 128

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def session_bytes(self, mode: str, inputs: sdk.Values) -> int:
        return inputs.get("mib", 1) * MIB

    def open(self, step: sdk.Step, inputs: sdk.Values, seed: int | None) -> sdk.Slices[None]:
        nbytes = self.session_bytes(step.mode, inputs)
        count = max(FEWEST_BLOCKS, -(-nbytes // LARGEST_BLOCK_BYTES))
        first = torch.arange(nbytes // count // 8, device=self._device) + (seed or 0)
        blocks = []
        for number in range(count):
            blocks.append(first * (2 * number + 1))
            yield
        Window(step.session_id, step.manager).blocks = tuple(blocks)

    def step(self, step: sdk.Step, inputs: sdk.Values) -> sdk.Slices[sdk.Values]:
        window = Window(step.session_id, step.manager)
        oldest, *rest = window.blocks
        newest = torch.add(rest[-1], oldest, alpha=3)
        window.blocks = (*rest, newest)
        for _ in range(inputs.get("slices", 0)):
            yield
            time.sleep(inputs["slice_ms"] / 1000)
        return {"actions": np.full((1, 1), int(newest.sum()) % 1_000_003, np.float32)}


class RollingAdapter(sdk.Adapter):
    built_in = Path(__file__).parent

    @staticmethod
    def recognises(repository: sdk.Repository) -> bool:
        return False

    def fingerprint(self) -> str:
        return "rolling"

    def describe(self) -> sdk.Description:
        number = sdk.Field(kind="integer")
        mode = sdk.Mode(
            start={"mib": number},
            inputs={"mib": number, "slices": number, "slice_ms": number},
            outputs={"actions": sdk.Field(kind="array", shape=(1, 1))},
        )
        return sdk.Description(name="rolling", family="rolling", modes={"policy": mode}, fps=15)

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> sdk.MemoryPlan:
        return sdk.MemoryPlan({}, {"blocks": MIB}, MIB, {}, 0)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: sdk.Workspace) -> Rolling:
        return Rolling(device)
