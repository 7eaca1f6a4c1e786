"""Limits as Docker, Slurm and systemd set them."""

import pytest

from tests.support.servers import python
from worldsvc import cgroups
from worldsvc.engine.workers.launching import LocalLauncher
from worldsvc.settings import Settings
from worldsvc.worker.memory import limits

MIB = 1 << 20
NO_LIMIT_V1 = (1 << 63) - 4096
V2 = ["{folder} rw - cgroup2 cgroup2 rw"]
V1 = ["{folder}/memory rw shared:9 - cgroup cgroup rw,memory", "{folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct"]
# Each has 100 MiB, of which 30 are used, and one and a half cores.
LAYOUTS = {
    "docker": (
        "0::/",
        "/",
        V2,
        {"memory.max": 100 * MIB, "memory.stat": f"anon {30 * MIB}\nfile 9", "cpu.max": "150000 100000"},
    ),
    "systemd": (
        "0::/a.slice/b.service",
        "/",
        V2,
        {
            "a.slice/memory.max": 100 * MIB,
            "a.slice/memory.stat": f"anon {30 * MIB}",
            "a.slice/cpu.max": "75000 50000",
            "a.slice/b.service/memory.max": "max",
            "a.slice/b.service/memory.stat": "anon 1",
            "a.slice/b.service/cpu.max": "max 100000",
        },
    ),
    "slurm on version 1": (
        "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n1:name=systemd:/other",
        "/",
        V1,
        {
            "memory/slurm/job/memory.limit_in_bytes": 100 * MIB,
            "memory/slurm/job/memory.stat": f"rss 1\ntotal_rss {30 * MIB}",
            "memory/slurm/job/step/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/slurm/job/step/memory.stat": "total_rss 1",
            "cpu/slurm/cpu.cfs_quota_us": 150000,
            "cpu/slurm/cpu.cfs_period_us": 100000,
            "cpu/slurm/job/cpu.cfs_quota_us": -1,
            "cpu/slurm/job/cpu.cfs_period_us": 100000,
        },
    ),
    "docker on version 1": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        "/docker/abc",
        V1,
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.stat": f"total_rss {30 * MIB}",
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}


def write(folder, layout):
    memberships, root, mounts, files = LAYOUTS[layout]
    mounts = [f"30 20 0:26 {root} {mount.format(folder=folder)}" for mount in mounts]
    for name, content in {**files, "cgroup": memberships, "mountinfo": "\n".join(mounts)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_nearest_limit_counts(tmp_path, monkeypatch, layout):
    write(tmp_path, layout)
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    assert (limits.total_memory(), limits.available_memory(), cgroups.usable_cores()) == (100 * MIB, 70 * MIB, 1)


@pytest.mark.slow
def test_a_worker_takes_no_more_threads_than_its_quota(tmp_path):
    write(tmp_path, "docker")
    code = f"""
        import os, pathlib, torch
        from worldsvc import cgroups
        from worldsvc.worker import devices
        del os.environ["OMP_NUM_THREADS"]
        cgroups.PROCESS = pathlib.Path({str(tmp_path)!r})
        torch.set_num_threads(8)
        devices.prepare(torch.device("cpu"), torch.float32)
        print(torch.get_num_threads())
    """
    assert python(code) == "1\n"


def test_on_macos_there_are_no_limits_and_loopback_has_another_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr("sys.platform", "darwin")
    assert (list(cgroups.memory_limits()), cgroups.cpu_quota()) == ([], None)
    assert LocalLauncher(Settings(workers=2))._shared_machine_defaults()["GLOO_SOCKET_IFNAME"] == "lo0"
