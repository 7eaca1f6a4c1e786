"""A server that is killed and started again, and a link that breaks."""

import contextlib
import socket
import socketserver
import threading

from tests.support.servers import Server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class MortalServer:
    """It keeps its port and its state folder. While it runs, it stands for its `Server`."""

    def __init__(self, folder, *arguments):
        self.port = free_port()
        self._arguments = [*arguments, "--port", self.port, "--state-dir", folder]
        self._running = contextlib.ExitStack()

    def __getattr__(self, name):
        return getattr(self._server, name)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self._running.close()

    def start(self, *further_arguments):
        self._server = self._running.enter_context(Server(*self._arguments, *further_arguments))

    def kill(self):
        self._server.process.kill()
        self._running.close()

    @contextlib.contextmanager
    def down(self, *further_arguments):
        self.kill()
        try:
            yield
        finally:
            self.start(*further_arguments)


class Relay(socketserver.ThreadingTCPServer):
    """Forwards its own port to a server's. New connections always work."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self._target = ("127.0.0.1", port)
        self._sockets = []
        self._silenced = set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The present connections carry nothing more, and neither end is told."""
        self._silenced.update(self._sockets)

    def finish_request(self, near, address):
        with contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets += [near, far]
            back = threading.Thread(target=self._carry, args=[far, near], daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    target.sendall(data)
            if source not in self._silenced:
                target.shutdown(socket.SHUT_WR)
