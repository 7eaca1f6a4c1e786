"""Applying the settings for speed to a model's loaded networks."""

import torch
from torch import nn

from worldsvc.diffusion import acceleration, fallbacks
from worldsvc.diffusion.graphs import Graphs, cuda_recorder
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.settings import Settings


def accelerate(
    networks: nn.Module, device: torch.device, workspace: Workspace, settings: Settings, fuse: bool = True
) -> bool:
    """Returns whether the weights were quantised, which changes the outputs by more than rounding."""
    if fuse and fuses_on(device):
        acceleration.fuse_projections(networks)
    is_quantised = settings.fp8 and acceleration.quantise_to_fp8(networks, device)
    compile_and_record(networks, device, workspace, settings)
    return is_quantised


def fuses_on(device: torch.device) -> bool:
    return device.type == "cuda"


def compile_and_record(networks: nn.Module, device: torch.device, workspace: Workspace, settings: Settings) -> None:
    """The accelerations that leave the weights as they are."""
    if settings.compiles_on(device.type):
        acceleration.compile_pieces(networks)
    if settings.cuda_graphs and device.type == "cuda":
        acceleration.record_graphs(networks, Graphs(workspace, cuda_recorder()))
    elif settings.cuda_graphs:
        fallbacks.report("cuda_graphs", f"CUDA graphs are off: the device is {device}")
