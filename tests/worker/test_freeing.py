"""However tensors leave a session or a job, they are freed at once. The cyclic collector is off throughout."""

import itertools
import re

import psutil
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from testkit.dreamzero import CHECKPOINT
from testkit.releases import write_matrix_game, write_self_forcing
from tests.support.servers import Server, until, worldsvc
from tests.support.workers import BALLAST, LocalWorker, collector_off, failed, succeeded
from worldsvc.client import Client
from worldsvc.ipc.jobs import JobFinished, JobFrames, JobOutput, JobProgress
from worldsvc.ipc.sessions import ExportSession, ImportSession, ResetSession, Rewind
from worldsvc.protocol.errors import bad_input

MIB = 1 << 20
ROLLOUTS = {
    "self_forcing": write_self_forcing,
    "krea": write_self_forcing,
    "universal": write_matrix_game,
}


def on_devices(*names, also_on_gpu):
    return [f"{name} cpu" for name in names] + [pytest.param(f"{also_on_gpu} cuda:0", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=on_devices("tabletop", "dreamzero", *ROLLOUTS, also_on_gpu="self_forcing"))
def family(request, tmp_path_factory):
    name, device = request.param.split()
    folder = tmp_path_factory.mktemp("family")
    if name in ROLLOUTS:
        model = ROLLOUTS[name](folder / name, name)
        return LocalWorker(folder, model, device=device, options={"size": "48x32"})
    return LocalWorker(folder, CHECKPOINT if name == "dreamzero" else name, device=device)


@pytest.fixture
def local(family):
    """It has one session, "a", which has taken a step. Closing all sessions must leave nothing."""
    with collector_off():
        family.open("a")
        family.step("a")
        yield family
        for session in family.tiers():
            family.close(session)
        family.replies.clear()
        assert family.strays() == []


def held(local):
    return sum(local.manager.report()[0].values())


def failing(error, after):
    """Each call of a module raises, from the given one on."""
    calls = itertools.count()

    def fail(*_):
        if next(calls) >= after:
            raise error()

    return register_module_forward_pre_hook(fail)


@pytest.mark.slow
def test_steps_marks_rewinds_resets_and_forks(local):
    local.mark("a", "early")
    local.fork("a", "twin")
    for prompt in ("", "another prompt"):
        local.step("a", prompt=prompt)
        local.step("twin")
        assert local.strays() == []
    local.close("twin")
    assert local.strays() == []
    local.change("a", Rewind, mark="early")
    assert local.strays() == []
    local.change("a", ResetSession, {"marks": {}}, inputs={})
    assert local.strays() == []


@pytest.mark.parametrize("tiers", [["host"], ["disk"], ["host", "disk"]], ids="-".join)
def test_moving_out_and_back(local, tiers):
    for tier in tiers:
        local.move("a", tier)
        assert local.tiers() == {"a": tier}
        assert (held(local) == 0) == (tier == "disk")
        assert local.strays() == []
    local.step("a")
    assert local.strays() == []


def test_export_and_import(local, tmp_path):
    file = str(tmp_path / "export.zip")
    local.ask(ExportSession(local.metadata["a"], file))
    local.close("a")
    local.ask(ImportSession(local.metadata["a"], file))
    assert held(local) > 0
    assert local.strays() == []


def chained():
    """As libraries raise them: with a cause, which a local variable of its own frame refers to."""
    activations = torch.ones(8)
    try:
        raise ValueError(len(activations))
    except ValueError as cause:
        kept = cause
    error = RuntimeError("wrapped")
    error.__cause__ = kept
    return error


@pytest.mark.parametrize("error", [chained, lambda: bad_input("prompt", "refused")], ids=["bug", "refusal"])
def test_a_failed_step(local, error):
    with failing(error, after=12):
        assert failed(local.answer(local.send_step("a")))
    assert local.strays() == []


@pytest.mark.parametrize("slices", [0, 3, 12, "finalizing"])
def test_a_session_that_is_closed_in_mid_step(local, slices):
    local.open("b")
    call = local.send_step("a")
    counted = itertools.count()
    local.run(until=lambda: call in local.replies or next(counted) == slices)
    local.send_step("b")
    local.close("a")
    assert failed(local.replies.pop(call)) == (slices != "finalizing")
    assert local.strays() == []


def test_a_session_that_is_closed_in_a_batch(tmp_path):
    local = LocalWorker(tmp_path, "tabletop")
    batches = []
    local.loaded.model.networks.vae.post_quant_conv.register_forward_pre_hook(
        lambda _, x: batches.append(x[0].shape[1])
    )
    with collector_off():
        for session in "abc":
            local.open(session)
        for session in "abc":
            local.send_step(session)
        local.run(until=lambda: batches[-1] == 3)
        start_of_another = local.send_open("d", mode="policy")
        for session in "abc":
            local.close(session)
        assert local.strays() == []
        succeeded(local.answer(start_of_another))


def test_a_restored_session_lets_go_of_its_snapshot_as_it_replays(tmp_path):
    local = LocalWorker(tmp_path, BALLAST)
    local.loaded.model.replays_cheaply = True
    with collector_off():
        local.open("a")
        local.snapshot("a")
        for _ in range(6):
            local.step("a")
        local.move("a", "disk")
        call = local.send_step("a")
        local.run(until=lambda: local.record("a").state.get("blocks"))
        local.run(until=lambda: call in local.replies or len(local.strays()) > 1)  # One is being replaced.
        assert call in local.replies


@pytest.fixture(scope="module", params=on_devices("wan-a14b", "flux", also_on_gpu="wan-a14b"))
def pipeline(request, tmp_path_factory):
    from testkit.running_cases import saved_pipeline  # Slow to import.

    folder = tmp_path_factory.mktemp("pipeline")
    name, device = request.param.split()
    saved_pipeline(name, folder)
    return LocalWorker(folder, folder / name, device=device)


def end_a_job(local, how):
    reports = local.job(local.job_request())
    if how == "finished":
        assert isinstance(list(reports)[-1], JobFinished)
    elif how == "failed":
        with failing(chained, after=40):
            assert failed(list(reports)[-1])
    elif how == "cancelled between reports":
        assert isinstance(next(reports), JobProgress | JobFrames | JobOutput)
    else:
        local.send_job(local.job_request())
        local.worker.scheduler.run_slice()
    del reports
    local.end_job()
    local.replies.clear()


ENDS = ["finished", "failed", "cancelled between reports", "cancelled after a slice"]


@pytest.mark.parametrize("how", ENDS)
def test_a_job_of_a_session_model(local, how):
    end_a_job(local, how)
    assert local.strays() == []


@pytest.mark.parametrize("how", ENDS)
def test_a_job_of_a_pipeline(pipeline, how):
    with collector_off():
        end_a_job(pipeline, how)
        assert pipeline.strays() == []


def ballast_server(*flags, blocks=1):
    """Each session holds 100 MiB."""
    return Server(BALLAST, "--option", f"blocks={blocks}", "--option", f"block_bytes={100 * MIB // blocks}", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 25])
def test_a_worker_grows_by_what_it_counts_while_sessions_take_turns_and_expire(blocks):
    with ballast_server("--memory-budget", "cpu=110MiB", "--session-ttl", 0.5, blocks=blocks) as server:
        worker = psutil.Process(server.stats()["workers"][0]["pid"])
        before = worker.memory_info().rss
        with Client(server.url) as client:
            sessions = [client.open() for _ in range(4)]
            for session in 2 * sessions:
                session.step()
                assert server.stats()["total_nbytes"] == 100 * MIB
                assert worker.memory_info().rss - before < 150 * MIB
        until(lambda: server.stats()["total_nbytes"] == 0)
        assert worker.memory_info().rss - before < 50 * MIB


def test_what_an_adapter_leaks_is_shown_as_unexplained():
    with ballast_server(blocks=25) as server, Client(server.url) as client:
        session = client.open()
        assert server.stats()["devices"]["cpu"]["unexplained"] < 30 * MIB
        session.step(leak=200 * MIB)
        assert 190 * MIB < server.stats()["devices"]["cpu"]["unexplained"] < 240 * MIB
        metrics = dict(line.rsplit(" ", 1) for line in server.http.get("/metrics").text.splitlines())
        assert 190 * MIB < float(metrics['worldsvc_bytes{device="cpu",use="unexplained"}']) < 240 * MIB
        table = worldsvc("stats", "--url", server.url).stdout
        assert re.search(r"unexplained.*\n.*\n *cpu .* (19|2[0-3])\d(\.\d)? MiB +0% *\n", table), table


def test_a_full_dreamzero_window_is_freed_before_the_next_begins_and_a_failure_then_loses_nothing(tmp_path):
    def fail(*_):
        caches_during_step.append(state.get("kv_cache"))
        raise RuntimeError

    local = LocalWorker(tmp_path, CHECKPOINT)
    caches_during_step = []
    for session in ("a", "twin"):
        local.open(session)
        for _ in range(4):
            local.step(session)
    state = local.record("a").state
    before = held(local)
    with local.loaded.model.networks.vae.quant_conv.register_forward_pre_hook(fail):
        assert local.answer(local.send_step("a")).code == "internal"
    assert caches_during_step == [()] and held(local) < before
    assert (local.step("a")["actions"] == local.step("twin")["actions"]).all()
