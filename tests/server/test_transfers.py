"""Exports and imports of any size: the client does not hold the file in memory, nor the server's loop wait for it."""

import contextlib
import http.server
import threading
import tracemalloc

import pytest

from tests.support.servers import PUPPET
from tests.support.spy import SpiedServer
from worldsvc.client import Client, ServiceError
from worldsvc.client.files import download

MIB = 1 << 20


@contextlib.contextmanager
def allocating_less_than(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def serving_zeros(sent_mib, promised_mib):
    class Zeros(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(promised_mib * MIB))
            self.end_headers()
            for _ in range(sent_mib):
                self.wfile.write(bytes(MIB))

    with http.server.HTTPServer(("127.0.0.1", 0), Zeros) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def test_an_upload_is_streamed_synced_as_it_comes_and_deleted_off_the_loop(tmp_path):
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(100 * MIB)
    with SpiedServer(PUPPET, "--state-dir", tmp_path / "state") as server, Client(server.url) as client:
        client.open().export(tmp_path / "export")
        assert client.import_session(tmp_path / "export").step().actions.item() == 1
        with allocating_less_than(8 * MIB), pytest.raises(ServiceError):
            client.import_session(tmp_path / "zeros")
        events = [event for event in server.events("sync", "delete") if "/transfer-" in event.subject]
    assert [event.kind for event in events] == ["delete", "delete", "sync", "sync", "sync", "delete"]
    assert not any(event.is_on_loop for event in events)
    assert not list((tmp_path / "state").glob("transfer-*"))


def test_a_download_is_streamed(tmp_path):
    with serving_zeros(64, 64) as url, allocating_less_than(8 * MIB):
        download(url, {}, tmp_path / "export")
    assert (tmp_path / "export").stat().st_size == 64 * MIB


def test_a_download_that_breaks_off_leaves_no_file(tmp_path):
    with serving_zeros(1, 2) as url, pytest.raises(ConnectionError, match="broke off"):
        download(url, {}, tmp_path / "export")
    assert not any(tmp_path.iterdir())
