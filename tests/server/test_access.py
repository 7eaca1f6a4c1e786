import socket
import ssl
import subprocess

import httpx
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.servers import PATIENCE_S, PUPPET, Server, until, worldsvc
from worldsvc.client import Client, ServiceError

KEYS = {"alice": "alices-key", "bob": "bobs-key", "admin": "admins-key"}


@pytest.fixture(scope="module")
def locked():
    keys = {"WORLDSVC_API_KEY": f"{KEYS['alice']} {KEYS['bob']}", "WORLDSVC_ADMIN_KEY": KEYS["admin"]}
    with Server(PUPPET, "--max-sessions-per-key", 3, **keys) as server:
        server.http.headers.update(bearer("admin"))
        yield server
        assert not any(key in server.log + server.http.get("/stats").text for key in KEYS.values())


def bearer(who):
    return {"Authorization": f"Bearer {KEYS.get(who, who)}" if who else ""}


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        ("/healthz", [200] * 4),
        ("/readyz", [200] * 4),
        ("/", [200] * 4),
        ("/v1/models", [401, 401, 200, 200]),
        ("/v1/sessions", [401, 401, 200, 200]),
        *((path, [401, 401, 403, 200]) for path in ("/stats", "/metrics")),
    ],
)
def test_who_may_read_what(locked, path, statuses):
    assert [
        locked.http.get(path, headers=bearer(who)).status_code for who in (None, "wrong", "alice", "admin")
    ] == statuses


def test_sockets_need_a_key_in_either_scheme(locked):
    with pytest.raises(InvalidStatus, match="401"):
        WebsocketClientPolicy("127.0.0.1", locked.port)
    with pytest.raises(ServiceError, match="not known"):
        Client(locked.url, api_key="wrong")
    assert "cpu" in worldsvc("stats", "--port", locked.port, "--admin-key", KEYS["admin"]).stdout


def test_keys_have_their_own_robot_sessions(locked):
    alice, bob = (WebsocketClientPolicy("127.0.0.1", locked.port, KEYS[who]) for who in ("alice", "bob"))
    assert [each.infer({"session_id": "../arm"})["actions"].item() for each in (alice, alice, bob)] == [1, 2, 1]
    assert locked.http.delete("/v1/sessions/..%2Farm", headers=bearer("alice")).status_code == 403
    assert locked.http.delete("/v1/sessions/..%2Farm").json()["error"]["param"] == "owner"
    for session in locked.stats()["sessions"]:
        assert locked.http.delete("/v1/sessions/..%2Farm", params={"owner": session["owner"]}).json()["deleted"]


def test_another_key_cannot_tell_a_session_or_a_job_from_none(locked):
    def as_bob(session_id, job_id):
        with pytest.raises(ServiceError) as refusal:
            bob.attach(session_id)
        routes = [
            ("GET", f"/v1/sessions/{session_id}/export"),
            ("DELETE", f"/v1/videos/{job_id}"),
            ("GET", "/v1/videos"),
        ]
        routes += [("GET", f"/v1/videos/{job_id}"), ("GET", f"/v1/videos/{job_id}/content")]
        return refusal.value.as_map(), [locked.http.request(*route, headers=bearer("bob")).text for route in routes]

    with Client(locked.url, KEYS["alice"]) as alice, Client(locked.url, KEYS["bob"]) as bob:
        sessions = [alice.open() for _ in range(3)]
        with pytest.raises(ServiceError, match="this key holds its limit of 3"):
            sessions[0].fork()
        bob.open().close()
        job = locked.http.post("/v1/videos", json={"prompt": "go"}, headers=bearer("alice")).json()["id"]
        while_there = as_bob(sessions[0].id, job)
        for session in sessions:
            session.close()
        assert locked.http.delete(f"/v1/videos/{job}", headers=bearer("alice")).json()["deleted"]
        assert as_bob(sessions[0].id, job) == while_there


def test_a_key_lists_its_own_sessions_and_the_admin_exports_anyones(locked, tmp_path):
    robots = {who: WebsocketClientPolicy("127.0.0.1", locked.port, KEYS[who]) for who in ("alice", "bob")}
    for who, session_id in [("alice", "arm"), ("bob", "arm"), ("bob", "arm"), ("bob", "leg")]:
        robots[who].infer({"session_id": session_id})
    file = tmp_path / "session"
    with Client(locked.url, KEYS["alice"]) as alice, Client(locked.url, KEYS["admin"]) as admin:
        assert [(each["id"], each["steps"]) for each in alice.sessions()] == [("arm", 1)]
        bob = next(each["owner"] for each in admin.sessions() if each["id"] == "leg")
        with pytest.raises(ServiceError, match="needs the admin key"):
            alice.export_session("arm", file, owner=bob)
        with pytest.raises(ServiceError, match="several keys"):
            admin.export_session("arm", file)
        admin.export_session("leg", file)
        assert admin.import_session(file, "copy").step().actions == 2
        admin.export_session("arm", file, owner=bob)
        assert admin.import_session(file, "arm").step().actions == 3
        admin.export_session("arm", file)  # Its own comes first.
        assert admin.import_session(file).step().actions == 4
        for each in admin.sessions():
            locked.http.delete(f"/v1/sessions/{each['id']}", params={"owner": each["owner"]}).raise_for_status()


def test_without_keys_only_the_admin_lists_sessions():
    with Server(PUPPET, "--admin-key", "admin") as server:
        assert [server.http.get("/v1/sessions", headers=bearer(who)).status_code for who in (None, "x")] == [403, 403]
        assert server.http.get("/v1/sessions", headers={"Authorization": "Bearer admin"}).json()["data"] == []


def test_pages_from_other_origins_are_refused(server):
    own = f"http://127.0.0.1:{server.port}"
    for origin in ("http://elsewhere.example", "null", "http://127.0.0.1:1"):
        with pytest.raises(InvalidStatus, match="403"), connect(server.url, origin=origin):
            pass
        assert server.http.post("/v1/videos", data={"prompt": "red"}, headers={"Origin": origin}).status_code == 403
    with connect(server.url, origin=own) as accepted:
        assert accepted.recv()
    rebound = {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}
    assert server.http.get("/stats", headers=rebound).status_code == 403


def test_another_address_needs_a_key_or_an_opt_out():
    (line,) = worldsvc("serve", PUPPET, "--host", "0.0.0.0", "--port", 0).stderr.splitlines()
    assert "--api-key" in line and "--allow-unauthenticated" in line
    assert "api_key" in worldsvc("serve", PUPPET, "--port", 0, "--api-key", "").stderr


@pytest.mark.slow
def test_tls_and_the_limits_on_connections(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    with Server(PUPPET, "--tls-cert", certificate, "--tls-key", key, "--max-connections", 2) as server:
        url, address = f"https://127.0.0.1:{server.port}/healthz", ("127.0.0.1", server.port)
        with (
            connect(f"wss://127.0.0.1:{server.port}", ssl=trust) as robot,
            trust.wrap_socket(socket.create_connection(address, PATIENCE_S), server_hostname="127.0.0.1") as dawdler,
        ):
            assert robot.recv()
            dawdler.sendall(b"GET /healthz HTT")
            assert httpx.get(url, verify=trust).json()["error"]["code"] == "too_many_connections"
            assert dawdler.recv(1) == b""
            assert robot.ping().wait(PATIENCE_S)
        until(lambda: httpx.get(url, verify=trust).status_code == 200)
