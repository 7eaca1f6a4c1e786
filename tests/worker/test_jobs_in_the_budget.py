"""A job takes its memory from the sessions' budget, and never from a session that is in use."""

import time

import pytest
import torch

from tests.support.workers import BALLAST, LocalWorker, succeeded
from worldsvc.ipc.jobs import AdvanceJob, JobFinished, JobFrames

MIB = 1 << 20
SESSION_BYTES = 40 * MIB  # A job of this model counts as one session.


@pytest.fixture
def local(tmp_path):
    budget = {"cpu": 2 * SESSION_BYTES}
    local = LocalWorker(tmp_path, BALLAST, options={"block_bytes": SESSION_BYTES // 4}, memory_budget=budget)
    local.open("a")
    yield local
    local.end_job()


def run_for_a_while(local):
    deadline = time.monotonic() + 0.5
    local.run(until=lambda: time.monotonic() > deadline)


def frames_until_finished(local, call):
    frames = []
    while not isinstance(report := succeeded(local.answer(call)), JobFinished):
        frames += [report.frames["data"].max()] if isinstance(report, JobFrames) else []
        call = local.send(AdvanceJob("job"))
    return frames


def test_it_waits_for_live_sessions_and_moves_one_whose_client_has_gone(local):
    local.open("b")
    call = local.send_job(local.job_request("0"))
    steps = [local.send_step(session) for session in "ab"]
    local.run(until=lambda: all(step in local.replies for step in steps))
    run_for_a_while(local)
    assert call not in local.replies and not local.mover.moves
    local.disconnect("b")
    assert frames_until_finished(local, call) == list(range(13))
    assert local.tiers() == {"a": "device", "b": "disk"}
    assert local.stats()["set_aside"] == SESSION_BYTES
    local.end_job()
    assert local.stats()["set_aside"] == 0


def test_it_leaves_a_live_session_the_room_that_it_will_grow_into(local):
    local.record("a").peak_bytes = SESSION_BYTES + 1
    call = local.send_job(local.job_request("0"))
    run_for_a_while(local)
    assert call not in local.replies
    local.close("a")
    assert frames_until_finished(local, call) == list(range(13))


def test_a_job_that_makes_a_step_run_out_of_memory_gives_way_and_repeats_no_frame(local, monkeypatch):
    def step_that_fails_once(*arguments):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    reports = local.job(local.job_request("0"))
    assert isinstance([next(reports), next(reports)][1], JobFrames)
    monkeypatch.setattr(local.loaded.model, "step", step_that_fails_once)
    assert local.step("a")["actions"].item() == 1
    call = local.send(AdvanceJob("job"))
    run_for_a_while(local)
    assert call not in local.replies and local.stats()["set_aside"] == 0
    local.disconnect("a")
    assert frames_until_finished(local, call) == list(range(1, 13))


def test_a_session_that_fits_only_without_the_job_does_not_wait_for_its_end(local, monkeypatch):
    monkeypatch.setattr(local.loaded.model, "job_bytes", lambda request: 2 * SESSION_BYTES)
    local.disconnect("a")
    reports = local.job(local.job_request("0"))
    assert isinstance([next(reports), next(reports)][1], JobFrames) and local.tiers() == {"a": "disk"}
    assert local.step("a")["actions"].item() == 1
    local.disconnect("a")
    assert frames_until_finished(local, local.send(AdvanceJob("job"))) == list(range(1, 13))
