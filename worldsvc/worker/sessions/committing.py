"""Making a change so that it happens wholly or not at all: reserve, run, journal, commit."""

from worldsvc.media.payload import count_frames
from worldsvc.sdk.adapter import Model, Step
from worldsvc.slices import Slices, T, Turn
from worldsvc.state import SessionStateManager, device_bytes
from worldsvc.state.accounting import covered
from worldsvc.state.ledger import Holding
from worldsvc.state.session import MARKS
from worldsvc.storage.records import Change, Snapshot
from worldsvc.timing import Timing
from worldsvc.worker.sessions.changes import ChangeRunner
from worldsvc.worker.sessions.checks import check_outputs, check_state
from worldsvc.worker.sessions.files import SessionFiles
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.restoring import Restorer
from worldsvc.worker.sessions.room import Room
from worldsvc.worker.sessions.snapshots import Snapshots
from worldsvc.worker.sessions.steps import PendingStep
from worldsvc.worker.sessions.tiers import Tiers


class Committer:
    """The session is on the device when a method is called. The caller ends its reservation afterwards."""

    def __init__(
        self,
        manager: SessionStateManager,
        room: Room,
        tiers: Tiers,
        files: SessionFiles,
        snapshots: Snapshots,
        runner: ChangeRunner,
        restorer: Restorer,
        persists: bool,
    ) -> None:
        self._manager = manager
        self._room = room
        self._tiers = tiers
        self._files = files
        self._snapshots = snapshots
        self._runner = runner
        self._restorer = restorer
        self._persists = persists

    def commit(
        self, session: WorkerSession, change: Change, timing: Timing, pending: PendingStep | None = None
    ) -> Slices[None]:
        model = session.loaded.model
        mode = change.metadata.mode
        runs_model = change.op in ("open", "step")
        peak_bytes = session.peak_bytes
        if change.op == "step":
            yield from self._snapshots.require_room_in_journal(session)
            if model.drop_unused_state(Step(session.key, self._manager, mode)):
                self._manager.commit(session.key)
        if runs_model:
            peak_bytes = model.session_bytes(mode, change.inputs)
            yield from self._reserve(session, peak_bytes, timing, keeps_marks=change.op == "step")

        with session.state.transaction():
            with timing.replayed():
                outputs = yield from self._runner.apply(session, change, timing, pending=pending)
            timing.enter("persist")
            check_outputs(outputs or {})
            check_state(session.state)
            frames = session.metadata.frames + count_frames(outputs or {})
            change.metadata = change.metadata.model_copy(update={"frames": frames})
            holding = yield from self._room.admit(session.key)
            if self._persists:
                yield from self._journal(session, change)

        if change.op == "step":
            self._note_dropped_bytes(session, holding)
        self._room.hand_over(session.key, holding)
        session.metadata = change.metadata
        session.peak_bytes = peak_bytes
        session.needs_finalize = runs_model and _has_finalize(model)
        session.remember(change, outputs)
        if change.op != "step":
            self._tiers.lend_spare_room()

    def finalize(self, session: WorkerSession, timing: Timing) -> Slices[None]:
        """After a change's reply, run the model's commit pass, and start a snapshot if one is due.

        Either may fail. Then the next step does the pass, and the journal still has the change.
        """
        if session.needs_finalize:
            finalizing = session.loaded.model.finalize(Step(session.key, self._manager, session.metadata.mode))
            yield from self._complete(session, finalizing, timing)
        session.replay_seconds += timing.replayed_seconds()
        self._snapshots.start_if_due(session, max(session.peak_bytes, self._manager.held_in_all(session.key)))

    def decode_deferred(self, session: WorkerSession, timing: Timing) -> Slices[None]:
        """Afterwards the session's last outputs have their frames."""
        if "deferred_frame_count" in (session.last_outputs or {}):
            decoding = self._runner.decode_deferred(session, timing)
            session.last_outputs = yield from self._complete(session, decoding, timing)

    def _complete(self, session: WorkerSession, work: Slices[T], timing: Timing) -> Slices[T]:
        """Do work that the last change has left. It needs no journal, because a replay comes to the same."""
        yield from self._reserve(session, session.peak_bytes, timing, keeps_marks=True)
        with session.state.transaction():
            with timing.replayed():
                result = yield from work
            check_state(session.state)
            holding = yield from self._room.admit(session.key)
        self._note_dropped_bytes(session, holding)
        self._room.hand_over(session.key, holding)
        return result

    def _reserve(self, session: WorkerSession, peak_bytes: int, timing: Timing, keeps_marks: bool) -> Slices[None]:
        """Afterwards the task has its turn."""
        key = session.key
        device = self._manager.device

        def need() -> int:
            """The new state takes the place of the old, so only the difference is reserved."""
            marked = device_bytes(session.state.get(MARKS)).get(device, 0) if keeps_marks else 0
            replaceable = max(self._manager.held_only_by(key, device) - marked, 0)
            return peak_bytes - replaceable

        yield from self._room.reserve(key, need)
        while session.tier != "device":  # It was moved away while it waited for room.
            yield from self._restorer.restore(session, timing)
            yield from self._room.reserve(key, need)
        yield from self._room.reserve_beside_flights(key, session.most_dropped_bytes)
        yield Turn.TAKE

    def _note_dropped_bytes(self, session: WorkerSession, holding: Holding) -> None:
        dropped = covered(self._manager.released(session.key, holding))[self._manager.device]
        session.most_dropped_bytes = max(session.most_dropped_bytes, dropped)

    def _journal(self, session: WorkerSession, change: Change) -> Slices[None]:
        if change.op == "open":  # Nothing from before it matters, so the file begins again.
            empty = Snapshot(metadata=change.metadata, fingerprint=session.loaded.fingerprint, start=change.inputs)
            yield from self._files.rewrite(session.key, empty, [change])
            session.replay_seconds = 0
        else:
            self._files.store.append(change)


def _has_finalize(model: Model) -> bool:
    return type(model).finalize is not Model.finalize or type(model).settle is not Model.settle
