"""One model over several real processes."""

import os
import signal
import tempfile
from functools import partial

import numpy as np
import pytest
import torch

from testkit.cases import Case
from testkit.dreamzero import CHECKPOINT, assert_matches, observation
from testkit.releases import write_lingbot_world, write_matrix_game, write_self_forcing
from testkit.running_cases import saved_pipeline, send
from tests.conformance.test_cases import HAS_VISION, directly
from tests.support.servers import Server, until, worldsvc
from worldsvc.client import Client

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

STREAM_OPTIONS = ["--option", "size=48x32", "--option", "positions=relative", "--option", "window=7"]
GREY = np.full((32, 48, 3), 90, np.uint8)
STREAMS = {"longlive": {"prompt": "red"}, "game": {"image": GREY}, "world": {"image": GREY}}
TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")]
long = partial(pytest.param, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_self_forcing(folder / "longlive", "longlive")
    write_matrix_game(folder / "game")
    write_lingbot_world(folder / "world", "v1")
    return folder


def split(modes):
    """The flags for each of these modes, with a degree of two."""
    return [flag for mode in modes.split("+") for flag in ("--parallel", f"{mode}=2")]


def streams(server):
    with Client(server.url) as client:
        for model, start in STREAMS.items():
            with client.open(model=model, **start) as session:
                yield np.concatenate([session.step(prompt="blue" if n > 3 else None).frames for n in range(6)])


@pytest.fixture(scope="module")
def alone(folder):
    with Server(CHECKPOINT, *(folder / name for name in STREAMS), *STREAM_OPTIONS) as server, server.robot() as robot:
        for index in range(3):
            robot.infer("a", **observation(index))
        return list(streams(server)), server.session("a")


def assert_equals_its_pipeline(server, folder, model, **request):
    case = Case(model, request)
    assert np.abs(send(case, str(server.http.base_url))[0] - directly(case, folder)).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "modes",
    [
        "guidance",
        "ulysses",
        "ring",
        "tensor",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("fsdp", "guidance+ulysses")),
    ],
)
def test_each_mode_of_our_core_gives_the_same_results(modes, folder, alone):
    stock = (
        {"flux": {}, "z-image": {"negative_prompt": "a very long and blurry text " * 3}}
        if modes in ("ulysses", "fsdp")
        else {}
    )
    for name in ("wan-t2v", *stock):
        saved_pipeline(name, folder)
    models = [CHECKPOINT, *(folder / name for name in (*STREAMS, "wan-t2v", *stock))]
    with Server(*models, *STREAM_OPTIONS, *split(modes)) as server, server.robot() as robot:
        for index in range(3):
            assert_matches(robot.infer("a", **observation(index)), index)
        held = server.session("a")
        stats = server.stats()
        followers = [rank["device"] for rank in stats["workers"][0]["ranks"][1:]]
        cache_bytes = held["items"]["kv_cache"]
        share = cache_bytes / (1 + len(followers))
        assert cache_bytes == alone[1]["items"]["kv_cache"]
        assert held["nbytes"]["cpu"] <= alone[1]["nbytes"]["cpu"] - 0.8 * share * len(followers)
        for device in followers:
            assert 0.8 * share <= held["nbytes"][device] == stats[f"nbytes:{device}"]
        with Client(server.url) as client:
            twin = client.attach("a").fork()
            assert server.stats()["total_nbytes"] == stats["total_nbytes"]
            assert_matches(twin.step(**observation(3)).actions, 3)
            twin.export(folder / "twin.zip")
            assert_matches(client.import_session(folder / "twin.zip").step(**observation(4)).actions, 4)
        for index in range(3, 6):
            assert_matches(robot.infer("a", **observation(index)), index)
        for ours, expected in zip(streams(server), alone[0], strict=True):
            assert np.abs(np.int16(ours) - expected).max() <= 1
        for name, request in {"wan-t2v": {}, **stock}.items():
            assert_equals_its_pipeline(server, folder, name, **request)
        if modes == "ulysses":
            one_token = {"model": "wan-t2v", "prompt": "red", "size": "16x16", "num_frames": 1}
            assert "too few to share among 2 devices" in server.http.post("/v1/videos/sync", json=one_token).text
        server.close_sessions()
        assert server.stats()["total_nbytes"] == 0
        assert server.stats()["workers"][0]["restarts"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("modes", ["guidance", long("ring"), long("guidance+ulysses")])
def test_sessions_spill_and_outlive_a_dead_rank(modes):
    flags = [*split(modes), "--option", "history=streaming", "--memory-budget", "cpu=4MiB"]
    with Server(CHECKPOINT, *flags) as server, server.robot() as robot:
        for index in range(6):
            if index == 3:
                assert server.stats()["workers"][0]["moves"]["disk"] > 0
                os.kill(server.stats()["workers"][0]["ranks"][-1]["pid"], signal.SIGKILL)
            for name in "abc":
                assert_matches(robot.infer(name, **observation(index, newest_only=True)), index, "streaming")
        until(lambda: server.stats()["workers"][0]["restarts"] == 1)


@pytest.mark.slow
@pytest.mark.parametrize("modes", ["guidance", "ulysses", pytest.param("ring", marks=pytest.mark.long)])
def test_a_restored_cache_goes_back_to_its_ranks(modes):
    with Server(CHECKPOINT, *split(modes), "--no-persist") as server, Client(server.url) as client:
        session = client.open()
        for index in range(2):
            session.step(**observation(index))
        with tempfile.NamedTemporaryFile() as file:
            session.export(file.name)
            restored = client.import_session(file.name)
        for each in (session, restored):
            assert_matches(each.step(**observation(2)).actions, 2)
        before, after = (server.session(each.id)["nbytes"] for each in (session, restored))
        assert after == pytest.approx(before, rel=0.02) and len(after) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--parallel", "ulysses=3"], "--parallel ulysses=3 does not divide the 4 heads; these degrees would: 2, 4"),
        (["--parallel", "ring=3", "--device", "cpu,cpu,cpu,cpu"], "the degree can be 1, 2, 4"),
        (["--parallel", "guidance=4"], "its degree can only be 2"),
        (["--parallel", "guidance=2", "--parallel", "ulysses=3"], "ulysses=3 does not divide the 4 heads"),
        (split("ulysses+ring"), "give one mode, or guidance and one other"),
        ([*split("tensor"), "--cuda-graphs"], "--parallel tensor cannot go with --cuda-graphs"),
        ([*split("ulysses"), "--offload", "layers"], "--parallel cannot go with --offload"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_its_cause(flags, problem):
    result = worldsvc("serve", "--port", 0, *flags)
    assert result.returncode == 1 and problem in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        pytest.param(*pair, marks=TWO_GPUS)
        for pair in [("qwen-image", "ring"), ("flux2", "tensor"), ("wan-t2v", "ulysses")]
    ],
)
def test_plans_that_need_gpus(model, mode, folder):
    model = "klein" if model == "flux2" and not HAS_VISION else model  # It has the same transformer.
    saved_pipeline(model, folder)
    with Server(folder / model, "--device", "cuda", "--parallel", f"{mode}=2") as server:
        ours = send(Case(model), str(server.http.base_url))[0]
    with Server(folder / model, "--device", "cuda") as server:
        assert np.abs(np.int16(ours) - send(Case(model), str(server.http.base_url))[0]).mean() < 3
