"""Real server processes on loopback, and a client of the RoboArena kind."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from openpi_client import msgpack_numpy
from websockets.sync.client import connect

ROOT = Path(__file__).parent.parent
PLUGIN = ROOT / "tests/plugin"
PUPPET = PLUGIN / "model"
WORLDSVC = Path(sys.executable).with_name("worldsvc")
OMNI = "/v1/realtime/robot/openpi"
PATIENCE_S = 60


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WORLDSVC_")}
    # One thread each, because several servers share the machine with the tests.
    own = {"PYTHONPATH": str(PLUGIN), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    return inherited | own | extra


def worldsvc(*arguments, **variables):
    command = [WORLDSVC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=environment(**variables))


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, *arguments, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            command = [WORLDSVC, "serve", "--port", "0", *map(str, arguments)]
            self.process = subprocess.Popen(command, stderr=log, env=environment(**variables))

    def __enter__(self):
        try:
            self.port = int(until(self._announced)[1])
        except BaseException:
            self.process.kill()
            raise
        self.url = f"ws://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=PATIENCE_S)
        return self

    def kill_worker(self, number=signal.SIGKILL):
        os.kill(until(lambda: self.stats()["workers"][0]["pid"]), number)

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(PATIENCE_S)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def stats(self):
        return self.http.get("/stats").raise_for_status().json()

    def session(self, session_id):
        return next((each for each in self.stats()["sessions"] if each["id"] == session_id), None)

    def robot(self, path="/", model=None):
        """Where it serves the DreamZero test checkpoint among others, that is the default."""
        if model is None and "?" not in path and path != "/v1/session" and "tabletop, checkpoint" in self.log:
            model = "checkpoint"
        return Robot(self.url + path + (f"?model={model}" if model else ""))

    def close_sessions(self):
        for session in self.stats()["sessions"]:
            self.http.delete("/v1/sessions/" + "".join(f"%{byte:02x}" for byte in session["id"].encode()))

    def _announced(self):
        assert self.process.poll() is None, self.log
        return re.search(r"serving .* at https?://\S+:(\d+)", self.log)


class Robot:
    """It uses OpenPI's codec rather than ours."""

    def __init__(self, url):
        self._connection = connect(url, compression=None, max_size=None)

    def __enter__(self):
        self.socket = self._connection.__enter__()
        self.metadata = self.receive()
        return self

    def __exit__(self, *error):
        self._connection.__exit__(*error)

    def send(self, request):
        self.socket.send(request if isinstance(request, bytes | str) else msgpack_numpy.packb(request))

    def receive(self):
        reply = self.socket.recv(PATIENCE_S)
        return reply if isinstance(reply, str) else msgpack_numpy.unpackb(reply)

    def ask(self, request):
        self.send(request)
        return self.receive()

    def infer(self, session_id, **fields):
        return self.ask({"endpoint": "infer", "session_id": session_id, **fields})
