"""A worker's sessions under random operations, against a plain model of what each should have counted to."""

import itertools
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from testkit.dreamzero import CHECKPOINT, assert_matches, observation
from tests.support.servers import PLUGIN
from tests.support.workers import LocalWorker, session_handlers
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.ipc.sessions import (
    CloseSession,
    ForkSession,
    OpenSession,
    ResetSession,
    Rewind,
    RunStep,
    SetMark,
    SetPrompt,
)
from worldsvc.metadata import Mark, SessionMetadata
from worldsvc.protocol.errors import ServiceError
from worldsvc.repository import Repository
from worldsvc.server.validation import validate
from worldsvc.settings import Settings
from worldsvc.slices import Waiting, finish
from worldsvc.state import device_bytes
from worldsvc.timing import Timing
from worldsvc.worker.models.loading import load_models
from worldsvc.worker.sessions.records import WorkerSession

sys.path.append(str(PLUGIN))
from puppet import STATE_BYTES, PuppetAdapter

CPU = torch.device("cpu")
BUDGET = 4 * STATE_BYTES
PICK = st.integers(0, 99)
MARK = st.sampled_from("xy")
NUMBERS = itertools.count()


def changed(metadata, **updates):
    return metadata.model_copy(update={"change": str(next(NUMBERS)), **updates})


def next_step(metadata, **inputs):
    return RunStep(metadata, changed(metadata, steps=metadata.steps + 1), inputs)


class Machine(RuleBasedStateMachine):
    @initialize(persist=st.booleans())
    def start(self, persist):
        self.folder = tempfile.TemporaryDirectory()
        self.persist = persist
        self.expected = {}
        adapter = PuppetAdapter(Repository(PLUGIN / "model"), {})
        (self.loaded,) = load_models([adapter], CPU, torch.float32, Workspace(), Settings())
        self.loaded.model.journal_length = 3
        self.boot()
        self.open()

    def boot(self):
        self.handlers = session_handlers(self.loaded, Path(self.folder.name), BUDGET, persist=self.persist)
        self.manager = self.handlers.manager

    def pick(self, number):
        return list(self.expected.values())[number % len(self.expected)]

    def change(self, handler, request):
        reply = finish(handler(request, Timing()))
        finish(self.handlers.finalize(request.session, Timing()))
        self.expected[request.after.id] = request.after
        return reply

    @rule()
    def open(self):
        metadata = SessionMetadata(id=str(next(NUMBERS)), owner="", model="puppet", mode="policy", created_at=0)
        self.change(self.handlers.open, OpenSession(metadata, changed(metadata), {}))

    @rule(number=PICK, times=st.integers(1, 2))
    def step(self, number, times):
        """A second time is the same request again, as after a worker's death."""
        request = next_step(self.pick(number))
        for _ in range(times):
            assert self.change(self.handlers.step, request).outputs["actions"].item() == request.after.steps

    @rule(number=PICK, fault=st.sampled_from(["bug", "memory"]))
    def fail(self, number, fault):
        with pytest.raises((ZeroDivisionError, RuntimeError)):
            self.change(self.handlers.step, next_step(self.pick(number), fail=fault))

    @rule(number=PICK)
    def cancel_in_mid_step(self, number):
        gate = f"{self.folder.name}/{next(NUMBERS)}"
        work = self.handlers.step(next_step(self.pick(number), gate=gate), Timing())
        reached = Path(f"{gate}.reached")
        while not reached.exists():
            next(work)
        reached.unlink()
        with pytest.raises(ServiceError):
            work.throw(ServiceError("cancelled", ""))

    @rule(number=PICK)
    def fork(self, number):
        parent = self.pick(number)
        child = parent.model_copy(update={"id": str(next(NUMBERS))})
        finish(self.handlers.fork(ForkSession(parent, child), Timing()))
        self.expected[child.id] = child

    @rule(number=PICK, name=MARK)
    def mark(self, number, name):
        before = self.pick(number)
        after = changed(before, marks=before.marks | {name: Mark(steps=before.steps, prompt="")})
        self.change(self.handlers.set_mark, SetMark(before, after, name))

    @rule(number=PICK, name=MARK)
    def rewind(self, number, name):
        before = self.pick(number)
        if name in before.marks:
            self.change(self.handlers.rewind, Rewind(before, changed(before, steps=before.marks[name].steps), name))

    @rule()
    def spill_all(self):
        finish(self.handlers.room.reserve("pressure", lambda: BUDGET))
        self.manager.end_reservation("pressure")

    @precondition(lambda self: len(self.expected) > 1)
    @rule(number=PICK)
    def close(self, number):
        finish(self.handlers.close(CloseSession(self.expected.pop(self.pick(number).id).key)))

    @precondition(lambda self: self.persist)
    @rule()
    def crash(self):
        self.boot()

    @invariant()
    def the_ledger_equals_a_fresh_walk_and_the_disk_its_files(self):
        manager = self.manager
        totals, accounts = manager.report()
        assert sum(totals.values()) == manager.stats()["total_nbytes"] <= BUDGET
        assert not manager.reservations and not manager.flights
        states = {key: manager.get_or_create_session(key) for key in accounts}
        for key, account in accounts.items():
            device_bytes([state for other, state in states.items() if other != key], seen := set())
            assert account["nbytes"] == states[key].nbytes_by_device()
            assert account["exclusive_nbytes"].get("cpu", 0) == device_bytes(states[key], seen).get("cpu", 0)
        assert {each.metadata.id: each.metadata for each in manager.records(WorkerSession)} == self.expected
        self.handlers.store.tidy()
        files = [file for file in Path(self.folder.name).rglob("*") if file.is_file()]
        assert self.handlers.store.nbytes == sum(file.stat().st_size for file in files)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=40, stateful_step_count=40)


def test_a_session_that_is_moved_while_it_waits_for_room_comes_back_whole():
    machine = Machine()
    machine.start(persist=True)
    machine.step(0, times=1)
    machine.mark(0, "x")
    request = next_step(machine.pick(0))
    machine.manager.reserve("another model's step", BUDGET - STATE_BYTES)
    waiting = machine.handlers.step(request, Timing())
    while not isinstance(next(waiting), Waiting):
        pass
    machine.handlers.room.release("another model's step")
    assert finish(machine.handlers.room.evict(machine.manager.find(request.session.key, WorkerSession), to_host=False))
    assert finish(waiting).outputs["actions"].item() == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_forks_parked_on_the_host_come_back_shared_and_unchanged(tmp_path, device):
    """On a CPU nothing is copied, but the state is taken apart and put together in the same way."""

    def step(session, index):
        inputs = validate(observation(index), local.loaded.description.modes["policy"].inputs)
        return local.step(session, **inputs)["actions"]

    local = LocalWorker(tmp_path, CHECKPOINT, device=device)
    local.open("parent")
    step("parent", 0)
    local.fork("parent", "child")
    before = local.manager.report()[0]
    for session in ("parent", "child"):
        local.move(session, "host")
    assert local.manager.report()[0] == {"cpu": sum(before.values())}
    assert local.mover.moves == {"host": 2}
    for session in ("parent", "child"):
        local.change(session, SetPrompt)
    assert local.manager.report()[0] == before
    actions = step("parent", 1)
    assert (actions == step("child", 1)).all()
    if device == "cpu":  # A GPU draws other noise.
        assert_matches(actions, 1)


def test_a_step_that_was_journalled_but_reported_as_failed_is_taken_back():
    machine = Machine()
    machine.start(persist=True)
    before = machine.pick(0)
    machine.step(0, times=1)
    machine.crash()
    assert machine.change(machine.handlers.step, next_step(before)).outputs["actions"].item() == 1


def test_a_fork_lacks_a_step_that_was_reported_as_failed():
    machine = Machine()
    machine.start(persist=True)
    before = machine.pick(0)
    machine.step(0, times=1)
    machine.crash()
    child = before.model_copy(update={"id": "child"})
    finish(machine.handlers.fork(ForkSession(before, child), Timing()))
    assert machine.change(machine.handlers.step, next_step(child)).outputs["actions"].item() == 1


def test_a_reset_that_a_dead_worker_journalled_is_answered_without_room_to_restore_it():
    machine = Machine()
    machine.start(persist=True)
    before = machine.pick(0)
    reset = ResetSession(before, changed(before, epoch=1), {})
    machine.change(machine.handlers.reset, reset)
    machine.crash()
    machine.change(machine.handlers.reset, reset)
    assert machine.manager.find(before.key, WorkerSession).tier == "disk"
    assert machine.change(machine.handlers.step, next_step(reset.after)).outputs["actions"].item() == 1
