"""A model of three latent frames a chunk, whose stages sleep as a host does for its GPU. Options give their times."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel

from worldsvc import sdk

LATENT_FRAMES = 3
FRAMES = 4 * LATENT_FRAMES
FPS = 16
_SLICE_S = 0.005
_PICTURE = (64, 64, 3)


class Options(BaseModel):
    denoise_ms: float = 0
    decode_ms: float = 0
    commit_ms: float = 0


def _sleep(milliseconds: float) -> sdk.Slices[None]:
    """Only time in its own slices counts, and what one oversleeps the next makes up for."""
    left = milliseconds / 1000
    while left > 0:
        started = time.perf_counter()
        time.sleep(min(left, _SLICE_S))
        left -= time.perf_counter() - started
        yield


class Sleeping(sdk.Model):
    networks = torch.nn.Identity()
    cpu_threads = 1

    def __init__(self, options: Options) -> None:
        self._options = options

    def step(self, step: sdk.Step, inputs: sdk.Values) -> sdk.Slices[sdk.Values]:
        yield from step.sample("nothing", _sleep(self._options.denoise_ms))
        video = torch.zeros(1, 3, FRAMES, *_PICTURE[:2])
        for number, part in enumerate(video.chunk(LATENT_FRAMES, dim=2), start=1):
            yield from _sleep(self._options.decode_ms / LATENT_FRAMES)
            if step.on_frames and number < LATENT_FRAMES:
                step.on_frames(part)
        return {"frames": sdk.Video(video)}

    def finalize(self, step: sdk.Step) -> sdk.Slices[None]:
        yield from _sleep(self._options.commit_ms)

    def generate(self, request: sdk.VideoRequest, image: None, output: int, timing: sdk.Timing) -> sdk.Generation:
        for made in range(0, request.frames, FRAMES):
            yield sdk.Progress(made / request.frames)
            yield from _sleep(self._options.denoise_ms + self._options.decode_ms)
            yield sdk.Video(torch.zeros(1, 3, FRAMES, *_PICTURE[:2]))


class SleepingAdapter(sdk.Adapter):
    Options = Options
    built_in = Path(__file__).parent

    def __init__(self, repository: sdk.Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self._options = sdk.parse_config(Options, options, "--option")

    @staticmethod
    def recognises(repository: sdk.Repository) -> bool:
        return False

    def describe(self) -> sdk.Description:
        frames = sdk.Field(kind="frames", shape=_PICTURE, required=True)
        play = sdk.Mode(inputs={"mouse": sdk.Field(kind="array", shape=(2,))}, outputs={"frames": frames})
        video = sdk.VideoOffer(size=_PICTURE[:2], frames=FRAMES, image="unsupported")
        return sdk.Description(name="sleeping", family="sleeping", modes={"play": play}, fps=FPS, video=video)

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> sdk.MemoryPlan:
        return sdk.MemoryPlan({}, {}, 0, {}, 0)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: sdk.Workspace) -> Sleeping:
        return Sleeping(self._options)
