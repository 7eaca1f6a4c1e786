"""The log says what became of each request and each session."""

import json

import msgpack
import pytest
from websockets.sync.client import connect

from tests.support.servers import PLUGIN, Server, until, worldsvc
from worldsvc.client import Client

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    records = tmp_path_factory.mktemp("logs") / "perf.jsonl"
    flags = ["--log-format", "json", "--perf-log", records, "--memory-budget", "cpu=7MiB"]
    with Server(PLUGIN / "ballast_model", *flags) as server:
        server.records = records
        yield server


def lines(text, **wanted):
    entries = [json.loads(line) for line in text.splitlines()]
    return [entry for entry in entries if wanted.items() <= entry.items()]


def test_a_messages_id_reaches_the_record_the_workers_log_and_the_error(logged):
    def ask(**message):
        socket.send(msgpack.packb(message))
        return msgpack.unpackb(socket.recv(60))

    with connect(f"{logged.url}/v1/session", additional_headers={"X-Request-Id": "socket"}, proxy=None) as socket:
        socket.recv()
        session = ask(type="open")["session"]
        chunk = ask(type="step", session=session, step=0, inputs={}, request_id='good\n"one"')
        error = ask(type="step", session=session, step=1, inputs={"scratch": 1 << 47}, request_id="bad")
        assert ask(type="ping", request_id="x" * 129)["code"] == "bad_message"
        ask(type="close", session=session)
    assert chunk["performance"]["request_id"] == 'good\n"one"' and lines(
        logged.records.read_text(), request_id='good\n"one"'
    )
    assert (error["code"], error["request_id"]) == ("out_of_memory", "bad")
    *_, in_worker, in_server = lines(logged.log, request_id="bad")
    assert "RuntimeError" in in_worker["traceback"] and in_worker["pid"] != in_server["pid"] == logged.process.pid
    assert lines(logged.log, session=session, event="opened", request_id="socket")


def test_a_headers_id_follows_its_job(logged):
    def post(given, route, **fields):
        return logged.http.post(route, json=fields, headers={"X-Request-Id": given})

    made = post("made", "/v1/videos/sync", prompt="1")
    assert made.headers["x-request-id"] == json.loads(made.headers["x-performance"])["request_id"] == "made"
    assert post("refused", "/v1/videos", size="x").json()["error"]["request_id"] == "refused"
    post("failing", "/v1/videos", prompt="no number")
    until(lambda: len({line["pid"] for line in lines(logged.log, request_id="failing")}) == 2)
    assert logged.http.post("/v1/videos/sync", json={"prompt": "1"}).headers["x-request-id"].startswith("video_")


def test_one_line_tells_each_opening_move_and_end(logged):
    with Client(logged.url) as client:
        first = client.open()
        second = client.open()
        first.step()
        first.close()
        logged.http.delete(f"/v1/sessions/{second.id}")
    assert [(line["event"], line["reason"]) for line in lines(logged.log, session=first.id)] == [
        ("opened", "a request"),
        ("moved", "the budget on cpu is full"),
        ("moved", "it is used again"),
        ("ended", "was closed"),
    ]
    assert lines(logged.log, session=second.id, event="ended")[0]["reason"] == "was closed by an administrator"


def test_a_start_that_fails_is_json_too():
    failed = worldsvc("serve", "nowhere", "--port", 0, "--log-format", "json")
    assert failed.returncode == 1 and "nowhere" in lines(failed.stderr, level="critical")[0]["message"]
