"""What can be split, and into how many parts. Unlike its neighbours, this module is quick to import."""

from torch import Tensor, nn

from worldsvc.diffusion.transformer.block import Block
from worldsvc.diffusion.transformer.model import WanTransformer
from worldsvc.diffusion.vae import WanVae
from worldsvc.diffusion.vae.taehv import Taehv
from worldsvc.diffusion.weights.movable import is_encoder
from worldsvc.protocol.errors import StartupError

# The layers of a block that project prompts and images, by how their names begin. Only the leader runs them.
_CONTEXT_LAYERS = ("cross_attn.k", "cross_attn.v")


def is_diffusers_transformer(name: str, module: nn.Module) -> bool:
    return name == "transformer" and hasattr(module, "enable_parallelism")


def can_split(networks: nn.Module) -> bool:
    return any(
        isinstance(module, WanTransformer) or is_diffusers_transformer(name, module)
        for name, module in networks.named_modules()
    )


def fitting_degrees(block: Block, mode: str) -> list[int]:
    """For the modes that share out the heads."""
    heads = _heads(block)
    ffn_dim = len(block.get_parameter("ffn.0.bias"))
    widths = [heads, ffn_dim] if mode == "tensor" else [heads]
    return [degree for degree in range(2, heads + 1) if not any(width % degree for width in widths)]


def check_split(block: Block, mode: str, degree: int) -> None:
    if mode == "ring" and block.sparse is not None:
        raise StartupError("--parallel ring cannot run sparse attention; use ulysses")
    fitting = fitting_degrees(block, mode)
    if mode not in ("guidance", "ring") and degree not in fitting:
        problem = f"--parallel {mode}={degree} does not divide the {_heads(block)} heads"
        raise StartupError(f"{problem}; these degrees would: {', '.join(map(str, fitting)) or 'none'}")


def sharded_layers(block: Block) -> dict[str, nn.Linear]:
    """The layers whose matrices `tensor` and `fsdp` divide among the ranks, by name."""
    return {
        name: layer
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and not name.startswith(_CONTEXT_LAYERS)
    }


def leader_only_parameters(network: nn.Module) -> set[Tensor]:
    """Those of the encoders, the decoders, the layers that project contexts, and modules that say so themselves."""
    parameters: set[Tensor] = set()
    for module in network.modules():
        if isinstance(module, Block):
            parameters.update(each for name, each in module.named_parameters() if name.startswith(_CONTEXT_LAYERS))
        elif isinstance(module, WanVae | Taehv) or is_encoder(module) or getattr(module, "LEADER_ONLY", False):
            parameters.update(module.parameters())
    return parameters


def _heads(block: Block) -> int:
    return len(block.norm3.weight) // block.self_attn.head_dim
