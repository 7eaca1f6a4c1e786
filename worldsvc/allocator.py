"""Keeping glibc from returning a step's activations to the kernel, only to fault them in again for the next layer.

Those page faults can take as long as the arithmetic of a thin VAE layer, or as the copies of a large message. With
another C library nothing is changed.

Memory that is kept must also be reused. glibc aligns a tensor by cutting a few bytes off each end of a larger block. If
those ends wait in one of its caches of small blocks, the freed tensor cannot merge with them, and is then too short for
the next tensor of the same size. Such holes add up over a long clip, so a job runs without both caches.
"""

import ctypes
import os
import platform

WORTH_RETURNING_BYTES = 64 << 20  # Less stays with malloc, because the next step would only fault it in again.

_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_DEFAULT_FAST_BIN_BYTES = 128
_KEPT_BYTES = 1 << 30

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def without_thread_cache() -> dict[str, str]:
    """The variable that turns off one of the caches. glibc reads it only when a process starts."""
    tunables = ["glibc.malloc.tcache_count=0", os.environ.get("GLIBC_TUNABLES")]  # Of two settings, the later counts.
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def use_fast_bins(enabled: bool) -> None:
    """They are the other cache."""
    if _glibc is not None:
        _glibc.mallopt(_M_MXFAST, _DEFAULT_FAST_BIN_BYTES if enabled else 0)


def keep_freed_memory(blocks_up_to: int = _KEPT_BYTES, total: int = _KEPT_BYTES) -> None:
    if _glibc is not None:
        _glibc.mallopt(_M_TRIM_THRESHOLD, total)
        _glibc.mallopt(_M_MMAP_THRESHOLD, blocks_up_to)


def use_one_heap() -> None:
    """Else each thread has its own, whose holes no other thread fills."""
    if _glibc is not None:
        _glibc.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    if _glibc is not None:
        _glibc.malloc_trim(0)
