"""LingBot-VA's networks, and where its files keep their parameters."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldsvc.adapters.lingbot_va.config import LingBotConfig
from worldsvc.sdk import Repository, Source, Weights, Workspace, to_device
from worldsvc.sdk.wan import TextEncoder, TimeEmbedding, TransformerConfig, WanTransformer, WanVae, rope

DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"

# The first is never read. The second is Wan's own convolution, which `patch_embedding_mlp` has replaced.
_UNUSED = ("condition_embedder_action.text_embedder.*", "patch_embedding.*")
_ACTION_NAMES = {
    "embedding": "action_embedder",
    "time_embedding.0": "condition_embedder_action.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder_action.time_embedder.linear_2",
    "time_projection.1": "condition_embedder_action.time_proj",
    "projection": "action_proj_out",
}


class ActionLayers(nn.Module):
    """Actions pass through the video's blocks. Only their way in, their time and their way out are their own."""

    def __init__(self, config: TransformerConfig, action_dim: int) -> None:
        super().__init__()
        dim = config.dim
        self._config = config
        self.embedding = nn.Linear(action_dim, dim)
        self.time_embedding = nn.Sequential(nn.Linear(config.freq_dim, dim), nn.SiLU(), nn.Linear(dim, dim))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(dim, 6 * dim))
        self.projection = nn.Linear(dim, action_dim)

    def float32_parameters(self, dtype: torch.dtype) -> Iterator[Tensor]:
        yield from self.time_embedding.parameters()
        yield from self.time_projection.parameters()

    def embed_time(self, timesteps: Sequence[float], tokens: Sequence[int]) -> TimeEmbedding:
        """`tokens` says how many successive tokens take each timestep."""
        device = self.embedding.weight.device
        angles = rope.angles(timesteps, self._config.freq_dim)
        embedding = self.time_embedding(to_device(torch.cat([angles.cos(), angles.sin()], dim=1).float(), device))
        rows = None
        if len(timesteps) > 1:
            rows = to_device(torch.arange(len(tokens)).repeat_interleave(torch.tensor(tokens)), device)
        return TimeEmbedding(embedding, self.time_projection(embedding).unflatten(1, (6, -1)), rows)

    def flow(self, hidden: Tensor, time: TimeEmbedding, table: Tensor) -> Tensor:
        """The velocity [1, tokens, action_dim]. `table` is the modulation of the video's head."""
        embedding = time.embedding if time.row_of_token is None else time.embedding[time.row_of_token]
        shift, scale = (table + embedding[:, None]).unbind(1)
        normed = functional.layer_norm(hidden.float(), hidden.shape[-1:], eps=self._config.eps)
        velocity: Tensor = self.projection((normed * (1 + scale) + shift).to(hidden.dtype))
        return velocity


class Networks(nn.Module):
    def __init__(self, config: LingBotConfig, workspace: Workspace | None = None) -> None:
        from transformers import UMT5Config  # Slow to import.

        super().__init__()
        self.transformer = WanTransformer(config.transformer, workspace)
        self.actions = ActionLayers(config.transformer, config.robot.action_dim)
        self.text_encoder = TextEncoder(UMT5Config.from_dict(config.text))
        self.vae = WanVae(config.vae)
        del self.vae.decoder, self.vae.post_quant_conv  # Nothing is decoded, and they are most of the VAE.


def load_networks(
    networks: Networks, own: Repository, base: Repository, device: torch.device, dtype: torch.dtype
) -> None:
    dit = Weights.open(own, f"transformer/{DIFFUSERS_FILE}")
    text = Weights.open(base, "text_encoder/model.safetensors")
    vae = Weights.open(base, f"vae/{DIFFUSERS_FILE}")
    used = dit.load_into(networks.transformer, device, dtype, locate_in_transformer)
    used |= dit.load_into(networks.actions, device, dtype, locate_action_layer)
    dit.refuse_unused(used, _UNUSED)
    text_name = partial(TextEncoder.transformers_name, stored=text)
    text.load_strictly(networks.text_encoder, device, dtype, text_name, TextEncoder.UNREAD_NAMES)
    vae.load_strictly(
        networks.vae, device, dtype, networks.vae.config.diffusers_name, ["decoder.*", "post_quant_conv.*"]
    )
    if device.type == "cuda":
        networks.vae.use_channels_last()


def locate_in_transformer(name: str, shape: tuple[int, ...]) -> str | Source:
    if name == "patch_embedding.weight":  # A linear layer's weight is the convolution's, flattened.
        flat = shape[0], torch.Size(shape[1:]).numel()
        return Source("patch_embedding_mlp.weight", flat, lambda weight: weight.reshape(shape))
    return re.sub(r"^patch_embedding\.", "patch_embedding_mlp.", WanTransformer.diffusers_name(name))


def locate_action_layer(name: str, shape: tuple[int, ...]) -> str:
    layer, _, parameter = name.rpartition(".")
    return f"{_ACTION_NAMES[layer]}.{parameter}"
