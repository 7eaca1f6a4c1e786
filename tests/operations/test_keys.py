"""Keys change while the server runs, and stay changed after a restart."""

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.operations.play import PLAY
from tests.support.outages import MortalServer
from tests.support.servers import Server, until, worldsvc
from worldsvc.client import Client

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    with MortalServer(folder, "--api-key", "first", "--admin-key", "boss") as server:
        server.folder = folder
        yield server


def ask(server, key, method="GET", path="/v1/models", **body):
    return server.http.request(method, path, headers={"Authorization": f"Bearer {key}"}, json=body or None)


def keys(server, *arguments):
    return worldsvc("keys", *arguments, "--port", server.port, "--admin-key", "boss")


def socket_of(server, key):
    socket = connect(f"{server.url}/v1/session", additional_headers={"Authorization": f"Bearer {key}"}, proxy=None)
    socket.recv()
    return socket


def test_a_rotated_key_keeps_its_sessions_and_a_restart_revives_no_old_secret(locked):
    with Client(locked.url, api_key="first") as client:
        session = client.open(**PLAY)
    (name,) = [line.split()[2] for line in keys(locked, "list").stdout.splitlines() if " user " in line][:1]
    secret = keys(locked, "rotate", name).stdout.strip()
    with locked.down():
        pass
    assert ask(locked, "first").status_code == 401
    with Client(locked.url, api_key=secret) as client:
        assert client.attach(session.id).id == session.id
    assert secret not in locked.log + (locked.folder / "keys.json").read_text()

    keys(locked, "revoke", name).check_returncode()
    with locked.down():
        pass
    assert [ask(locked, each).status_code for each in (secret, "first", "none")] == [401] * 3


def test_an_old_secret_works_for_its_grace_and_then_its_socket_closes(locked):
    old = ask(locked, "boss", "POST", "/v1/keys", name="robot").json()["key"]
    with socket_of(locked, old) as socket:
        between = ask(locked, "boss", "POST", "/v1/keys/robot/rotate", grace_seconds=600).json()["key"]
        assert ask(locked, old).is_success and ask(locked, between).is_success
        new = ask(locked, "boss", "POST", "/v1/keys/robot/rotate", grace_seconds=0.2).json()["key"]
        with pytest.raises(ConnectionClosed, match="the key no longer works"):
            socket.recv(60)
    until(lambda: ask(locked, between).status_code == 401)
    assert ask(locked, new).is_success


def test_revoking_ends_a_keys_sockets_and_tokens_and_no_others(locked):
    secret = keys(locked, "add", "game").stdout.strip()
    token = ask(locked, secret, "POST", "/v1/tokens", model="tabletop").json()["token"]
    with socket_of(locked, secret) as own, socket_of(locked, token) as pages, socket_of(locked, "boss") as other:
        keys(locked, "revoke", "game").check_returncode()
        for socket in (own, pages):
            with pytest.raises(ConnectionClosed):
                socket.recv(60)
        assert other.ping().wait(60)
    assert ask(locked, token).status_code == 401


def test_a_read_only_key_only_reads_and_only_an_admin_changes_anything(locked):
    reader = keys(locked, "add", "grafana", "--role", "read-only").stdout.strip()
    user = keys(locked, "add", "someone").stdout.strip()
    assert ask(locked, reader, path="/metrics").is_success and ask(locked, reader, path="/stats").is_success
    assert ask(locked, reader).status_code == ask(locked, user, path="/stats").status_code == 403
    routes = ["GET /v1/keys", "POST /v1/keys", "POST /v1/keys/someone/rotate", "DELETE /v1/keys/someone"]
    for route in [*routes, "POST /v1/models", "DELETE /v1/models/tabletop"]:
        assert {ask(locked, key, *route.split()).status_code for key in (reader, user)} == {403}


def test_mistakes_are_named(locked, server):
    (admin,) = [key["name"] for key in ask(locked, "boss", path="/v1/keys").json()["data"] if key["role"] == "admin"]
    assert "last admin key" in keys(locked, "revoke", admin).stderr
    assert "there is no key 'nobody'" in keys(locked, "rotate", "nobody").stderr
    assert "already" in ask(locked, "boss", "POST", "/v1/keys", name=admin).text
    assert ask(locked, "boss", "POST", "/v1/keys", name="a b/c").json()["error"]["param"] == "name"
    assert "--admin-key" in server.http.post("/v1/keys", json={"name": "first"}).text


def test_the_first_users_key_strands_no_session_of_an_open_server():
    with Server("--admin-key", "boss") as server, Client(server.url) as client:
        session = client.open(**PLAY)
        assert ask(server, "boss", "POST", "/v1/keys", name="first").json()["error"]["code"] == "in_use"
        session.close()
        assert ask(server, "boss", "POST", "/v1/keys", name="first").is_success
        assert server.http.get("/v1/models").status_code == 401
