"""A handler for each request that concerns a session."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from worldsvc.ipc import sessions as requests
from worldsvc.ipc.messages import Done, Measurements
from worldsvc.ipc.sessions import Encoded, Futures, Imported, StepOutput
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings
from worldsvc.slices import Slices, Turn, wait_for
from worldsvc.state import SessionStateManager
from worldsvc.state.copies import Copies
from worldsvc.state.flights import AbandonedError
from worldsvc.storage.journal import DamagedError
from worldsvc.storage.records import Change, Snapshot, newest
from worldsvc.storage.sessions import SessionStore
from worldsvc.timing import Timing
from worldsvc.worker import devices
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.models.loading import LoadedModel
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.changes import ChangeRunner
from worldsvc.worker.sessions.checks import check_outputs
from worldsvc.worker.sessions.committing import Committer
from worldsvc.worker.sessions.copying import Copier
from worldsvc.worker.sessions.files import SessionFiles
from worldsvc.worker.sessions.records import UnusableSession, WorkerSession, model_of
from worldsvc.worker.sessions.restoring import Restorer
from worldsvc.worker.sessions.rollouts import PendingRollout, Rollouts
from worldsvc.worker.sessions.room import Room
from worldsvc.worker.sessions.snapshots import Snapshots, Spawn
from worldsvc.worker.sessions.steps import PendingStep
from worldsvc.worker.sessions.tiers import Divide, Tiers

log = logging.getLogger(__name__)


class SessionHandlers:
    """A handler that raises, or is cancelled, leaves its session as it was."""

    def __init__(
        self,
        models: dict[str, LoadedModel],
        device: torch.device,
        budgets: dict[str, int],
        settings: Settings,
        folder: Path,
        lender: Lender,
        spawn: Spawn,
        divide: Divide | None = None,
    ) -> None:
        persists = settings.persist
        # Without persistence the disk only takes what does not fit in memory, and that means nothing to the next run.
        shutil.rmtree(folder / "spilled", ignore_errors=True)
        manager = SessionStateManager(str(device), {name: size for name, size in budgets.items() if name != "disk"})
        store = SessionStore(folder if persists else folder / "spilled", budgets["disk"], syncs=persists)
        names = Copies()
        background = Background(manager)
        files = SessionFiles(store, background)
        snapshots = Snapshots(files, names, background, device, spawn)
        tiers = Tiers(manager, store, names, background, snapshots, lender, persists, divide)
        room = Room(manager, tiers, background, lender)
        runner = ChangeRunner(manager, settings.device_reduction)
        self.manager = manager
        self.store = store
        self.background = background
        self.files = files
        self.snapshots = snapshots
        self.tiers = tiers
        self.room = room
        self._models = models
        self._is_strict = persists and settings.durability == "strict"
        self._restorer = Restorer(manager, room, tiers, files, background, runner, persists)
        self._committer = Committer(manager, room, tiers, files, snapshots, runner, self._restorer, persists)
        self._copier = Copier(manager, room, tiers, files, background, snapshots, self._restorer, persists)
        self._rollouts = Rollouts(manager, room, self._restorer, 1 if divide else settings.max_batch)
        for key, stored in self.store.scan():
            self._add_stored(key, stored)

    def open(self, request: requests.OpenSession, timing: Timing) -> Slices[Done]:
        metadata = request.session
        # Whatever has this key is an earlier session's file, or a dead worker's try at this request.
        self.tiers.drop(metadata.key)
        loaded = self._models[metadata.model]
        self.manager.add(WorkerSession(key=metadata.key, metadata=metadata, loaded=loaded, tier="device"))
        with self._dropping_on_failure(metadata.key):
            yield from self._change(request, Change(metadata=request.after, op="open", inputs=request.inputs), timing)
        return Done()

    def reset(self, request: requests.ResetSession, timing: Timing) -> Slices[Done]:
        yield from self._change(request, Change(metadata=request.after, op="open", inputs=request.inputs), timing)
        return Done()

    def step(self, request: requests.RunStep, timing: Timing, pending: PendingStep | None = None) -> Slices[StepOutput]:
        pending = pending or PendingStep(request, tell=lambda _: None, reduces_on_device=True)
        change = Change(metadata=request.after, op="step", outputs=request.outputs)
        session = yield from self._change(request, change, timing, pending)
        seconds = session.report_cost(timing)
        # With a choice of outputs it may have left work out, and so says nothing of what a stream would cost.
        return replace(self._step_output(session, timing), device_seconds=seconds if request.outputs is None else None)

    def roll_out(self, request: requests.RunRollout, timing: Timing, rollout: PendingRollout) -> Slices[Futures]:
        with self._operation(request.session) as session:
            session.use()
            yield from self._undo_unanswered_change(session, request.session)
            outputs = yield from self._rollouts.run(session, rollout, timing)
        check_outputs(outputs)
        return Futures(len(request.plans), outputs, self._measurements(timing))

    def encode(self, request: requests.EncodeImage, timing: Timing) -> Slices[Encoded]:
        yield Turn.TAKE
        return Encoded((yield from self._models[request.session.model].model.encode_image(request.image)))

    def reseed(self, request: requests.Reseed, timing: Timing) -> Slices[Done]:
        yield from self._change(request, Change(metadata=request.after, op="seed"), timing)
        return Done()

    def set_prompt(self, request: requests.SetPrompt, timing: Timing) -> Slices[Done]:
        yield from self._change(request, Change(metadata=request.after, op="note"), timing)
        return Done()

    def set_mark(self, request: requests.SetMark, timing: Timing) -> Slices[Done]:
        yield from self._change(request, Change(metadata=request.after, op="mark", mark=request.mark), timing)
        return Done()

    def rewind(self, request: requests.Rewind, timing: Timing) -> Slices[Done]:
        yield from self._change(request, Change(metadata=request.after, op="rewind", mark=request.mark), timing)
        return Done()

    def finalize(self, metadata: SessionMetadata, timing: Timing) -> Slices[None]:
        """It runs after the reply to each of the changes above."""
        with self._operation(metadata) as session:
            yield from self._committer.finalize(session, timing)

    def recall(self, request: requests.RecallStep, timing: Timing) -> Slices[StepOutput]:
        with self._operation(request.session) as session:
            session.use()
            yield from self._undo_unanswered_change(session, request.session)
            yield from self._restorer.restore(session, timing)
            yield from self._committer.decode_deferred(session, timing)
            return replace(self._step_output(session, timing), device_seconds=timing.device_seconds())

    def fork(self, request: requests.ForkSession, timing: Timing) -> Slices[Done]:
        with self._operation(request.session) as parent:
            parent.use()
            yield from self._undo_unanswered_change(parent, request.session)
            yield from self._copier.fork(parent, request.child)
            yield from self._sync_if_strict(request.child.key)
        return Done()

    def export(self, request: requests.ExportSession, timing: Timing) -> Slices[Done]:
        with self._operation(request.session) as session:
            session.is_busy = False  # It is read from the disk, so it may move out meanwhile.
            yield from self._undo_unanswered_change(session, request.session)
            yield from self._copier.export(session, Path(request.file))
        return Done()

    def import_(self, request: requests.ImportSession, timing: Timing) -> Slices[Imported]:
        key = request.session.key
        with self._naming_damage(request.session), self._dropping_on_failure(key):
            session = yield from self._copier.import_(Path(request.file), request.session, self._models, timing)
            self.room.release(key)
            yield from self._sync_if_strict(key)
        return Imported(session.metadata)

    def release(self, request: requests.ReleaseSession, timing: Timing) -> Slices[Done]:
        if session := self.manager.find(request.session.key, WorkerSession):
            yield from self.room.wait_for_move(session)
            if session.tier != "disk" and not (yield from self.room.evict(session, False, "it leaves this worker")):
                raise ServiceError(Code.STORAGE, f"session {session.metadata.id!r} cannot be stored, so it cannot move")
        return Done()

    def adopt(self, request: requests.AdoptSession, timing: Timing) -> Slices[Done]:
        key = request.session.key
        self.tiers.drop(key)
        with self._naming_damage(request.session), self.files.drafting(key) as draft:
            self._add_stored(
                key, (yield from self.background.run(self.store.finish_by_taking, draft, Path(request.source)))
            )
        return Done()

    def close(self, request: requests.CloseSession) -> Slices[Done]:
        """The session is gone when this returns. Its files and its memory are gone when the result has run."""
        self.tiers.drop(request.key)
        return self._clear_away()

    def disconnect(self, request: requests.Disconnect) -> Done:
        if session := self.manager.find(request.key, WorkerSession):
            session.connected = False
        return Done()

    def set_budgets(self, budgets: dict[str, int]) -> Slices[None]:
        self.store.budget = budgets["disk"]
        self.manager.budgets.update({name: size for name, size in budgets.items() if name != "disk"})
        yield from self.room.settle()

    def suspend_sessions_of(self, loaded: LoadedModel) -> None:
        """Its model is being unloaded, so only their files remain of its sessions."""
        error = ServiceError(Code.MODEL_MISMATCH, f"the model {loaded.description.name} has been unloaded")
        for session in self.manager.records(WorkerSession):
            if session.loaded is loaded:
                self.tiers.unload(session)
                self.manager.drop_session(session.key)
                self.manager.add(
                    UnusableSession(
                        key=session.key, error=error, metadata=session.metadata, fingerprint=loaded.fingerprint
                    )
                )

    def _change(
        self, request: requests.ChangeRequest[Any], change: Change, timing: Timing, step: PendingStep | None = None
    ) -> Slices[WorkerSession]:
        with self._operation(request.session) as session:
            session.use()
            if session.metadata.change == request.after.change:  # A worker applied it, and died before it could answer.
                if change.op == "step":  # Only a step's reply needs the state.
                    yield from self._restorer.restore(session, timing)
            else:
                yield from self._undo_unanswered_change(session, request.session)
                # It reserves nothing while it queues. A session that is elsewhere starts to come back at once.
                if session.tier == "device" and change.op in ("open", "step"):
                    yield Turn.TAKE
                yield from self._restorer.restore(session, timing)
                if change.op == "open" and not change.inputs:
                    change.inputs = session.start_inputs
                if step is not None:
                    change.inputs = step.begin(session)
                yield from self._committer.commit(session, change, timing, step)
            if not isinstance(request, requests.ResetSession):  # It syncs its new file, and cannot be taken back.
                yield from self._sync_if_strict(session.key)
            return session

    def _undo_unanswered_change(self, session: WorkerSession, expected: SessionMetadata) -> Slices[None]:
        """If a change was journalled, and the client was told that it had failed, it must not count."""
        if session.metadata.change == expected.change:
            return
        yield from self.room.wait_for_move(session)
        self.tiers.unload(session)
        snapshot, changes = yield from self.background.run(self.store.read, session.key)
        earlier = changes[:-1]
        metadata = newest(snapshot, earlier).metadata
        if not changes or metadata.change != expected.change:
            raise DamagedError("its file does not end where its client does")
        yield from self.files.rewrite(session.key, snapshot, earlier)
        session.metadata = metadata

    def _sync_if_strict(self, key: str) -> Slices[None]:
        if self._is_strict:
            yield from self.background.run(self.store.sync, key)

    def _clear_away(self) -> Slices[Done]:
        yield from self.background.run(self.store.tidy)
        if freed := self.background.freed:
            yield from wait_for(freed)
        return Done()

    def _step_output(self, session: WorkerSession, timing: Timing) -> StepOutput:
        return StepOutput(session.last_outputs or {}, self._measurements(timing))

    def _measurements(self, timing: Timing) -> Measurements:
        return Measurements(**timing.report(), peak_bytes=devices.peak(self.tiers.device))

    @contextlib.contextmanager
    def _operation(self, metadata: SessionMetadata) -> Iterator[WorkerSession]:
        """Ends the session's reservation afterwards."""
        with self._naming_damage(metadata):
            session = self._find(metadata.key)
            session.is_busy = True
            try:
                yield session
            finally:
                session.is_busy = False
                self.room.release(metadata.key)

    @contextlib.contextmanager
    def _naming_damage(self, metadata: SessionMetadata) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise ServiceError(error.code, f"session {brief(metadata.id)} cannot be restored: {error}") from error
        except AbandonedError as error:
            raise ServiceError(Code.UNKNOWN_SESSION, "the new session was closed before it was whole") from error

    @contextlib.contextmanager
    def _dropping_on_failure(self, key: str) -> Iterator[None]:
        """For a session that is being made."""
        try:
            yield
        except BaseException:
            self.tiers.drop(key)
            self.files.tidy_soon()
            raise

    def _find(self, key: str) -> WorkerSession:
        if session := self.manager.find(key, WorkerSession):
            return session
        if unusable := self.manager.find(key, UnusableSession):
            raise ServiceError(unusable.error.code, unusable.error.message)
        raise DamagedError("its file is gone")

    def _add_stored(self, key: str, stored: tuple[Snapshot, list[Change]] | DamagedError) -> None:
        if isinstance(stored, DamagedError):
            self._add_unusable(key, stored.code, f"session cannot be restored: {stored}", metadata=None)
            return
        metadata = newest(*stored).metadata
        if metadata.key != key:
            self._add_unusable(key, Code.SESSION_DAMAGED, "session cannot be restored: its file was renamed", metadata)
            return
        try:
            loaded = model_of(self._models, *stored)
        except ServiceError as error:
            fingerprint = stored[0].fingerprint if error.code == Code.MODEL_MISMATCH else None
            self._add_unusable(key, error.code, error.message, metadata, fingerprint)
            return
        metadata = metadata.model_copy(update={"model": loaded.description.name})
        self.manager.add(WorkerSession(key=key, metadata=metadata, loaded=loaded, tier="disk"))

    def _add_unusable(
        self, key: str, code: str, problem: str, metadata: SessionMetadata | None, fingerprint: str | None = None
    ) -> None:
        log.error("%s (file %s)", problem, key)
        error = ServiceError(code, problem)
        self.manager.add(UnusableSession(key=key, error=error, metadata=metadata, fingerprint=fingerprint))
