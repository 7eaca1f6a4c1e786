"""A server of the `rolling` adapter, and a bystander that steps on it without pause."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import psutil

from benchmarks.random_models.released import environment
from worldsvc.client import Client, Session
from worldsvc.metadata import session_key
from worldsvc.testing.server import ServerProcess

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
    """It steps in a process of its own for as long as it is entered, so that no other client delays it."""

    def __init__(self, url: str) -> None:
        self._command = [sys.executable, "-m", "benchmarks.large_sessions.bystander", url]
        self._steps: list[tuple[float, float]] = []  # When each began and ended.
        self.usual = 0.0

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._listen, daemon=True).start()
        self._wait_for_steps(30)
        self.usual = float(np.median([end - start for start, end in self._steps]))
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def watching(self, event: str) -> Iterator[list[str]]:
        """Print how long the block took, the bystander's longest step meanwhile, and the remarks that it adds."""
        remarks: list[str] = []
        self._wait_for_steps(2)
        started = time.monotonic()
        yield remarks
        seconds = time.monotonic() - started
        show(event, f"{seconds:.2f} s", self._describe_longest(self._steps_since(started)), *remarks)

    def report_recovery(self, event: str, started: float) -> None:
        """The bystander's first step includes its own recovery, so that is given apart."""
        seconds = time.monotonic() - started
        (_, back), *later = self._steps_since(started)
        show(event, f"{seconds:.2f} s", f"the other is back in {back - started:.2f} s", self._describe_longest(later))

    def _steps_since(self, moment: float) -> list[tuple[float, float]]:
        self._wait_for_steps(2)
        return [(start, end) for start, end in self._steps if end > moment]

    def _describe_longest(self, steps: list[tuple[float, float]]) -> str:
        longest = max(end - start for start, end in steps)
        return f"the longest other step {1000 * longest:.0f} ms, {longest / self.usual:.2f}x the usual"

    def _wait_for_steps(self, count: int) -> None:
        wanted = len(self._steps) + count
        while len(self._steps) < wanted:
            if self._process.poll() is not None:
                raise SystemExit("the bystander's step failed")
            time.sleep(0.01)

    def _listen(self) -> None:
        for line in self._process.stdout:
            start, end = map(float, line.split())
            self._steps.append((start, end))


def show(event: str, *results: str) -> None:
    print(f"  {event:36}{'; '.join(results)}", flush=True)
