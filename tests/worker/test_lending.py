"""Attention borrows the device memory that no session needs."""

import dataclasses

import numpy as np
import pytest
import torch

from testkit.releases import write_self_forcing
from tests.support.workers import LocalWorker, collector_off, succeeded
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.worker import worker
from worldsvc.worker.models.discovery import find_adapters

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return write_self_forcing(tmp_path_factory.mktemp("release") / "self_forcing")


@pytest.fixture
def start(release, tmp_path, monkeypatch):
    """Starts a worker whose budget holds so many sessions and so many of the workspace's buffers."""

    def start(sessions, buffers):
        def start_models(*arguments):
            ready = original(*arguments)
            (model,) = (each.model for each in ready.models.values())
            # Only the session that is stepping has room reserved for latents that wait to be decoded.
            resting = model.session_bytes("play", {}) - plan.items["decoder_latents"]
            budget = sessions * resting + plan.items["decoder_latents"] + buffers * model.workspace_bytes
            assert ready.lendable_bytes > budget
            return dataclasses.replace(ready, budgets=ready.budgets | {"cuda:0": budget}, lendable_bytes=budget)

        monkeypatch.setattr(worker, "start_models", start_models)
        local = LocalWorker(tmp_path / f"{sessions}-{buffers}", release, device="cuda:0", options=options)
        local.buffer = local.loaded.model.workspace_bytes
        local.layers = local.loaded.model.networks.transformer.config.num_layers
        return local

    original = worker.start_models
    options = {"size": "48x32", "window": 6}
    (adapter,) = find_adapters([str(release)], options)
    plan = adapter.plan(torch.float32)
    return start


def take_steps(local, sessions, steps=1):
    """After each slice, the loan must fit beside all that sessions hold and have reserved."""

    def is_over_budget():
        return local.stats()["borrowed"] > local.manager.free("cuda:0")

    frames = []
    for session in steps * sessions:
        call = local.send_step(session)
        local.run(until=is_over_budget)
        assert not is_over_budget()
        frames.append(succeeded(local.replies.pop(call)).outputs["frames"]["data"].copy())
    return frames


def test_a_loan_saves_copies_changes_no_number_and_is_explained(start, simulated):
    frames = []
    copied = []
    for local in (start(sessions=1, buffers=0), start(sessions=1, buffers=100)):
        with collector_off():
            local.open("a")
            frames.append(take_steps(local, "a", steps=2))
            before = simulated.counters.copied_bytes
            frames[-1] += take_steps(local, "a")
            copied.append(simulated.counters.copied_bytes - before)
            assert local.strays() == []
    np.testing.assert_equal(*frames)
    assert copied[1] < copied[0]
    assert local.stats()["borrowed"] == local.layers * local.buffer < local.stats()["workspace"]


def test_a_newcomer_gets_the_room_and_buffers_are_not_allocated_again_for_each_step(start, monkeypatch):
    def borrow(workspace, nbytes):
        original(workspace, nbytes)
        levels.append(workspace.borrowed_bytes)

    local = start(sessions=2, buffers=1)
    levels = []
    original = Workspace.borrow
    local.open("a")
    take_steps(local, "a", steps=2)
    assert local.stats()["borrowed"] == local.layers * local.buffer > local.buffer
    local.open("b")
    take_steps(local, "ab")
    monkeypatch.setattr(Workspace, "borrow", borrow)
    take_steps(local, "ab", steps=2)
    assert set(levels) == {local.buffer} and not local.mover.moves

    local.move("b", "host")
    take_steps(local, "a")
    assert local.stats()["borrowed"] == local.layers * local.buffer
    take_steps(local, "b")
    assert local.stats()["borrowed"] == local.buffer and local.tiers() == {"a": "device", "b": "device"}


def test_a_buffer_that_cannot_be_had_fails_no_step(start, monkeypatch):
    def empty_like(tensor, **options):
        if tensor.dtype == torch.uint8:
            raise torch.OutOfMemoryError
        return original(tensor, **options)

    local = start(sessions=1, buffers=100)
    original = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", empty_like)
    local.open("a")
    take_steps(local, "a", steps=2)
    assert local.stats()["borrowed"] == 0 and local.worker.stats().out_of_memory_errors == 0


def test_nothing_is_lent_while_a_job_runs(start):
    local = start(sessions=1, buffers=100)
    local.open("a")
    take_steps(local, "a", steps=2)
    call = local.send_job(local.job_request())
    local.worker.scheduler.run_slice()
    assert local.stats()["borrowed"] == 0
    succeeded(local.answer(call))
    take_steps(local, "a")
    assert local.stats()["borrowed"] == 0
    local.end_job()
    take_steps(local, "a")
    assert local.stats()["borrowed"] == local.layers * local.buffer


def test_a_loan_that_makes_a_step_run_out_of_memory_moves_no_session_and_is_halved(start):
    def run_out(*_):
        if local.stats()["borrowed"] > local.layers // 2 * local.buffer:
            raise torch.OutOfMemoryError

    local = start(sessions=2, buffers=100)
    for session in "ab":
        local.open(session)
    expected = take_steps(local, "b", steps=3)
    local.loaded.model.networks.transformer.head.register_forward_pre_hook(run_out)
    np.testing.assert_equal(take_steps(local, "a", steps=3), expected)
    assert local.worker.stats().out_of_memory_errors == 1 and not local.mover.moves
    assert local.stats()["borrowed"] == local.layers // 2 * local.buffer
    local.close("a")
    local.close("b")
    assert local.worker._lender._ceiling > local.layers * local.buffer
