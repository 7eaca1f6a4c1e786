"""Bringing a session back onto the device, from the host or from its journal."""

from worldsvc.slices import Slices, Turn
from worldsvc.state import SessionStateManager
from worldsvc.storage.records import Change, Snapshot
from worldsvc.storage.sessions import History
from worldsvc.timing import Timing
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.changes import ChangeRunner
from worldsvc.worker.sessions.files import SessionFiles
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.room import Room
from worldsvc.worker.sessions.tiers import Tiers


class Restorer:
    def __init__(
        self,
        manager: SessionStateManager,
        room: Room,
        tiers: Tiers,
        files: SessionFiles,
        background: Background,
        runner: ChangeRunner,
        persists: bool,
    ) -> None:
        self._manager = manager
        self._room = room
        self._tiers = tiers
        self._files = files
        self._background = background
        self._runner = runner
        self._persists = persists

    def restore(self, session: WorkerSession, timing: Timing) -> Slices[None]:
        """Afterwards it is on the device, with a reservation that keeps it there. Only a replay takes turns."""
        key = session.key
        yield from self._room.wait_for_move(session)
        if session.tier == "device":
            self._manager.pin(key)
            return
        timing.enter("restore")
        history = yield from self._reserve(session)
        try:
            with session.state.transaction():
                if history is None:
                    session.state.replace((yield from self._tiers.unpark(session)))
                else:
                    yield from self._replay(session, *history, timing)
                holding = yield from self._room.admit(key)
        except BaseException:
            if session.tier == "disk":
                self._tiers.unload(session)
            raise
        self._room.hand_over(key, holding)
        session.tier = "device"
        self._tiers.note_move(session, "it is used again")
        if not self._persists and history is not None:
            self._files.remove(key)
        timing.enter("prepare")

    def _reserve(self, session: WorkerSession) -> Slices[History | None]:
        """Returns what the disk has, unless the session is on the host."""
        if session.tier == "host":
            yield from self._room.reserve(session.key, lambda: self._manager.held_by(session.key, "cpu"))
        if session.tier == "host":  # It may have gone on to the disk while it waited for room.
            return None
        history = yield from self._background.run(self._files.store.read, session.key)
        peak_bytes = _bytes_to_replay(session, *history)
        yield from self._room.reserve(session.key, lambda: peak_bytes)
        return history

    def _replay(
        self, session: WorkerSession, snapshot: Snapshot, changes: list[Change], timing: Timing
    ) -> Slices[None]:
        # Only the session may hold the snapshot's tensors, so that each is freed when a replayed step replaces it.
        session.state.replace((yield from self._tiers.load(session.key, snapshot)))
        session.start_inputs = snapshot.start
        session.last_outputs = snapshot.reply
        with timing.replayed():
            for change, steps_to_follow in _needed(changes):
                yield Turn.GIVE_WAY  # So a live step waits for one change, and not for the whole journal.
                outputs = yield from self._runner.apply(session, change, Timing(), steps_to_follow)
                session.remember(change, outputs)
        session.replay_seconds = 0  # The operation's own timing has the replay, and is added when it ends.


def _needed(changes: list[Change]) -> list[tuple[Change, int]]:
    """The changes that leave a trace, each with how many steps follow it before a mark or the end."""
    needed = []
    following = 0
    is_undone = False
    for change in reversed(changes):
        if change.op == "step" and is_undone:
            continue
        needed.append((change, following))
        if change.op == "step":
            following += 1
        elif change.op not in ("note", "seed"):
            following = 0
            is_undone = change.op != "mark"
    return needed[::-1]


def _bytes_to_replay(session: WorkerSession, snapshot: Snapshot, changes: list[Change]) -> int:
    """The most that the session holds at any point of its journal."""
    in_snapshot = sum(blob.nbytes for blob in snapshot.blobs if blob.on_device)
    steps = [change for change in changes if change.op == "step"]
    after_steps = [session.loaded.model.session_bytes(step.metadata.mode, step.inputs) for step in steps]
    return max([in_snapshot, *after_steps])
