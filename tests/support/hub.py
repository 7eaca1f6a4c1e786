"""A model hub on loopback, which notes what is downloaded from it."""

import collections
import contextlib
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

FIRST_COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    """`commits` has the folder of each commit, with owner/name inside, and `refs` the commit of each branch.

    `faults` has, by a file's name, what happens to its next requests: a status, `cut`, or `stall`.
    """

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits = {FIRST_COMMIT: root}
        self.refs = {"main": FIRST_COMMIT}
        self.faults = collections.defaultdict(list)
        self.downloads = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.server.refs.get(revision, revision)
        folder = self.server.commits.get(commit, self.server.commits[FIRST_COMMIT]) / repository
        faults = self.server.faults[name]
        if faults and isinstance(faults[0], int):
            return self._answer(faults.pop(0))
        if not folder.is_dir() or commit not in self.server.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound" if folder.is_dir() else "RepoNotFound"})
        if not (folder / name).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (folder / name).read_bytes()
        self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, len(content))
        return repository, name, content

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            self._list_files()
        elif found := self.do_HEAD():
            repository, name, content = found
            fault = self.server.faults[name].pop(0) if self.server.faults[name] else None
            if fault is None:
                self.server.downloads.append(f"{repository}/{name}")
            self.wfile.write(content[: len(content) // 2] if fault else content)
            if fault == "stall":
                self.server.closing.wait()

    def log_message(self, *_):
        pass

    def _list_files(self):
        repository, _, commit = self.path.removeprefix("/api/models/").partition("?")[0].partition("/revision/")
        folder = self.server.commits[commit] / repository
        files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
        body = json.dumps({"id": repository, "sha": commit, "siblings": files}).encode()
        self._answer(200, length=len(body))
        self.wfile.write(body)

    def _answer(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


@contextlib.contextmanager
def hub(root):
    """Serves the folders `root`/owner/name. Yields its address, and the list of downloads."""
    with Hub(root) as server:
        yield server.address, server.downloads


@contextlib.contextmanager
def unreachable_hub():
    """The address of a port that is ours, and refuses connections."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{silent.getsockname()[1]}"
