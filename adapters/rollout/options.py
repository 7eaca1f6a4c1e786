"""The settings that weights do not hold. Each release has its own defaults."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from worldsvc.adapters.decoding.choice import DecoderOptions
from worldsvc.adapters.fields import COMMA_SEPARATED
from worldsvc.sdk import StartupError
from worldsvc.sdk.wan import FRAMES_PER_LATENT, TRAINING_STEPS, VideoSize

SIZE_MULTIPLE = 16

_Timestep = Annotated[int, Field(ge=0, le=TRAINING_STEPS)]
Timesteps = Annotated[tuple[_Timestep, ...], Field(min_length=1), COMMA_SEPARATED]


class RolloutOptions(DecoderOptions, frozen=True, extra="forbid"):
    size: VideoSize = (832, 480)
    timesteps: Timesteps = (1000, 750, 500, 250)
    warp: bool = True
    shift: float = Field(5, gt=0, le=100)
    chunk: PositiveInt = 3  # This and the next two are in latent frames.
    window: PositiveInt = 21  # It counts the sink and the current chunk.
    sink: NonNegativeInt = 0

    @property
    def cached_frames(self) -> int:
        """How many frames the KV cache keeps from one chunk to the next."""
        return self.window - self.chunk

    def video_frames(self, start: int) -> int:
        """How many video frames the chunk at this position has. A stream's first latent frame gives only one."""
        return FRAMES_PER_LATENT * self.chunk - (0 if start else FRAMES_PER_LATENT - 1)

    def check(self) -> None:
        if self.cached_frames < self.sink:
            raise StartupError(f"--option: window must be at least sink + chunk, which is {self.sink + self.chunk}")
