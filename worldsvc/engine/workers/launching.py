"""Starting worker processes on this machine."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from worldsvc import allocator, cgroups, privacy
from worldsvc.ipc.sharing import ALONE, Sharing
from worldsvc.protocol.errors import StartupError
from worldsvc.settings import Settings

log = logging.getLogger(__name__)

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def kill(self) -> None: ...

    async def wait(self) -> int: ...


@dataclass(frozen=True)
class Link:
    """A process that has been started, and waits to be told what to load."""

    process: Process
    connection: socket.socket
    device: str
    segments: socket.socket | None = None  # For shared memory, on this machine.
    node: str = ""  # Empty for this machine.
    sharing: Sharing = ALONE

    def abandon(self) -> None:
        """End a process that will not be used."""
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.connection.close()
        if self.segments is not None:
            self.segments.close()


class Launcher(Protocol):
    replicas: int  # How many the server begins with.
    max_replicas: int

    async def launch(self, slot: int) -> list[Link]:
        """One for each rank. It may wait for room."""


def command(*descriptors: int) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", "worldsvc.worker.main", *map(str, descriptors)]


def environment(device: str = "auto", **defaults: str) -> dict[str, str]:
    # With huge pages, torch takes far fewer faults on large tensors. It reads this when it is imported.
    defaults["THP_MEM_ALLOC_ENABLE"] = "1"
    # Sessions' blocks come and go among a step's activations. Fixed segments would keep the holes between them.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # A GPU worker keeps malloc's thread cache: its tensors do not come from malloc, and its launches need it fast.
    if device != "cpu" and _NVIDIA_DRIVER.exists():
        return {**defaults, **os.environ}
    return {**defaults, **os.environ, **allocator.without_thread_cache()}


class LocalLauncher:
    def __init__(self, settings: Settings) -> None:
        self._degree = settings.degree
        self._devices = _device_of_each_process(settings)
        _check_second_device(settings, self._devices)
        self.replicas = len(self._devices) // self._degree
        self.max_replicas = self.replicas

    async def launch(self, slot: int) -> list[Link]:
        if sys.stderr.isatty():  # Importing torch takes a while. Elsewhere a mistake should leave just its own line.
            log.info("starting worker %d", slot)
        first = slot * self._degree
        links: list[Link] = []
        try:
            for device in self._devices[first : first + self._degree]:
                links.append(await self._start(device))
        except BaseException:
            for link in links:
                link.abandon()
            raise
        return links

    async def _start(self, device: str) -> Link:
        with contextlib.ExitStack() as their_ends, contextlib.ExitStack() as our_ends:
            connection, their_connection = socket.socketpair()
            our_ends.enter_context(connection)
            their_ends.enter_context(their_connection)
            segments, their_segments = socket.socketpair()
            our_ends.enter_context(segments)
            their_ends.enter_context(their_segments)
            descriptors = (their_connection.fileno(), their_segments.fileno())
            # In a session of its own, the worker is spared a terminal's Ctrl-C, and ends when its socket closes.
            process = await asyncio.create_subprocess_exec(
                *command(*descriptors),
                stdin=subprocess.DEVNULL,
                env=environment(device, **self._shared_machine_defaults()),
                pass_fds=descriptors,
                start_new_session=True,
                umask=privacy.umask_for_a_worker(),
            )
            our_ends.pop_all()  # They are closed only if the start fails.
        sharing = Sharing(device=self._devices.count(device), host=self.replicas)
        return Link(process, connection, device, segments, sharing=sharing)

    def _shared_machine_defaults(self) -> dict[str, str]:
        processes = len(self._devices)
        if processes == 1:
            return {}
        threads = max(cgroups.usable_cores() // processes, 1)
        return {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _device_of_each_process(settings: Settings) -> list[str]:
    """The ranks of the first worker, then those of the second, and so on."""
    named = [each.strip() for each in settings.device.split(",")]
    if len(named) == 1:
        (device,) = named
        processes = (settings.workers or 1) * settings.degree
        if processes > 1 and device in ("auto", "cuda"):  # These go through the GPUs.
            return [f"{device}:{number}" for number in range(processes)]
        return [device] * processes
    workers, left_over = divmod(len(named), settings.degree)
    if left_over or settings.workers not in (None, workers):
        degrees = ", ".join(str(degree) for degree in range(1, len(named) + 1) if len(named) % degree == 0)
        problem = f"--workers times the degree of --parallel must be the {len(named)} devices of --device"
        raise StartupError(f"{problem}; the degree can be {degrees}")
    return named


def _check_second_device(settings: Settings, devices: list[str]) -> None:
    """No budget covers the device of `--decode-on`, so nothing else may use it."""
    if settings.decode_on in (None, "stream"):
        return
    if len(devices) > settings.degree:
        raise StartupError("--decode-on DEVICE is for one local worker, which has that device to itself; use stream")
    if settings.decode_on in [device.replace("auto", "cuda") for device in devices[1:]]:
        raise StartupError(f"--decode-on {settings.decode_on}: a rank of --parallel has that card; name a further one")
