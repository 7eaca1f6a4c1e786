"""A server of the `rolling` adapter, and a bystander that steps on it without pause."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.random_models.released import environment
from worldsvc.client import Client, Session
from worldsvc.metadata import session_key
from worldsvc.testing.server import ServerProcess

STEP = {"slices": 4, "slice_ms": 7}  # 28 ms.
MIB = 1 << 20


@dataclass(frozen=True)
class Bench:
    server: ServerProcess
    client: Client
    folder: Path
    mib: int

    def open(self) -> Session:
        return self.client.open(model="rolling", mib=self.mib)

    def step(self, session: Session, slices: int = 4, slice_ms: int = 7) -> float:
        return session.step(mib=self.mib, slices=slices, slice_ms=slice_ms).actions.item()

    def worker(self) -> psutil.Process:
        return psutil.Process(self.server.stats()["workers"][0]["pid"])

    def written_bytes(self) -> int:
        return self.worker().io_counters().write_chars

    def wait_for_snapshot(self, session: Session) -> None:
        """Until its journal names tensors. It reads the file, because `/stats` would add work of its own."""
        journal = self.folder / "sessions" / f"{session_key('', session.id)}.journal"
        deadline = time.monotonic() + 600
        while b"checksum" not in journal.read_bytes():
            if time.monotonic() > deadline:
                raise SystemExit(f"no snapshot came:\n{self.server.log}")
            time.sleep(0.05)


@contextlib.contextmanager
def bench(mib: int, *flags: str) -> Iterator[Bench]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(["rolling", f"--state-dir={folder}", *flags], os.environ | environment()) as server,
        Client(server.url) as client,
    ):
        yield Bench(server, client, Path(folder), mib)


class Bystander:
    """It steps on a thread and a connection of its own, for as long as it is entered."""

    def __init__(self, url: str, start: Callable[[Client], Callable[[], object]] | None = None) -> None:
        self._url = url
        self._start = start or _start_rolling
        self._steps: list[tuple[float, float]] = []  # When each began and ended.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self.usual = 0.0

    def __enter__(self) -> "Bystander":
        self._thread.start()
        self._wait_for_steps(30)
        self.usual = float(np.median([end - start for start, end in self._steps]))
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join()

    def longest_since(self, moment: float) -> float:
        """Of the steps that ended after it, only the time after it counts."""
        self._wait_for_steps(2)
        return max(end - max(start, moment) for start, end in self._steps if end > moment)

    def describe_since(self, moment: float) -> str:
        seconds = time.perf_counter() - moment
        longest = self.longest_since(moment)
        return (
            f"{seconds:6.2f} s; the longest other step {1000 * longest:4.0f} ms, {longest / self.usual:.2f}x the usual"
        )

    def _wait_for_steps(self, count: int) -> None:
        wanted = len(self._steps) + count
        while len(self._steps) < wanted:
            if not self._thread.is_alive():
                raise SystemExit("the bystander's step failed")
            time.sleep(0.01)

    def _run(self) -> None:
        with Client(self._url) as client:
            step = self._start(client)
            while not self._stopping.is_set():
                started = time.perf_counter()
                step()
                self._steps.append((started, time.perf_counter()))


def _start_rolling(client: Client) -> Callable[[], object]:
    session = client.open(model="rolling")
    return lambda: session.step(**STEP)
