"""A link whose delay is counted in a robot's ticks, so that no test depends on the machine's speed."""

import contextlib
import threading
from collections import deque
from concurrent import futures
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.support.servers import PATIENCE_S, until
from worldsvc.client.control import episode, loop
from worldsvc.protocol.codec import unpack

HZ = 0.1  # On the clock that the controller is given. At this rate any real step lasts one tick.


class TickLink:
    """Once the robot has started, it holds each step's answer until `act` has been called `delay` more times."""

    def __init__(self, url, delay=1):
        self.delay = delay
        self.steps = []  # The requests,
        self.chunks = []  # and the chunks that answered them.
        self.connections = 0
        self._upstream = f"{url}/v1/session"
        self._ticks = 0
        self._held = deque()
        self._is_holding = False
        self._server = serve(self._relay, "127.0.0.1", 0, compression=None, max_size=None)
        self.url = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}"

    def __enter__(self):
        clock = SimpleNamespace(monotonic=lambda: self._ticks / HZ, perf_counter=lambda: self._ticks / HZ)
        self._patches = pytest.MonkeyPatch()
        for module in (episode, loop):
            self._patches.setattr(module, "time", clock)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._patches.undo()

    def act(self, robot, **inputs):
        """One tick. On return, the answers that are due at the next have reached the controller."""
        self._is_holding = robot._control.has_started
        self._ticks += 1
        try:
            return robot.act(**inputs)
        finally:
            running = robot._control._episode
            for request in list(running.requests):
                self._deliver(request, is_due=running.now + 1 - request.tick >= self.delay)
            self._is_holding = False

    def tick_alone(self, robot, **inputs):
        """One tick, which waits for nothing."""
        self._ticks += 1
        return robot.act(**inputs)

    def cut(self):
        """The answers that it holds are lost."""
        self._held.clear()
        self._client.close()

    def _deliver(self, request, is_due):
        until(lambda: request.answer.done() or any(tick == request.tick for tick, _ in self._held))
        if is_due and not request.answer.done():
            self._client.send(self._held.popleft()[1])
            assert futures.wait([request.answer], PATIENCE_S).done

    def _relay(self, client):
        self._client = client
        self.connections += 1
        with connect(self._upstream, compression=None, max_size=None) as server, contextlib.suppress(ConnectionClosed):
            threading.Thread(target=self._relay_replies, args=(server, client), daemon=True).start()
            for data in client:
                if (request := unpack(data))["type"] == "step":
                    self.steps.append(request)
                server.send(data)

    def _relay_replies(self, server, client):
        with contextlib.suppress(ConnectionClosed):
            for data in server:
                reply = unpack(data)
                if reply["type"] == "chunk":
                    self.chunks.append(reply)
                if "tick" in reply and self._is_holding:
                    self._held.append((reply["tick"], data))
                else:
                    client.send(data)
