"""Choosing a device and a dtype, and asking a device about its memory."""

import os
import re

import psutil
import torch

from worldsvc import allocator, cgroups
from worldsvc.protocol.errors import StartupError
from worldsvc.protocol.sizes import format_bytes
from worldsvc.worker.memory import limits

CUDA_CONTEXT_BYTES = 512 << 20  # What a process takes of a card before its first tensor.
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
_PROCESS = psutil.Process()


def choose_device(name: str, flag: str = "--device") -> torch.device:
    if name.partition(":")[0] == "auto":  # One of several workers has a number.
        name = name.replace("auto", "cuda") if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d{1,2}))?", name)):
        raise StartupError(f"{flag} {name}: expected auto, cpu, cuda or cuda:N")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # It also counts those of too old a driver.
    if (index := int(match[1] or 0)) >= count:
        found = f"torch finds {count} CUDA devices here"
        cause = "" if torch.cuda.is_available() else f" ({_why_no_gpu()})"
        raise StartupError(f"{flag} {name}: {found}{cause}" + ("; try --device cpu" if flag == "--device" else ""))
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]


def explain(device: torch.device, dtype: torch.dtype, asked_device: str, asked_dtype: str) -> str:
    """Which were chosen, and why."""
    is_gpu = device.type == "cuda"
    card = f"{torch.cuda.get_device_properties(device).name}, " if is_gpu else ""
    why_device = "as --device says"
    if asked_device.partition(":")[0] == "auto":
        why_device = "because torch finds a GPU" if is_gpu else f"because {_why_no_gpu()}"
    why_dtype = f"the default on a {'GPU' if is_gpu else 'CPU'}" if asked_dtype == "auto" else "as --dtype says"
    chosen_device = f"{device} ({card}{format_bytes(capacity(device))})"
    return f"running on {chosen_device}, {why_device}; in {str(dtype).removeprefix('torch.')}, {why_dtype}"


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    driver = _OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0])
    needs = f"NVIDIA's driver {driver} or later" if driver else "a driver as recent"
    return f"no GPU answers: this torch is for CUDA {torch.version.cuda}, which needs {needs}; see nvidia-smi"


def prepare(device: torch.device, dtype: torch.dtype) -> None:
    """Set up this thread and this process to run models on `device`."""
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the machine's cores, whatever a container may use.
        use_threads(min(torch.get_num_threads(), cgroups.usable_cores()))
    if device.type == "cpu":
        allocator.keep_freed_memory()
    else:
        torch.cuda.set_device(device)
        # Whoever asks for float32 on a GPU wants the reference numbers, which TF32 would not give.
        torch.backends.cudnn.allow_tf32 = dtype != torch.float32


def use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return limits.total_memory()


def room(device: torch.device, workers: int = 1) -> int:
    """What this process can use in all, if so many divide the device. On a CPU it is what is free now."""
    if device.type != "cuda":
        return limits.available_memory() // workers
    within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(capacity(device) // workers - CUDA_CONTEXT_BYTES, within_reach)


def usage(device: torch.device) -> dict[str, int]:
    """What the allocator or the operating system says that this process holds."""
    if device.type == "cuda":
        return {"allocated": torch.cuda.memory_allocated(device), "reserved": torch.cuda.memory_reserved(device)}
    return {"resident": _PROCESS.memory_info().rss}


def peak(device: torch.device) -> int:
    """The most that this process has held since it was last idle. On a CPU, what it holds now must stand in."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _PROCESS.memory_info().rss


def release_memory(device: torch.device) -> None:
    """Give freed host memory back to the kernel, and begin a new peak. For when there is no work."""
    allocator.release_freed_memory()
    forget_peak(device)


def release_device_memory(device: torch.device) -> None:
    """Give back what torch keeps for later, so that another process can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    allocator.release_freed_memory()


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
