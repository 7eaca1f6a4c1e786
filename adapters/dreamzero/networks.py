"""DreamZero's networks: Wan's four, and the modules that turn actions and state into tokens and back."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.adapters.dreamzero.config import DreamZeroConfig
from worldsvc.sdk import Workspace
from worldsvc.sdk.wan import ImageEncoder, Taehv, TextEncoder, WanTransformer, WanVae, rope


class RobotLinear(nn.Module):
    """A linear layer with a slot for each kind of robot. The released weights have one slot."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.W = nn.Parameter(torch.zeros(1, width, out_width))
        self.b = nn.Parameter(torch.zeros(1, out_width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.W[0].T, self.b[0])


class RobotMlp(nn.Module):
    def __init__(self, width: int, hidden: int, out_width: int) -> None:
        super().__init__()
        self.layer1 = RobotLinear(width, hidden)
        self.layer2 = RobotLinear(hidden, out_width)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.layer2(functional.relu(self.layer1(x)))
        return result


class ActionEncoder(nn.Module):
    def __init__(self, action_dim: int, dim: int) -> None:
        super().__init__()
        self.W1 = RobotLinear(action_dim, dim)
        self.W2 = RobotLinear(2 * dim, dim)
        self.W3 = RobotLinear(dim, dim)

    def time_code(self, timestep: float) -> Tensor:
        """Sines first, unlike the transformer's own code."""
        angles = rope.angles([timestep], self.W1.b.shape[1])
        return torch.cat([angles.sin(), angles.cos()], dim=1).float().to(self.W1.b)

    def forward(self, actions: Tensor, time_code: Tensor) -> Tensor:
        embedded = self.W1(actions)
        with_time = torch.cat([embedded, time_code.expand_as(embedded)], dim=-1)
        tokens: Tensor = self.W3(functional.silu(self.W2(with_time)))
        return tokens


class Networks(nn.Module):
    def __init__(self, config: DreamZeroConfig, workspace: Workspace | None = None) -> None:
        super().__init__()
        head = config.head
        dit = config.dit
        self.transformer = WanTransformer(config.transformer, workspace)
        self.state_encoder = RobotMlp(head.max_state_dim, dit.hidden_size, dit.dim)
        self.action_encoder = ActionEncoder(head.action_dim, dit.dim)
        self.action_decoder = RobotMlp(dit.dim, dit.hidden_size, head.action_dim)
        self.text_encoder = TextEncoder(head.text_encoder_cfg)
        self.image_encoder = ImageEncoder(head.image_encoder_cfg)
        self.vae = WanVae(config.vae)
        self.taehv: Taehv | None = None  # It has a file of its own, so the adapter adds it.
