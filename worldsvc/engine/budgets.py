"""How many bytes session state may take on each tier."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from worldsvc.diffusion.offload import Offload
from worldsvc.engine import devices, limits
from worldsvc.engine.loaded import Loaded
from worldsvc.protocol.errors import StartupError

_SHARE_OF_HOST = 0.5  # Other programs use the host's memory and its disk too.
_SHARE_OF_GPU = 0.9


def measure_budgets(
    models: Collection[Loaded],
    offload: Offload | None,
    device: torch.device,
    folder: Path,
    given: dict[str, int],
    sharing: Sequence[int],
) -> dict[str, int]:
    """Warm the models up, and give sessions what is left after the weights and a step's working memory.

    `sharing` is how many workers use this device, and this host. They divide its budget.
    """
    given = {str(device) if name == "cuda" and device.type == "cuda" else name: size for name, size in given.items()}
    if device.type == "cuda" and sharing[1] > 1:  # Other workers' devices.
        given = {name: size for name, size in given.items() if name == str(device) or not name.startswith("cuda:")}
    for name in given.keys() - {"cpu", "disk", str(device)}:
        raise StartupError(f"--memory-budget {name}: expected {', '.join(dict.fromkeys([str(device), 'cpu', 'disk']))}")
    devices.rest(device)
    before = devices.peak(device)
    for loaded in models:
        loaded.warm_up()
    brought = 0 if offload is None else offload.most_bytes
    # Later steps attend to fuller caches than the first, and hold their old state until they commit.
    working = 2 * max(devices.peak(device) - before - brought, 0)
    working += brought + max(each.model.scratch_bytes for each in models)
    if offload is not None:
        offload.release()
    devices.rest(device)
    stored = sum(file.stat().st_size for file in folder.glob("[st]*/*") if file.is_file())
    budgets = {
        "cpu": int(_SHARE_OF_HOST * (limits.available_memory() - (device.type == "cpu") * working)),
        "disk": int(_SHARE_OF_HOST * (shutil.disk_usage(folder).free + stored)),
    }
    if device.type == "cuda":
        torch.cuda.empty_cache()
        budgets[str(device)] = int(_SHARE_OF_GPU * (torch.cuda.mem_get_info(device)[0] - working))
    return {name: max(size, 0) // sharing[name in ("cpu", "disk")] for name, size in (budgets | given).items()}
