"""Writing a session's snapshot while it goes on, and deciding when."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.sdk.adapter import Model
from worldsvc.slices import Slices, wait_for
from worldsvc.state import copies, trees
from worldsvc.state.flights import AbandonedError, Flight
from worldsvc.state.session import MARKS
from worldsvc.storage.records import Blob, Snapshot
from worldsvc.storage.sessions import Draft
from worldsvc.worker.memory.failures import clear_frames
from worldsvc.worker.scheduling.scheduler import CancelledError
from worldsvc.worker.sessions.background import Background
from worldsvc.worker.sessions.files import SessionFiles
from worldsvc.worker.sessions.flat_state import PARKED, FlatState, Home
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.sessions.staging import Staging

log = logging.getLogger(__name__)

Spawn = Callable[[Slices[None], bool], None]  # Runs work as a task of its own. It is told whether the work is brief.

_LONGEST_JOURNAL = 128  # Changes. After these a snapshot is written, even if the model has no compact form to offer.
_FULL_JOURNAL = 4  # Times as long as that. Then steps need a snapshot first.
_LONGEST_REPLAY_S = 0.5
_BYTES_FOR_A_SECOND = 256 << 20  # A snapshot is worth writing once it saves a second of replay for so many bytes.
_LARGE_BYTES = 64 << 20
_FIRST_RETRY_S = 5.0
_LAST_RETRY_S = 300.0


@dataclass(frozen=True)
class _Writing:
    """A snapshot that has been begun. Only its flight holds tensors."""

    session: WorkerSession
    record: Snapshot  # Without its blobs.
    homes: dict[str, Home]  # By each tensor's name, in the order that the record's tree has.
    draft: Draft
    flight: Flight
    replay_seconds: float  # What it saves.
    is_large: bool


class Snapshots:
    def __init__(
        self, files: SessionFiles, names: copies.Copies, background: Background, device: torch.device, spawn: Spawn
    ) -> None:
        self._files = files
        self._store = files.store
        self._names = names
        self._background = background
        self._device = device
        self._spawn = spawn
        self._large_unawaited = 0  # How many are being written.

    def write(self, session: WorkerSession) -> Slices[None]:
        """It raises `AbandonedError` if the session is closed meanwhile."""
        if time.monotonic() < session.retry_snapshot_at:
            raise ServiceError(Code.STORAGE, session.snapshot_problem)
        yield from self._finish(self._begin(session), self._background.awaited)

    def start(self, session: WorkerSession) -> None:
        """As `write`, but nothing waits for it. If it fails, the journal still has every change."""
        if not session.snapshot_ended.done() or session.is_moving or time.monotonic() < session.retry_snapshot_at:
            return
        try:
            writing = self._begin(session)
        except (ServiceError, trees.UnstorableError) as error:
            clear_frames(error)
            return
        session.snapshot_ended = Future()
        self._large_unawaited += writing.is_large
        self._spawn(self._finish_unawaited(writing), not writing.is_large)

    def start_if_due(self, session: WorkerSession, nbytes: int) -> None:
        """When the journal is long, or replaying it would take long for a session of so many bytes."""
        model = session.loaded.model
        length = self._store.journal_length(session.key)
        worth_seconds = max(_LONGEST_REPLAY_S, nbytes / _BYTES_FOR_A_SECOND)
        is_due = length >= model.journal_length or session.replay_seconds >= worth_seconds
        if not length or not is_due or session.tier != "device":
            return
        if self._large_unawaited and nbytes >= _LARGE_BYTES:  # In the queue it would keep old tensors alive.
            return
        if model.durable_form(session.state.items()) is not None or length >= _LONGEST_JOURNAL:
            self.start(session)

    def require_room_in_journal(self, session: WorkerSession) -> Slices[None]:
        """A session that outruns the disk waits for it. One that cannot be stored stops, and loses nothing."""
        most = _FULL_JOURNAL * max(session.loaded.model.journal_length, _LONGEST_JOURNAL)
        if self._store.journal_length(session.key) < most:
            return
        self.start(session)
        yield from wait_for(session.snapshot_ended)
        if self._store.journal_length(session.key) >= most and session.snapshot_problem:
            problem = f"the journal is full at {most} changes, because {session.snapshot_problem}"
            raise ServiceError(Code.STORAGE, f"{problem}; the session is as it was, and goes on once there is room")

    def _begin(self, session: WorkerSession) -> _Writing:
        try:
            flat = self._flatten(session)
            tensors = {self._names.name(tensor): tensor for tensor in flat.tensors}
            draft = self._store.begin(session.key, {name: copies.whole_nbytes(each) for name, each in tensors.items()})
        except (ServiceError, trees.UnstorableError) as error:  # Nothing was written, so it need not back off.
            self._warn_once(session, error)
            raise
        unwritten = {name: tensor for name, tensor in tensors.items() if not self._store.tensors.stored(name)}
        return _Writing(
            session=session,
            record=session.snapshot(flat.tree),
            homes=dict(zip(tensors, flat.homes, strict=True)),
            draft=draft,
            flight=self._background.begin_flight(session.key, unwritten),
            replay_seconds=session.replay_seconds,
            is_large=sum(map(copies.whole_nbytes, unwritten.values())) >= _LARGE_BYTES,
        )

    def _flatten(self, session: WorkerSession) -> FlatState:
        keep_durable = partial(_durable_items, session.loaded.model)
        if session.tier == "host":
            parked: FlatState = session.state.get(PARKED)
            return parked.reduced(keep_durable)
        return FlatState.of(keep_durable(session.state.items()), self._device)

    def _finish(self, writing: _Writing, pool: ThreadPoolExecutor) -> Slices[None]:
        session = writing.session
        try:
            with self._files.ending(writing.draft):
                with self._background.ending(writing.flight):
                    yield from self._background.read(writing.flight, partial(self._write_tensor, writing), pool)
                yield from wait_for(pool.submit(self._install, writing))
        except (AbandonedError, CancelledError):
            raise
        except Exception as error:  # Bytes were written in vain, so it backs off.
            session.snapshot_delay = min(max(2 * session.snapshot_delay, _FIRST_RETRY_S), _LAST_RETRY_S)
            session.retry_snapshot_at = time.monotonic() + session.snapshot_delay
            self._warn_once(session, error)
            raise
        session.replay_seconds = max(session.replay_seconds - writing.replay_seconds, 0)
        session.snapshot_problem = ""
        session.snapshot_delay = 0

    def _finish_unawaited(self, writing: _Writing) -> Slices[None]:
        session = writing.session
        pool = self._background.large_snapshots if writing.is_large else self._background.small_snapshots
        try:
            yield from self._finish(writing, pool)
        except Exception as error:  # The journal still has every change.
            clear_frames(error)
        finally:
            self._large_unawaited -= writing.is_large
            session.snapshot_ended.set_result(None)

    def _warn_once(self, session: WorkerSession, error: Exception) -> None:
        """Until a snapshot has succeeded."""
        if not session.snapshot_problem:
            log.warning("session %s has no new snapshot: %s", brief(session.metadata.id), error)
        session.snapshot_problem = str(error)

    def _write_tensor(self, writing: _Writing, staging: Staging, name: str, tensor: Tensor) -> None:
        self._store.check(writing.draft)
        home = writing.homes[name]
        described = Blob(
            name=name,
            dtype=copies.dtype_name(tensor),
            shape=list(tensor.shape),
            nbytes=tensor.nbytes,
            checksum=0,
            on_device=home.on_device,
            team=home.team,
        )
        self._store.tensors.write(described, staging.read(tensor))

    def _install(self, writing: _Writing) -> None:
        blobs = [self._store.tensors.stored(name) for name in writing.homes]
        self._store.check(writing.draft)  # So none of them has been deleted.
        self._store.finish(writing.draft, writing.record.model_copy(update={"blobs": blobs}))
        self._store.tidy()


def _durable_items(model: Model, items: dict[str, Any]) -> dict[str, Any]:
    """The model's durable form of the present and of each mark, or the whole of one that has none."""
    try:
        compact = model.durable_form(dict(items))
    except Exception as error:  # The first release gave it only the present of a session that had just stepped.
        log.debug("the whole state is stored, because durable_form failed: %r", error)
        compact = None
    durable = items if compact is None else compact
    if MARKS not in items:
        return durable
    return durable | {MARKS: {name: _durable_items(model, mark) for name, mark in items[MARKS].items()}}
