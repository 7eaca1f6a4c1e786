"""`POST /v1/tokens`, and what else a page on another site needs."""

import asyncio
import base64
import re
import socket as socket_module
import time

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.outages import MortalServer
from tests.support.servers import OMNI, PATIENCE_S, PUPPET, Server, until
from worldsvc.client import AsyncClient, Client, ServiceError
from worldsvc.protocol.codec import unpack

SITE = "https://games.example"


@pytest.fixture(scope="module")
def shared_locked():
    flags = ["--api-key", "alice", "--api-key", "bob", "--admin-key", "admin", "--allow-origin", f"{SITE.upper()}/"]
    with Server("tabletop", PUPPET, *flags) as server:
        server.http.headers.update(bearer("admin"))
        yield server
        assert "wst_" not in server.log + server.http.get("/stats").text + server.http.get("/metrics").text


@pytest.fixture
def locked(shared_locked):
    yield shared_locked
    shared_locked.close_sessions()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def token_for(server, key="alice", **fields):
    return server.http.post("/v1/tokens", json=fields, headers=bearer(key)).raise_for_status().json()["token"]


def refusal(call, *arguments, **keywords):
    with pytest.raises(ServiceError) as error:
        call(*arguments, **keywords)
    return error.value.code


def test_a_models_token_reaches_only_the_sessions_that_it_has_made(locked):
    with (
        Client(locked.url, "alice") as alice,
        Client(locked.url, token_for(locked, model="puppet", max_sessions=2)) as visitor,
        Client(locked.url, token_for(locked, model="puppet")) as neighbour,
    ):
        assert [model["name"] for model in visitor.models] == ["puppet"]
        assert refusal(visitor.open, model="tabletop") == refusal(visitor.open, model="none") == "forbidden"
        own = visitor.open()
        assert own.step().actions == 1
        for other in (alice.open(model="puppet").id, neighbour.open().id, "none"):
            assert refusal(visitor.attach, other) == "forbidden"
        assert refusal(own.fork, count=2) == "too_many_sessions"
        fork = own.fork()
        assert refusal(visitor.open) == refusal(fork.fork) == refusal(neighbour.open) == "too_many_sessions"
        fork.close()
        visitor.open()
        assert alice.attach(own.id).step().actions == 2


def test_a_sessions_token_uses_that_session_and_makes_none(locked):
    with Client(locked.url, "alice") as alice:
        session, other = alice.open(model="puppet"), alice.open(model="puppet")
    with Client(locked.url, token_for(locked, session=session.id)) as visitor:
        own = visitor.attach(session.id)
        assert own.step().actions == 1
        assert refusal(visitor.attach, other.id) == refusal(visitor.open) == "forbidden"
        assert refusal(own.fork) == "too_many_sessions"
    with Client(locked.url, token_for(locked, session=session.id, max_sessions=1)) as visitor:
        assert visitor.attach(session.id).fork().step().actions == 2


async def test_requests_at_once_cannot_pass_the_cap(locked):
    token = token_for(locked, model="puppet", max_sessions=3)
    async with AsyncClient(locked.url, token) as one, AsyncClient(locked.url, token) as two:
        first = await one.open()
        calls = [call() for _ in range(6) for call in (one.open, two.open, first.fork)]
        await asyncio.gather(*calls, return_exceptions=True)
    assert len(locked.stats()["sessions"]) == 3


def test_a_users_tokens_share_their_sessions_and_their_cap(locked):
    with Client(locked.url, token_for(locked, model="puppet", user="ann")) as first:
        session = first.open()
    with Client(locked.url, token_for(locked, model="puppet", user="ann")) as renewed:
        assert renewed.attach(session.id).step().actions == 1
        assert refusal(renewed.open) == "too_many_sessions"
    with Client(locked.url, token_for(locked, model="puppet", user="ben")) as other_user:
        assert refusal(other_user.attach, session.id) == "forbidden"
    with Client(locked.url, token_for(locked, "bob", model="puppet", user="ann")) as other_key:
        assert refusal(other_key.attach, session.id) == "unknown_session"


@pytest.mark.parametrize("key", ["alice", "admin"])
def test_a_token_can_do_nothing_else(locked, key):
    headers = bearer(token_for(locked, key, model="puppet"))
    paths = locked.http.get("/openapi.json").json()["paths"]
    routes = [(method, path.replace("{id}", "0")) for path, methods in paths.items() for method in methods]
    allowed = [route for route in routes if locked.http.request(*route, headers=headers).status_code != 403]
    assert sorted(path for _, path in allowed) == ["/healthz", "/readyz", "/v1/models"]
    assert [model["id"] for model in locked.http.get("/v1/models", headers=headers).json()["data"]] == ["puppet"]
    for path in ("/", OMNI):
        with pytest.raises(InvalidStatus, match="403"), connect(locked.url + path, additional_headers=headers):
            pass


def test_a_changed_token_is_refused(locked):
    body, signature = token_for(locked, model="puppet").removeprefix("wst_").split(".")
    wider = base64.urlsafe_b64decode(body + "==").replace(b'"max_sessions":1', b'"max_sessions":9')
    changed = base64.urlsafe_b64encode(wider).decode().rstrip("=")
    for token in (f"wst_{changed}.{signature}", f"wst_{body}.", f"wst_{body}", "wst_"):
        assert refusal(Client, locked.url, token) == "unauthorized"


def test_an_open_socket_ends_with_its_token_and_the_session_stays(locked):
    with Client(locked.url, "alice") as alice:
        session_id = alice.open(model="puppet").id
    token = token_for(locked, session=session_id, expires_in=2)
    with connect(f"{locked.url}/v1/session", additional_headers=bearer(token)) as socket:
        hello = unpack(socket.recv())
        assert (hello["owner"], hello["sessions"]) == (None, [session_id])
        assert unpack(socket.recv(PATIENCE_S))["message"] == "the token has expired"
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.recv(PATIENCE_S)
    with pytest.raises(ServiceError, match="expired"):
        Client(locked.url, token)
    assert locked.session(session_id)


@pytest.mark.slow
def test_a_stream_ends_with_its_token_though_its_client_does_not_read(locked):
    with Client(locked.url, "alice") as alice:
        session_id = alice.open(image=np.zeros((64, 64, 3), np.uint8)).id
    headers = bearer(token_for(locked, session=session_id, expires_in=4))
    narrow = socket_module.socket()
    narrow.setsockopt(socket_module.SOL_SOCKET, socket_module.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", locked.port))
    with connect(
        f"{locked.url}/v1/session", sock=narrow, additional_headers=headers, max_queue=1, close_timeout=0
    ) as socket:
        socket.send(msgpack.packb({"type": "stream", "session": session_id, "fps": 0}))
        socket.send(
            msgpack.packb({"type": "input", "session": session_id, "input": 0, "inputs": {"actions": [[0, 0]] * 4}})
        )
        until(lambda: locked.session(session_id)["steps"])
        until(lambda: not locked.session(session_id)["streaming"])


def test_a_token_keeps_few_marks_and_runs_no_rollout(locked):
    with Client(locked.url, token_for(locked, model="puppet")) as visitor:
        session = visitor.open()
        for name in "abcda":
            session.mark(name)
        assert refusal(session.mark, "e") == refusal(session.rollout, steps=1, seeds=[0]) == "forbidden"


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({}, 400, "needs a `model` or a `session`"),
        ({"model": "none"}, 404, "no model"),
        ({"session": "none"}, 404, "no session"),
        ({"model": "puppet", "expires_in": 3601}, 400, "expires_in: .* 3600"),
        ({"model": "puppet", "max_sessions": -1}, 400, "max_sessions"),
        ({"model": "puppet", "ttl": 5}, 400, "ttl"),
    ],
)
def test_a_bad_request_for_a_token_names_the_cause(locked, fields, status, words):
    response = locked.http.post("/v1/tokens", json=fields)
    assert response.status_code == status
    assert re.search(words, response.json()["error"]["message"])


@pytest.mark.slow
def test_a_token_outlives_a_kill_but_not_its_key(tmp_path):
    with MortalServer(tmp_path, PUPPET) as server:
        keyless = server.http.post("/v1/tokens", json={"model": "puppet"}).json()
        assert keyless["expires_at"] == pytest.approx(time.time() + 600, abs=60)
        assert server.http.get("/stats", headers=bearer(keyless["token"])).status_code == 403
        with server.down("--api-key", "alice"):
            pass
        assert refusal(Client, server.url, keyless["token"]) == "unauthorized"
        token = token_for(server, model="puppet")
        with Client(server.url, token) as visitor:
            session = visitor.open()
            session.step()
            with server.down("--api-key", "alice"):
                pass
            assert session.step().actions == 2
            assert refusal(visitor.open) == "too_many_sessions"
        with server.down("--api-key", "bob"):
            pass
        assert refusal(Client, server.url, token) == "unauthorized"
    assert (tmp_path / "token-secret").stat().st_mode & 0o077 == 0


def test_only_an_allowed_origin_gets_cors_headers_also_on_a_refusal(locked):
    def ask(origin, method, headers):
        response = locked.http.request(method, "/v1/videos", headers={"Origin": origin, **bearer("wrong"), **headers})
        return response.status_code, response.headers.get("access-control-allow-origin")

    preflight = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "authorization"}
    assert ask(SITE, "OPTIONS", preflight) == (200, SITE)
    assert ask(SITE, "GET", {}) == (401, SITE)
    assert ask(SITE, "GET", bearer("alice")) == (200, SITE)
    assert ask("https://elsewhere.example", "OPTIONS", preflight) == (400, None)
    assert ask("https://elsewhere.example", "GET", bearer("alice")) == (403, None)


def test_a_client_can_ask_for_string_keys(server):
    with connect(f"{server.url}/v1/session?keys=string") as socket:

        def ask(**request):
            socket.send(msgpack.packb(request))
            return msgpack.unpackb(socket.recv())

        socket.recv()
        assert ask(type="ping", request=4) == {"type": "pong", "request": 4}
        session = ask(type="open", model="puppet")["session"]
        actions = ask(type="step", session=session, step=0)["outputs"]["actions"]
        assert actions == {"__ndarray__": True, "data": b"\0\0\x80?", "dtype": "<f4", "shape": [1, 1]}
    with connect(f"{server.url}/v1/session?keys=text") as socket:
        assert "expected binary or string" in unpack(socket.recv())["message"]
