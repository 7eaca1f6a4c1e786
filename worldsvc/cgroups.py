"""The limits that a container, Slurm or systemd sets on this process, in cgroups of version 1 or 2.

A limit may be on the process's own group, or on any group above it.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")

# Each file with a limit, and the line of memory.stat with what cannot be reclaimed.
_MEMORY_FILES = {"memory.max": "anon", "memory.high": "anon", "memory.limit_in_bytes": "total_rss"}


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, with what its group uses of it. The page cache does not count, because it gives way."""
    for group in _groups("memory"):
        for limit_file, used_line in _MEMORY_FILES.items():
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says `max`.
                limit = int((group / limit_file).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                yield limit, int(statistics.get(used_line, 0))


def usable_cores() -> int:
    """Threads beyond a quota would use it up early, and then all of them would wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def cpu_quota() -> int | None:
    """In whole cores, and at least one."""
    quotas = []
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    quotas.append(max(quota // period, 1))
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group, and of those above it."""
    try:
        memberships = [line.split(":", 2) for line in (PROCESS / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (PROCESS / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:  # It is not Linux.
        return
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):  # Version 2 names none.
            continue
        for _, _, _, root, mount_point, *_, kind, _, options in mounts:
            is_version_1_mount = kind == "cgroup" and controller in options.split(",")
            if is_version_1_mount if controllers else kind == "cgroup2":
                own = PurePosixPath(path)
                inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount_point, each) for each in (inner, *inner.parents))
