"""Whenever the power fails, what was synced is whole."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.power import AtOnce, Disk, write_out
from tests.support.servers import PLUGIN, PUPPET, Server, until
from tests.support.workers import session_handlers
from worldsvc.client import Client
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.ipc.sessions import CloseSession, ForkSession, OpenSession, ResetSession, RunStep
from worldsvc.metadata import SessionMetadata
from worldsvc.repository import Repository
from worldsvc.settings import Settings
from worldsvc.slices import finish
from worldsvc.storage import journal
from worldsvc.timing import Timing
from worldsvc.worker.models.loading import load_models
from worldsvc.worker.sessions.records import UnusableSession, WorkerSession

sys.path.append(str(PLUGIN))
from puppet import PuppetAdapter

CHANGES = itertools.count()


@pytest.fixture
def loaded(monkeypatch):
    monkeypatch.setattr("worldsvc.worker.sessions.background.ThreadPoolExecutor", AtOnce)
    monkeypatch.setattr("worldsvc.storage.sessions.ThreadPoolExecutor", AtOnce)
    adapter = PuppetAdapter(Repository(PUPPET), {})
    (loaded,) = load_models([adapter], torch.device("cpu"), torch.float32, Workspace(), Settings())
    loaded.model.journal_length = 3
    return loaded


def changed(metadata, **updates):
    return metadata.model_copy(update={"change": str(next(CHANGES)), **updates})


def step(handlers, metadata):
    request = RunStep(metadata, changed(metadata, steps=metadata.steps + 1), {})
    assert finish(handlers.step(request, Timing())).outputs["actions"].item() == request.after.steps
    return request.after


class Story:
    """`synced` has each session's epoch and steps, as far as they must survive."""

    def __init__(self, handlers, durability):
        self._handlers = handlers
        self._is_strict = durability == "strict"
        self._answered = {}
        self.synced = {}

    def tell(self):
        first = SessionMetadata(id="a", owner="", model="puppet", mode="policy", created_at=0)
        self._change(self._handlers.open, OpenSession(first, changed(first), {}))
        self._steps("a", 1)
        self._sync()
        self._steps("a", 3)
        child = self._answered["a"].model_copy(update={"id": "b"})
        finish(self._handlers.fork(ForkSession(self._answered["a"], child), Timing()))
        self._note(child)
        self._steps("b", 1)
        self._sync()
        self._steps("b", 2)
        before = self._answered["a"]
        self._change(self._handlers.reset, ResetSession(before, changed(before, epoch=1, steps=0), {}))
        self._steps("a", 1)
        self._sync()
        del self.synced["b"]
        finish(self._handlers.close(CloseSession(self._answered.pop("b").key)))

    def _change(self, handler, request):
        finish(handler(request, Timing()))
        self._note(request.after)

    def _steps(self, session, count):
        for _ in range(count):
            self._note(step(self._handlers, self._answered[session]))
            finish(self._handlers.finalize(self._answered[session], Timing()))

    def _note(self, metadata):
        self._answered[metadata.id] = metadata
        if self._is_strict:
            self.synced[metadata.id] = metadata.epoch, metadata.steps

    def _sync(self):
        if not self._is_strict:
            self._handlers.store.sync_all()
            self.synced = {name: (each.epoch, each.steps) for name, each in self._answered.items()}


@pytest.mark.parametrize("durability", ["grouped", "strict"])
def test_a_cut_at_any_point_leaves_every_synced_step_and_no_damage(loaded, tmp_path, monkeypatch, durability):
    story = Story(session_handlers(loaded, tmp_path, durability=durability), durability)
    with pytest.MonkeyPatch.context() as patches:
        disk = Disk(tmp_path, patches, lambda: dict(story.synced))
        story.tell()
        disk.cut()
    disk.close()
    assert len(disk.cuts) > 100
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for files, synced in disk.cuts.items():
        with tempfile.TemporaryDirectory() as folder:
            write_out(files, Path(folder))
            handlers = session_handlers(loaded, Path(folder))
            assert not handlers.manager.records(UnusableSession)
            found = {each.metadata.id: each.metadata for each in handlers.manager.records(WorkerSession)}
            for name, position in synced.items():
                assert (found[name].epoch, found[name].steps) >= position
            for metadata in found.values():
                after = step(handlers, metadata)
                assert handlers.store.read(after.key)[1][-1].metadata == after


def test_a_journal_of_version_1_is_migrated_without_what_lay_beyond_its_length(loaded, tmp_path):
    first = SessionMetadata(id="a", owner="", model="puppet", mode="policy", created_at=0)
    opened = changed(first)
    handlers = session_handlers(loaded, tmp_path)
    finish(handlers.open(OpenSession(first, opened, {}), Timing()))
    answered = step(handlers, opened)
    step(handlers, answered)
    file = journal.journal_path(tmp_path, first.key)
    *records, unanswered = journal.parse(file.read_bytes())
    file.write_bytes(b"".join([*journal.parts(records, version=1), *journal.framed(unanswered) * 2]))
    handlers = session_handlers(loaded, tmp_path)
    assert handlers.manager.find(first.key, WorkerSession).metadata == answered
    last = step(handlers, answered)
    assert journal.read_header(file.read_bytes()).version == 2
    assert step(session_handlers(loaded, tmp_path), last).steps == 3


def test_a_server_syncs_by_itself_and_as_it_stops(tmp_path):
    def is_synced():
        data = next(tmp_path.glob("sessions/*.journal")).read_bytes()
        return journal.read_header(data).synced == len(data)

    with Server(PUPPET, "--state-dir", tmp_path) as server, Client(server.url) as client:
        session = client.open()
        session.step()
        until(is_synced)
        session.step()
    assert is_synced() and not list(tmp_path.glob("sessions/*.unsynced"))


def test_a_strict_server_has_synced_each_step_that_it_answers(tmp_path):
    with Server(PUPPET, "--state-dir", tmp_path, "--durability", "strict") as server, Client(server.url) as client:
        session = client.open()
        for _ in range(5):
            session.step()
            data = next(tmp_path.glob("sessions/*.journal")).read_bytes()
            assert journal.read_header(data).synced == len(data)
