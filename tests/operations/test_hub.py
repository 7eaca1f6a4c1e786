"""A model from the hub stays at its commit, and a download that fails says why and leaves nothing."""

import os
import shutil
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.operations.play import MOVES, PLAY
from tests.support.hub import FIRST_COMMIT, Hub, unreachable_hub
from tests.support.servers import WORLDSVC, Server, environment, until, worldsvc
from worldsvc.adapters.tabletop.adapter import TabletopAdapter
from worldsvc.client import Client
from worldsvc.hub import commits
from worldsvc.hub.pins import Pins
from worldsvc.protocol.errors import StartupError
from worldsvc.repository import Repository
from worldsvc.worker.models.discovery import find_adapters

MODEL = "acme/table"
SECOND_COMMIT = "1" * 40
WEIGHTS = next(TabletopAdapter.built_in.glob("*.safetensors")).name


@pytest.fixture
def hub(tmp_path):
    shutil.copytree(TabletopAdapter.built_in, tmp_path / "first" / MODEL)
    with Hub(tmp_path / "first") as hub:
        hub.cache = tmp_path / "cache"
        hub.variables = {"HF_HUB_CACHE": str(hub.cache), "HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0"}
        yield hub


@pytest.fixture
def in_process(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", hub.address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("time.sleep", lambda _: None)
    return hub


def upload_other_weights(hub):
    root = shutil.copytree(hub.commits[FIRST_COMMIT], hub.cache.with_name("second"))
    file = root / MODEL / WEIGHTS
    save_file({name: each * 1.01 for name, each in load_file(file).items()}, file)
    hub.commits[SECOND_COMMIT] = root
    hub.refs |= {"main": SECOND_COMMIT, "v1": FIRST_COMMIT}


def cached_commits(hub):
    return sorted({file.parent.name for file in hub.cache.glob("*/snapshots/*/*.safetensors")})


@pytest.mark.slow
def test_an_upload_changes_nothing_while_sessions_need_the_old_weights(hub, tmp_path):
    flags = [MODEL, "--state-dir", tmp_path / "state"]
    with Server(*flags, **hub.variables) as server, Client(server.url) as client:
        session = client.open(**PLAY)
        session.step(actions=MOVES)
        upload_other_weights(hub)
        server.kill_worker()
        assert session.step(actions=MOVES).index == 1
    with Server(*flags, **hub.variables) as server, Client(server.url) as client:
        assert client.attach(session.id).step(actions=MOVES).index == 2
        assert cached_commits(hub) == [FIRST_COMMIT]
        server.close_sessions()
        server.http.delete(f"/v1/models/{MODEL}").raise_for_status()
        server.http.post("/v1/models", json={"model": MODEL}).raise_for_status()
        assert cached_commits(hub) == [FIRST_COMMIT, SECOND_COMMIT]


@pytest.mark.slow
def test_a_new_revision_is_loaded_beside_the_old_and_keeps_its_name(hub):
    newer = f"{MODEL}@{SECOND_COMMIT}"
    with Server(MODEL, **hub.variables) as server, Client(server.url) as client:
        upload_other_weights(hub)
        assert server.http.post("/v1/models", json={"model": newer}).json()["id"] == newer
        session = client.open(model=newer, **PLAY)
        server.http.delete(f"/v1/models/{MODEL}").raise_for_status()
        server.kill_worker()
        assert session.step(actions=MOVES).index == 0

        hub.faults[WEIGHTS] = ["stall"]
        shutil.copytree(TabletopAdapter.built_in, hub.commits[SECOND_COMMIT] / "acme/huge")
        with ThreadPoolExecutor() as threads:
            loading = threads.submit(server.http.post, "/v1/models", json={"model": "acme/huge"})
            until(lambda: not hub.faults[WEIGHTS] and list(hub.cache.rglob("*.incomplete")))
            server.http.delete("/v1/models/acme/huge").raise_for_status()
        assert loading.result().json()["error"]["code"] == "cancelled" and not list(hub.cache.rglob("*.incomplete"))


def test_a_companion_has_a_pin_of_its_own_and_a_killed_download_is_cleared(in_process, tmp_path, monkeypatch):
    pins = Pins(tmp_path / "pins")
    monkeypatch.setattr(commits, "_pins", pins)
    find_adapters([MODEL], {})
    file = Repository(MODEL).file(WEIGHTS)
    left_over = file.resolve().with_name("etag.0123abcd.incomplete")
    left_over.touch()
    upload_other_weights(in_process)
    pins.remove(MODEL)
    assert Repository(MODEL).file(WEIGHTS) == file and not left_over.exists()


@pytest.mark.slow
def test_an_online_plan_leaves_the_next_offline_start_whole_and_the_cache_shared(hub):
    before = os.umask(0o002)
    try:
        with Server(MODEL, **hub.variables):
            pass
    finally:
        os.umask(before)
    for path in [*hub.cache.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o064 == 0o064, path
    upload_other_weights(hub)
    worldsvc("plan", MODEL, **hub.variables).check_returncode()
    with (
        unreachable_hub() as nowhere,
        Server(MODEL, f"{MODEL}@{FIRST_COMMIT}", **hub.variables | {"HF_ENDPOINT": nowhere}) as server,
    ):
        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == [
            MODEL,
            f"{MODEL}@{FIRST_COMMIT}",
        ]


@pytest.mark.slow
def test_ctrl_c_during_a_download_leaves_no_partial_file(hub):
    hub.faults[WEIGHTS] = ["stall"]
    with subprocess.Popen([WORLDSVC, "serve", MODEL, "--port", "0"], env=environment(**hub.variables)) as server:
        try:
            until(lambda: not hub.faults[WEIGHTS] and list(hub.cache.rglob("*.incomplete")))
        finally:
            server.send_signal(signal.SIGINT)
    assert list(hub.cache.rglob("*.incomplete")) == []


def test_a_revision_is_a_branch_a_tag_or_a_commit(in_process):
    upload_other_weights(in_process)
    for location, commit in {
        MODEL: SECOND_COMMIT,
        f"{MODEL}@v1": FIRST_COMMIT,
        f"{MODEL}@{FIRST_COMMIT}": FIRST_COMMIT,
    }.items():
        repository = Repository(location)
        assert (repository.name, repository.file(WEIGHTS).parent.name) == (MODEL, commit)
    with pytest.raises(StartupError, match="no such branch, tag or commit"):
        Repository(f"{MODEL}@v9").file(WEIGHTS)
    with pytest.raises(StartupError, match="not a folder or a hub id"):
        Repository(f"{MODEL}@../x")


@pytest.mark.parametrize("status", [403, 503])
def test_a_cached_model_needs_no_answer_from_the_hub(in_process, status):
    file = Repository(MODEL).file(WEIGHTS)
    Repository(MODEL).file("config.json")
    for name in ("config.json", "model_index.json"):
        in_process.faults[name] = [status] * 200
    assert Repository(MODEL).file(WEIGHTS) == file and Repository(MODEL).find("model_index.json") is None


@pytest.mark.parametrize("faults", [[503] * 8, [429], ["cut"] * 7])
def test_what_may_pass_is_tried_again(in_process, faults):
    in_process.faults[WEIGHTS] = list(faults)
    assert Repository(MODEL).file(WEIGHTS).read_bytes() == (TabletopAdapter.built_in / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [(503, "answered 503 Service Unavailable for"), (403, "answered 403 Forbidden for"), ("cut", "cannot be fetched")],
)
def test_what_does_not_pass_is_said_in_one_line(in_process, fault, problem):
    in_process.faults[WEIGHTS] = [fault] * 200
    with pytest.raises(StartupError, match=problem) as refusal:
        Repository(MODEL).file(WEIGHTS)
    assert WEIGHTS in str(refusal.value) and "\n" not in str(refusal.value)
    assert list(in_process.cache.rglob("*.incomplete")) == []


@pytest.mark.slow
def test_a_stock_pipeline_fetches_only_what_it_loads_and_says_so(hub, studio):
    folder = shutil.copytree(studio.folder / "stable-audio", hub.commits[FIRST_COMMIT] / "acme/audio")
    unused = ["model.safetensors", "model.ckpt", "vae/diffusion_pytorch_model.fp16.safetensors"]
    for name in unused:
        (folder / name).write_bytes(b"not needed")
    with Server("acme/audio", **hub.variables) as server:
        assert "downloading vae/diffusion_pytorch_model.safetensors of acme/audio" in server.log
    assert not {f"acme/audio/{name}" for name in unused} & set(hub.downloads)
