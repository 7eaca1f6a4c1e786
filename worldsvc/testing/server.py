"""A real server process on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import httpx

from worldsvc.slices import T

PATIENCE_S = 60


def until(condition: Callable[[], T | None]) -> T:
    """Wait until the condition returns something true, and return that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return value


class ServerProcess:
    """Runs `worldsvc serve` with these arguments. Entering it waits until the server listens."""

    def __init__(self, arguments: Iterable[object], environment: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            command = [sys.executable, "-P", "-m", "worldsvc", "serve", "--port", "0", *map(str, arguments)]
            self.process = subprocess.Popen(command, stderr=log, env=environment)

    def __enter__(self) -> Self:
        try:
            self.port = int(until(self._announced)[1])
        except BaseException:
            self.process.kill()
            raise
        self.url = f"ws://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=PATIENCE_S, trust_env=False)
        return self

    def __exit__(self, *error: object) -> None:
        self.http.close()
        self.process.terminate()
        self.process.wait(PATIENCE_S)
        self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text()

    def stats(self) -> Any:
        return self.http.get("/stats").raise_for_status().json()

    def session(self, session_id: str) -> Any:
        return next((each for each in self.stats()["sessions"] if each["id"] == session_id), None)

    def kill_worker(self, number: int = signal.SIGKILL) -> None:
        os.kill(until(lambda: self.stats()["workers"][0]["pid"]), number)

    def close_sessions(self) -> None:
        for session in self.stats()["sessions"]:
            escaped = "".join(f"%{byte:02x}" for byte in session["id"].encode())  # Dots too, for an id such as `..`.
            self.http.delete(f"/v1/sessions/{escaped}")

    def _announced(self) -> re.Match[str] | None:
        assert self.process.poll() is None, self.log
        return re.search(r"serving .* at https?://\S+:(\d+)", self.log)
