"""The two kinds of tokens. Both pass through the same blocks, but never in the same pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from worldsvc.adapters.lingbot_va.config import LingBotConfig
from worldsvc.adapters.lingbot_va.networks import Networks
from worldsvc.sdk import to_device
from worldsvc.sdk.wan import TRAINING_STEPS, TimeEmbedding, rope


class Stream(ABC):
    """A sample is float32, with its latent frames on `frame_axis`."""

    frame_axis: int
    frame_tokens: int

    def __init__(self, networks: Networks, config: LingBotConfig, steps: int, shift: float, guidance: float) -> None:
        self._networks = networks
        self._config = config
        self.guidance = guidance
        remaining = 1 - torch.arange(steps + 1, dtype=torch.float32, device="cpu") / steps
        sigmas = shift * remaining / (1 + (shift - 1) * remaining)
        self.sigmas: list[float] = sigmas.tolist()
        timesteps: list[float] = (TRAINING_STEPS * sigmas).tolist()
        later_tokens = (config.robot.frame_chunk_size - 1) * self.frame_tokens
        self.times = [self._embed_time([timestep], []) for timestep in timesteps]
        # An episode's first frame is given, and so is clean at every step.
        self.first_times = [self._embed_time([0, each], [self.frame_tokens, later_tokens]) for each in timesteps[:-1]]
        self.first_times.append(self.times[-1])

    @property
    def clean_time(self) -> TimeEmbedding:
        return self.times[-1]

    @abstractmethod
    def embed(self, sample: Tensor) -> Tensor: ...

    @abstractmethod
    def rotation(self, positions: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def flow(self, hidden: Tensor, time: TimeEmbedding, sample: Tensor) -> Tensor: ...

    @abstractmethod
    def _embed_time(self, timesteps: Sequence[float], tokens: Sequence[int]) -> TimeEmbedding: ...


class VideoStream(Stream):
    """Samples are [1, z_dim, frames, height, width]."""

    frame_axis = 2

    def __init__(self, networks: Networks, config: LingBotConfig) -> None:
        robot = config.robot
        self.frame_tokens = config.frame_tokens
        super().__init__(networks, config, robot.num_inference_steps, robot.snr_shift, robot.guidance_scale)

    def embed(self, sample: Tensor) -> Tensor:
        transformer = self._networks.transformer
        return transformer.embed(sample.to(transformer.dtype))

    def rotation(self, positions: Sequence[int]) -> Tensor:
        return self._networks.transformer.video_rotation(positions, *self._config.latent_size)

    def flow(self, hidden: Tensor, time: TimeEmbedding, sample: Tensor) -> Tensor:
        return self._networks.transformer.flow(hidden, time, sample).float()

    def _embed_time(self, timesteps: Sequence[float], tokens: Sequence[int]) -> TimeEmbedding:
        return self._networks.transformer.embed_time(timesteps, tokens)


class ActionStream(Stream):
    """Samples are [frames, steps, action_dim]. The channels that the robot does not use enter every pass as 0."""

    frame_axis = 0

    def __init__(self, networks: Networks, config: LingBotConfig) -> None:
        robot = config.robot
        self.frame_tokens = robot.action_per_frame
        is_used = [channel in robot.used_action_channel_ids for channel in range(robot.action_dim)]
        self.mask = to_device(torch.tensor(is_used).float(), networks.transformer.device)
        steps = robot.action_num_inference_steps
        super().__init__(networks, config, steps, robot.action_snr_shift, robot.action_guidance_scale)

    def embed(self, sample: Tensor) -> Tensor:
        rows = (sample * self.mask).flatten(0, 1)[None]
        tokens: Tensor = self._networks.actions.embedding(rows.to(self._networks.transformer.dtype))
        return tokens

    def rotation(self, positions: Sequence[int]) -> Tensor:
        """A frame's steps lie evenly between it and the next, at row and column -1."""
        head_dim = self._config.transformer.head_dim
        spatial = 2 * (head_dim // 6)
        steps = self.frame_tokens
        moments = [position + (step + 1) / (steps + 1) for position in positions for step in range(steps)]
        outside = rope.angles([-1] * len(moments), spatial)
        angles = torch.cat([rope.angles(moments, head_dim - 2 * spatial), outside, outside], dim=1)
        return rope.rotation(angles, self._networks.transformer.device)

    def flow(self, hidden: Tensor, time: TimeEmbedding, sample: Tensor) -> Tensor:
        table = self._networks.transformer.head.modulation
        return self._networks.actions.flow(hidden, time, table).float().reshape(sample.shape)

    def _embed_time(self, timesteps: Sequence[float], tokens: Sequence[int]) -> TimeEmbedding:
        return self._networks.actions.embed_time(timesteps, tokens)
