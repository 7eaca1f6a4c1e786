"""Storing, moving and recovering a session holds up no other. The disk stands still for as long as a test likes."""

import errno
import logging
import time

import pytest

from tests.support.servers import until
from tests.support.slow_disk import SlowDisk
from tests.support.workers import BALLAST, LocalWorker, failed, succeeded
from worldsvc.ipc.sessions import ExportSession, ForkSession, ImportSession, Rewind, SetPrompt
from worldsvc.storage.tensor_files import TensorFiles
from worldsvc.worker.sessions import snapshots

MIB = 1 << 20
SESSION_BYTES = 4 * MIB


@pytest.fixture
def disk(monkeypatch):
    return SlowDisk(monkeypatch)


def start(tmp_path, sessions, room=16 * SESSION_BYTES, device="cpu", **budgets):
    local = LocalWorker(tmp_path / "state", BALLAST, device=device, memory_budget={device: room, **budgets})
    for session in sessions:
        local.open(session)
    return local


def step_now(local, session):
    """Its count of steps. Other tasks may still be waiting afterwards."""
    call = local.send_step(session)
    local.run(until=lambda: call in local.replies)
    return succeeded(local.replies.pop(call)).outputs["actions"].item()


def settle(local):
    """Run until every task waits."""
    local.run(until=lambda: local.worker.scheduler.delay() > 0)


def tensor_files(tmp_path):
    return list((tmp_path / "state/tensors").iterdir())


def send_snapshot(local, tmp_path):
    local.loaded.model.journal_length = 3
    return local.send_change("large", SetPrompt)


def send_fork(local, tmp_path):
    local.metadata["twin"] = local.metadata["large"].model_copy(update={"id": "twin"})
    return local.send(ForkSession(local.metadata["large"], local.metadata["twin"]))


def send_spill(local, tmp_path):
    local.manager.budgets["cpu"] = 2 * SESSION_BYTES
    local.disconnect("large")
    return local.send_open("newcomer")


def send_restore(local, tmp_path):
    local.move("large", "disk")
    return local.send_change("large", SetPrompt)


def send_export(local, tmp_path):
    local.snapshot("large")
    return local.send(ExportSession(local.metadata["large"], str(tmp_path / "export")))


def send_import(local, tmp_path):
    succeeded(local.answer(send_export(local, tmp_path)))
    local.close("large")
    return local.send(ImportSession(local.metadata["large"], str(tmp_path / "export")))


EVENTS = [send_snapshot, send_fork, send_spill, send_restore, send_export, send_import]


@pytest.mark.parametrize("send", EVENTS)
def test_another_session_steps_while_the_disk_stands_still(tmp_path, disk, send):
    local = start(tmp_path, ["large", "other"])
    local.step("large")
    call = send(local, tmp_path)
    with disk:
        local.run(until=disk.reached.is_set)
        assert [step_now(local, "other") for _ in range(3)] == [1, 2, 3]
        assert (call in local.replies) == (send in (send_snapshot, send_fork))
    succeeded(local.answer(call))
    assert local.step("large")["actions"].item() == 2


@pytest.mark.parametrize("send", EVENTS)
def test_a_session_that_is_closed_meanwhile_leaves_nothing(tmp_path, disk, send):
    local = start(tmp_path, ["large", "other"])
    local.step("large")
    call = send(local, tmp_path)
    with disk:
        local.run(until=disk.reached.is_set)
        local.close("large")
    assert failed(local.answer(call)) == (send in (send_restore, send_export, send_import))
    assert "large" not in local.tiers()
    for session in local.tiers():
        local.close(session)
    local.run()
    assert (local.manager.claimed("cpu"), local.worker.sessions.store.nbytes) == (0, 0)
    until(lambda: not [path for path in (tmp_path / "state").rglob("*") if path.is_file()])


def test_a_fork_and_the_steps_during_a_snapshot_outlive_the_worker(tmp_path, disk):
    local = start(tmp_path, ["large"])
    local.step("large")
    with disk:
        send_fork(local, tmp_path)
        local.run(until=disk.reached.is_set)
        assert [step_now(local, session) for session in ("twin", "twin", "large")] == [2, 3, 2]
    local.run()
    assert len(tensor_files(tmp_path)) == 4
    successor = start(tmp_path, [])
    successor.metadata = local.metadata
    assert [successor.step(session)["actions"].item() for session in ("twin", "large")] == [4, 3]


def test_bytes_in_flight_are_counted_and_only_their_own_session_waits_for_room(tmp_path, disk):
    budget = 2 * SESSION_BYTES + 2 * MIB
    local = start(tmp_path, ["large", "other"], room=budget)
    local.step("large")
    with disk:
        local.worker.sessions.snapshots.start(local.record("large"))
        assert [step_now(local, "large") for _ in range(2)] == [2, 3]
        third = local.send_step("large")
        assert step_now(local, "other") == 1
        settle(local)
        assert third not in local.replies and local.manager.claimed("cpu") == budget
        assert (local.stats()["in_flight"], local.stats()["session_state"]) == (2 * MIB, 2 * SESSION_BYTES)
    assert succeeded(local.answer(third)).outputs["actions"].item() == 4
    assert local.stats()["in_flight"] == 0 and not local.mover.moves


def test_requests_that_wait_for_room_do_not_keep_each_other_busy(tmp_path):
    budgets = {"cpu": 2 * SESSION_BYTES, "disk": MIB}
    local = LocalWorker(tmp_path, BALLAST, memory_budget=budgets, persist=False)
    for session in ("unstorable", "running"):
        local.open(session)
    local.send_step("running", slices=10**9)
    local.run(until=lambda: local.manager.reservations)
    for session in ("b", "c"):
        local.send_open(session)
    for _ in range(200):
        local.worker.scheduler.run_slice()
    assert not local.worker.scheduler._ready


def test_a_session_moves_out_while_it_is_exported(tmp_path, disk):
    local = start(tmp_path, ["large"], room=SESSION_BYTES)
    export = send_export(local, tmp_path)
    with disk:
        local.run(until=disk.reached.is_set)
        opening = local.send_open("newcomer")
        local.run(until=lambda: opening in local.replies)
    assert not failed(local.answer(export)) and local.tiers() == {"large": "disk", "newcomer": "device"}


def test_a_fork_spares_a_new_session_that_has_taken_its_childs_id(tmp_path):
    local = start(tmp_path, ["large"])
    local.step("large")
    fork = send_fork(local, tmp_path)
    local.worker.scheduler.run_slice()
    local.close("twin")
    local.open("twin")
    assert fork in local.replies and local.step("twin")["actions"].item() == 1


def test_a_small_session_stays_where_a_large_one_must_move_anyway(tmp_path):
    local = start(tmp_path, ["small", "large"], room=SESSION_BYTES + MIB)
    local.step("small")
    state = local.record("small").state
    state.put("blocks", state.get("blocks")[:1])
    local.manager.commit(local.record("small").key)
    local.change("large", SetPrompt)
    local.open("newcomer")
    assert local.tiers() == {"small": "device", "large": "disk", "newcomer": "device"}


@pytest.mark.parametrize(("device", "tier"), [("cpu", "disk"), pytest.param("cuda:0", "host", marks=pytest.mark.gpu)])
def test_a_session_comes_back_beside_the_step_that_is_running(tmp_path, device, tier):
    local = start(tmp_path, ["running", "away"], device=device)
    local.move("away", tier)
    endless = local.send_step("running", slices=10**9)
    call = local.send_step("away")
    local.run(until=lambda: local.tiers()["away"] == "device")
    assert endless not in local.replies
    local.close("running")
    assert succeeded(local.answer(call)).outputs["actions"].item() == 1


def test_other_sessions_step_between_the_changes_of_a_replay(tmp_path):
    local = start(tmp_path, ["old", "other"])
    for _ in range(20):
        local.step("old", slices=3)
    local.mover.unload(local.record("old"))
    call = local.send_step("old")
    local.run(until=lambda: local.record("old").state.get("blocks"))
    assert [step_now(local, "other") for _ in range(10)] == list(range(1, 11))
    assert call not in local.replies
    assert succeeded(local.answer(call)).outputs["actions"].item() == 21


def test_a_replay_leaves_out_the_steps_that_a_rewind_undid(tmp_path, monkeypatch):
    local = start(tmp_path, ["a"])
    local.step("a")
    local.mark("a", "early")
    for _ in range(5):
        local.step("a")
    local.change("a", Rewind, mark="early")
    local.step("a")
    local.step("a")
    local.mover.unload(local.record("a"))
    following = []
    step = local.loaded.model.step
    monkeypatch.setattr(
        local.loaded.model, "step", lambda *given: following.append(given[0].steps_to_follow) or step(*given)
    )
    assert local.step("a")["actions"].item() == 4
    assert following == [0, 1, 0, 0]


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_snapshot_comes_early_only_if_replaying_would_take_long(tmp_path, monkeypatch, is_sampled):
    def slow_step(step, inputs):
        def pause():
            yield time.sleep(0.3)

        yield from step.sample("nothing", pause()) if is_sampled else pause()
        return (yield from quick_step(step, inputs))

    monkeypatch.setattr(snapshots, "_LONGEST_REPLAY_S", 0.5)
    local = start(tmp_path, ["a"])
    quick_step = local.loaded.model.step
    monkeypatch.setattr(local.loaded.model, "step", slow_step)
    for _ in range(2):
        local.step("a")
    assert bool(tensor_files(tmp_path)) != is_sampled


@pytest.mark.parametrize("fault", ["budget", "writing"])
def test_a_disk_without_room_for_a_snapshot_warns_once_and_bounds_the_journal(tmp_path, monkeypatch, caplog, fault):
    def write_in_vain(*arguments):
        attempts.append(arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    attempts = []
    monkeypatch.setattr(snapshots, "_LONGEST_JOURNAL", 4)
    monkeypatch.setattr(snapshots, "_FIRST_RETRY_S", 300)
    local = start(tmp_path, ["a"], disk=3 * MIB if fault == "budget" else 64 * MIB)
    local.loaded.model.journal_length = 4
    with pytest.MonkeyPatch.context() as full:
        full.setattr(TensorFiles, "_write_file", write_in_vain)
        assert [local.step("a")["actions"].item() for _ in range(15)] == list(range(1, 16))
        refusal = local.answer(local.send_step("a"))
    assert refusal.code == "storage_error" and "journal is full at 16 changes" in refusal.message
    assert ("disk budget" if fault == "budget" else "the disk is full") in refusal.message
    assert len(attempts) == (fault == "writing")
    assert len([each for each in caplog.records if each.levelno >= logging.WARNING]) == 1
    local.worker.sessions.store.budget = 64 * MIB
    local.record("a").retry_snapshot_at = 0
    assert local.step("a")["actions"].item() == 16
    assert local.worker.sessions.store.journal_length(local.record("a").key) == 1


def test_a_damaged_sessions_tensors_go_when_it_is_closed(tmp_path):
    local = start(tmp_path, ["first", "second", "whole"])
    for session in ("first", "second", "whole"):
        local.snapshot(session)
    for session in ("first", "second"):
        file = tmp_path / "state/sessions" / f"{local.metadata[session].key}.journal"
        file.write_bytes(file.read_bytes().replace(b"ballast", b"bal?ast"))
    successor = start(tmp_path, [])
    successor.metadata = local.metadata
    counts = [len(tensor_files(tmp_path))]
    for session in ("first", "second"):
        successor.close(session)
        successor.run()
        counts.append(len(tensor_files(tmp_path)))
    assert counts == [12, 8, 4]
    assert successor.step("whole")["actions"].item() == 1
