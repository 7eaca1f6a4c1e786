"""Models come and go while the server runs."""

import shutil
import threading

import numpy as np
import pytest

from tests.operations.play import MOVES, PLAY
from tests.support.servers import PLUGIN, Server, until, worldsvc
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.client import Client, ServiceError

BALLAST = PLUGIN / "ballast_model"
MIB = 1 << 20


@pytest.fixture
def twin(tmp_path):
    return shutil.copytree(TabletopAdapter.built_in, tmp_path / "twin")


def load(server, model, **options):
    return server.http.post("/v1/models", json={"model": str(model), "options": options})


def unload(server, name):
    return server.http.delete(f"/v1/models/{name}")


def names(server):
    return [each["id"] for each in server.http.get("/v1/models").json()["data"]]


def budgets(server, device="cpu"):
    return [worker["devices"][device]["budget"] for worker in server.stats()["workers"]]


def count(session):
    """A session of `ballast` counts its steps."""
    return session.step().actions.item()


@pytest.mark.slow
def test_a_model_comes_and_goes_while_another_streams_and_its_session_waits(tmp_path):
    with Server("--session-ttl", 2, "--state-dir", tmp_path) as server, Client(server.url) as client:
        (whole,) = budgets(server)
        indexes = []
        stream = client.open(**PLAY).stream(fps=16)
        stream.push(actions=MOVES)
        reader = threading.Thread(target=lambda: indexes.extend(chunk.index for chunk in stream))
        reader.start()

        def goes_on():
            seen = len(indexes)
            return until(lambda: len(indexes) > seen + 1)

        loaded = worldsvc("load", BALLAST, "--option", "blocks=2", "--port", server.port)
        assert (loaded.stdout, names(server)) == ("loaded ballast\n", ["tabletop", "ballast"])
        assert goes_on() and len(budgets(server)) == 2 and 0.9 * whole < sum(budgets(server)) <= whole
        session = client.open(model="ballast")
        assert [count(session), count(session)] == [1, 2]
        assert server.http.post("/v1/videos/sync", json={"model": "ballast", "prompt": "1"}).is_success

        assert "1 sessions wait" in worldsvc("unload", "ballast", "--port", server.port).stdout
        assert (names(server), budgets(server)) == (["tabletop"], [whole])
        assert goes_on()
        with pytest.raises(ServiceError, match="waits on disk until the model ballast is loaded again"):
            count(session)
        with Client(server.url) as other:
            idle = other.open(**PLAY)
        until(lambda: not server.session(idle.id))  # More than the time to live has passed.

        load(server, BALLAST, blocks=3).raise_for_status()
        assert server.session(session.id)["tier"] == "unusable"
        unload(server, "ballast").raise_for_status()
        load(server, BALLAST, blocks=2).raise_for_status()
        assert count(session) == 3 and goes_on()
        assert [folder.name for folder in tmp_path.glob("workers/*")] == ["3"]

        stream.stop()
        reader.join()
        assert indexes == list(range(len(indexes)))
        assert server.stats()["workers"][0]["restarts"] == 0


@pytest.mark.slow
def test_a_model_of_the_command_line_leaves_its_worker_and_stays_away_after_a_crash(twin):
    with Server(BALLAST, twin, "--option", "blocks=2") as server, Client(server.url) as client:
        pid = server.stats()["workers"][0]["pid"]
        counter = client.open(model="ballast")
        world = client.open(model="twin", **PLAY)
        reference = world.fork()
        expected = [reference.step(actions=MOVES).frames for _ in range(2)]
        np.testing.assert_array_equal(world.step(actions=MOVES).frames, expected[0])
        assert count(counter) == 1

        assert unload(server, "ballast").json()["waiting_sessions"] == 1
        assert server.stats()["workers"][0]["pid"] == pid
        server.kill_worker()  # Its successor must not be given the option that only ballast knew.
        np.testing.assert_array_equal(world.step(actions=MOVES).frames, expected[1])
        assert server.stats()["workers"][0]["models"] == ["twin"]

        unload(server, "twin").raise_for_status()
        assert names(server) == [] and server.stats()["workers"] == [] and server.http.get("/metrics").is_success
        load(server, BALLAST, blocks=2).raise_for_status()
        load(server, "tabletop").raise_for_status()  # The same weights, under another name.
        assert count(counter) == 2
        assert client.attach(world.id).step(actions=MOVES).index == 2


@pytest.mark.slow
def test_a_load_that_fails_changes_nothing(twin, tmp_path):
    next(twin.glob("*.safetensors")).write_bytes(b"cut short")
    with Server("--memory-budget", "cpu=64MiB", "--state-dir", tmp_path / "state") as server:
        refusals = {
            "damaged or incomplete": load(server, twin),
            "not a folder or a hub id": load(server, "nowhere"),
            "loaded already": load(server, "tabletop"),
            "unknown option": load(server, BALLAST, colour="red"),
            "a session of it 80": load(server, BALLAST, blocks=80),
            "no model 'ballast'": unload(server, "ballast"),
        }
        for problem, answer in refusals.items():
            assert answer.is_error and problem in answer.json()["error"]["message"]
        assert (names(server), budgets(server)) == (["tabletop"], [64 * MIB])
        assert list(tmp_path.glob("state/workers/*")) == []


@pytest.mark.slow
def test_idle_sessions_make_room_and_an_import_finds_its_model(tmp_path):
    with Server(BALLAST, "--memory-budget", "cpu=64MiB") as server:
        with Client(server.url) as client:
            idle = [client.open().id for _ in range(14)]
        until(lambda: not any(each["connections"] for each in server.stats()["sessions"]))
        load(server, "tabletop").raise_for_status()
        first = server.stats()["workers"][0]["devices"]["cpu"]
        assert first["session_state"] <= first["budget"] < 56 * MIB and sum(budgets(server)) <= 64 * MIB
        with Client(server.url) as client:
            assert {count(client.attach(each)) for each in idle} == {1}
            client.open(model="tabletop", **PLAY).export(tmp_path / "world")
            assert client.import_session(tmp_path / "world", "copy").model == "tabletop"

        request = {"model": "tabletop", "prompt": "red", "num_frames": 41}
        jobs = [server.http.post("/v1/videos", json=request).json()["id"] for _ in range(2)]
        unload(server, "tabletop").raise_for_status()
        assert [server.http.get(f"/v1/videos/{job}").json()["status"] for job in jobs] == ["completed"] * 2


@pytest.mark.slow
def test_waiting_sessions_count_on_the_disk_and_get_their_budget_back():
    with Server("--memory-budget", "disk=100MiB") as server, Client(server.url) as client:
        load(server, BALLAST, blocks=20).raise_for_status()
        sessions = [client.open(model="ballast") for _ in range(2)]
        sessions.append(sessions[0].fork())
        unload(server, "ballast").raise_for_status()
        assert server.stats()["disk"]["session_state"] > 20 * MIB and server.stats()["disk"]["budget"] == 100 * MIB
        load(server, BALLAST, blocks=20).raise_for_status()
        assert [count(each) for each in sessions] == [1, 1, 1]
        server.kill_worker()
        until(lambda: server.http.get("/readyz").status_code == 503)


@pytest.mark.slow
def test_each_replica_gets_the_model_and_its_sessions_survive_a_drain():
    with Server("--workers", 2, "--device", "cpu") as server, Client(server.url) as client:
        load(server, BALLAST).raise_for_status()
        assert [each["models"] for each in server.stats()["workers"]] == [["tabletop"]] * 2 + [["ballast"]] * 2
        session = client.open(model="ballast")
        first = server.session(session.id)["worker"]
        assert count(session) == 1 and server.http.post(f"/v1/workers/{first}/drain").json()["moved"] == 1
        assert count(session) == 2 and server.session(session.id)["worker"] == 5 - first


@pytest.mark.slow
def test_without_persistence_a_model_with_sessions_stays():
    with Server("--no-persist") as server, Client(server.url) as client:
        session = client.open(**PLAY)
        assert "would be lost" in unload(server, "tabletop").text
        assert session.step(actions=MOVES).index == 0


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["none", "layers"])
def test_on_a_card_the_weights_are_freed_and_the_budgets_follow(twin, offload):
    with Server("tabletop", twin, "--device", "cuda", "--no-compile", "--offload", offload) as server:
        before = server.stats()["devices"]["cuda:0"]
        unload(server, "twin").raise_for_status()
        after = server.stats()["devices"]["cuda:0"]
        assert after["weights"] == before["weights"] // 2 and after["budget"] > before["budget"]
        assert before["allocated"] - after["allocated"] >= after["weights"]
        load(server, twin).raise_for_status()
        assert sum(budgets(server, "cuda:0")) < before["budget"] - 512 * MIB  # The second process has its own context.
        with Client(server.url) as client:
            assert {client.open(model=name, **PLAY).step(actions=MOVES).index for name in names(server)} == {0}
