"""What a worker's models take of a device's budget, so that several workers can share one."""

import torch

from worldsvc.diffusion import acceleration
from worldsvc.ipc.messages import Footprint, Measure
from worldsvc.settings import Settings
from worldsvc.worker import devices
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.models.sizing import GPU_MARGIN, SHARE_OF_HOST, PlannedModel, Sizing


def footprint(nbytes: int, device: torch.device) -> int:
    """By how much a worker whose weights and steps take so many bytes lowers the default budget."""
    if device.type == "cuda":
        return nbytes + devices.CUDA_CONTEXT_BYTES + GPU_MARGIN
    return int(SHARE_OF_HOST * nbytes)


def measure(request: Measure) -> Footprint:
    """From the model's configuration. It reads no weights, and takes nothing of the device."""
    settings = Settings.model_validate(request.settings)
    device = devices.choose_device(request.device)
    dtype = devices.choose_dtype(settings.dtype, device)
    (adapter,) = find_adapters(settings.models, settings.option, request.taken_names)
    sizing = Sizing(
        models=[PlannedModel.from_adapter(adapter, dtype)],
        memory=request.room - devices.CUDA_CONTEXT_BYTES,
        is_gpu=device.type == "cuda",
        has_fp8=acceleration.can_use_fp8(device, dtype),
        settings=settings,
    ).resolve_offload()
    planned = footprint(sizing.weights_while_serving + sizing.working, device)
    return Footprint(adapter.describe().name, planned, sizing.session, sizing.settings.offload)
