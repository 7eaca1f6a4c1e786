"""Running out of memory in spite of the budgets."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from testkit.dreamzero import CHECKPOINT
from testkit.releases import write_self_forcing
from testkit.simulated_gpu import Card
from tests.support.servers import Server
from tests.support.workers import BALLAST, LocalWorker, collector_off, room_on_the_card, succeeded
from worldsvc.client import Client, ServiceError
from worldsvc.ipc.jobs import JobFinished, JobFrames
from worldsvc.media.out_of_memory import exhausted_device, is_out_of_memory
from worldsvc.protocol.errors import bad_input

MIB = 1 << 20


def running_out(*at):
    """These calls of modules, counted from now, run out of memory."""
    calls = itertools.count()

    def fail(*_):
        if next(calls) in at:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    return register_module_forward_pre_hook(fail)


def errors(local):
    return local.worker.stats().out_of_memory_errors


def numbers(outputs):
    return outputs["frames"]["data"] if "frames" in outputs else outputs["actions"]


def test_what_counts_as_out_of_memory_and_whose():
    gpu = torch.device("cuda:0")
    with pytest.raises(RuntimeError) as on_host:
        torch.empty(1 << 60, dtype=torch.uint8)
    in_cublas = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    failures = [on_host.value, MemoryError(), torch.OutOfMemoryError(), in_cublas]
    assert all(map(is_out_of_memory, failures))
    assert [exhausted_device(each, gpu).type for each in failures] == ["cpu", "cpu", "cuda", "cuda"]
    assert not is_out_of_memory(bad_input("prompt", "'out of memory' is too short"))


@pytest.fixture(scope="module", params=["tabletop", "dreamzero", "self_forcing"])
def family(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp("family")
    if name == "self_forcing":
        return LocalWorker(folder, write_self_forcing(folder / name), options={"size": "48x32"})
    return LocalWorker(folder, CHECKPOINT if name == "dreamzero" else name)


@pytest.fixture
def local(family):
    """The session "a" has taken a step, and its idle "twin" has given `expected` for the next two."""
    with collector_off():
        for session in ("a", "twin"):
            family.open(session)
            family.step(session)
        family.expected = [numbers(family.step("twin")).copy() for _ in range(2)]
        yield family
        assert family.strays() == []
        for session in family.tiers():
            family.close(session)
        family.end_job()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["step", "restore", "finalizing"])
def test_a_second_try_gives_the_same_numbers(local, where):
    before = errors(local)
    if where == "restore":
        local.mover.unload(local.record("a"))
    call = local.send_step("a")
    if where == "finalizing":
        local.run(until=lambda: call in local.replies)
    with running_out(5):
        reply = succeeded(local.answer(call))
    assert errors(local) == before + 1
    assert local.tiers() == {"a": "device", "twin": "disk"}
    assert ("retry" in reply.measurements.stages) == (where != "finalizing")
    np.testing.assert_array_equal([numbers(reply.outputs), numbers(local.step("a"))], local.expected)


def test_a_second_failure_is_reported_and_loses_nothing(local):
    before = errors(local)
    with running_out(5, 11):
        error = local.answer(local.send_step("a"))
    assert error.code == "out_of_memory"
    assert error.message == "cpu ran out of memory, even with idle sessions moved out; the session is as it was"
    assert errors(local) == before + 2 and not local.manager.reservations and local.strays() == []
    np.testing.assert_array_equal([numbers(local.step("a")) for _ in range(2)], local.expected)
    np.testing.assert_array_equal(numbers(local.step("twin")), numbers(local.step("a")))


def test_a_job_goes_on_where_it_failed_and_reports_nothing_twice(local):
    def summary(reports):
        return [each.frames["data"].tobytes() if isinstance(each, JobFrames) else each for each in reports]

    *expected, _ = summary(local.job(local.job_request()))
    local.end_job()
    local.disconnect("twin")
    reports = local.job(local.job_request())
    before = errors(local)
    first = summary(itertools.islice(reports, 2))
    with running_out(5):
        *rest, last = summary(reports)
    assert first + rest == expected and isinstance(last, JobFinished)
    assert errors(local) == before + 1 and local.tiers() == {"a": "device", "twin": "disk"}


@pytest.mark.parametrize("failures", [1, 2])
def test_a_batch_is_tried_again_whole_and_then_one_by_one(tmp_path, failures):
    def decode(_, given):
        sizes.append(given[0].shape[1])
        if sizes[-1] == 3 and sizes.count(3) <= failures:
            raise torch.OutOfMemoryError

    local = LocalWorker(tmp_path, "tabletop")
    sizes = []
    for session in "abcd":
        local.open(session)
    expected = numbers(local.step("d"))
    local.loaded.model.networks.vae.post_quant_conv.register_forward_pre_hook(decode)
    calls = [local.send_step(session) for session in "abc"]
    for call in calls:
        assert np.abs(np.int16(numbers(local.answer(call).outputs)) - expected).max() <= 1
    assert sizes == ([3, 3] if failures == 1 else [3, 3, 1, 1, 1])
    assert errors(local) == failures and local.tiers()["d"] == "disk"


@pytest.fixture
def card(tmp_path):
    """A worker on a GPU with the sessions "a" and "idle", of 64 MiB each."""
    with collector_off():
        local = LocalWorker(tmp_path, BALLAST, device="cuda:0", options={"block_bytes": 16 * MIB})
        for session in ("a", "idle"):
            local.open(session)
            local.step(session)
        yield local
        for session in local.tiers():
            local.close(session)


@pytest.mark.gpu
@pytest.mark.parametrize("work", ["open", "step", "restore", "job"])
def test_a_full_card_makes_idle_sessions_move_to_the_host(card, work):
    if work == "restore":
        card.move("a", "host")
    with room_on_the_card(24 * MIB):
        if work == "open":
            card.open("new")
        elif work == "job":
            card.disconnect("idle")
            reports = list(card.job(card.job_request(str(64 * MIB))))
            assert [each.frames["data"].max() for each in reports if isinstance(each, JobFrames)] == list(range(13))
            card.end_job()
        else:
            assert card.step("a", scratch=16 * MIB * (work == "step"))["actions"].item() == 2
    assert errors(card) == 1 and card.tiers()["idle"] == "host"
    assert card.step("idle")["actions"].item() == 2


@pytest.mark.gpu
def test_a_failure_on_the_card_frees_all_that_it_took(card):
    before = card.stats()
    with room_on_the_card(24 * MIB):
        assert card.answer(card.send_step("a", scratch=256 * MIB)).code == "out_of_memory"
    after = card.stats()
    assert after["unexplained"] == before["unexplained"] and after["allocated"] == before["allocated"] - 64 * MIB
    assert card.step("a", leak=16 * MIB)["actions"].item() == 2
    assert card.stats()["unexplained"] == before["unexplained"] + 16 * MIB


def test_a_server_logs_and_counts_it():
    flags = "--device", "cuda", "--option", f"block_bytes={16 * MIB}", "--memory-budget", "cuda=1GiB"
    with Server(BALLAST, *flags, card=Card(gib=2, values=False)) as server, Client(server.url) as client:
        session = client.open()
        idle = client.open()
        session.step(scratch=(1536 - 100) * MIB)
        assert server.session(idle.id)["tier"] == "host"
        with pytest.raises(ServiceError, match="cuda:0 ran out of memory, even with idle sessions moved out"):
            session.step(scratch=2048 * MIB)
        assert session.step().index == 1
        assert f"session '{session.id}' ran out of memory on cuda:0, and is tried again with idle" in server.log
        assert "worldsvc_out_of_memory_errors_total 3" in server.http.get("/metrics").text
        devices = server.stats()["devices"]
        assert devices["cuda:0"]["unexplained"] < MIB and "unexplained" in devices["cpu"]
