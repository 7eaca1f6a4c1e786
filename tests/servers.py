"""Real server processes on loopback, and a client of the RoboArena kind."""

import atexit
import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from openpi_client import msgpack_numpy
from websockets.sync.client import connect

from worldsvc.engine.workers import launching
from worldsvc.testing.server import PATIENCE_S, ServerProcess
from worldsvc.testing.server import until as until

ROOT = Path(__file__).parent.parent
PLUGIN = ROOT / "tests/plugin"
PRELOADING = ROOT / "tests/preloading"
PUPPET = PLUGIN / "model"
WORLDSVC = Path(sys.executable).with_name("worldsvc")
OMNI = "/v1/realtime/robot/openpi"


def environment(cold=False, **extra):
    """Workers are forked, unless they are to start `cold`, as a user's do, or a library must read these variables."""
    dropped = ("WORLDSVC_", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    # One thread each, because several servers share the machine with the tests.
    own = {"PYTHONPATH": str(PLUGIN), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    cold = cold or not all(name.startswith("WORLDSVC_") for name in extra) or torch.cuda.is_available()
    return inherited | own | extra | ({} if cold else forking())


@functools.cache
def forking():
    """Start the forker, and give the variables that lead a server to it."""
    atexit.register((stack := contextlib.ExitStack()).close)
    address = f"{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/forker"  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-P", PRELOADING / "forker.py", str(listener.fileno())]
        variables = launching.environment() | environment(cold=True)
        stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, pass_fds=[listener.fileno()])
        )
    return {"FORKER": address, "PYTHONPATH": f"{PLUGIN}{os.pathsep}{PRELOADING}"}


def worldsvc(*arguments, **variables):
    command = [WORLDSVC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=environment(**variables))


class Server(ServerProcess):
    def __init__(self, *arguments, **variables):
        super().__init__(arguments, environment(**variables))

    @contextlib.contextmanager
    def unanswered(self, path, body):
        """A request whose client hangs up when the block ends."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield

    def robot(self, path="/", model=None):
        """Where it serves the DreamZero test checkpoint among others, that is the default."""
        if model is None and "?" not in path and path != "/v1/session" and "tabletop, checkpoint" in self.log:
            model = "checkpoint"
        return Robot(self.url + path + (f"?model={model}" if model else ""))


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
