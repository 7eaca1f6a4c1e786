"""The operations on a worker's sessions. Each reserves, runs, journals and only then commits."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from worldsvc.engine.channel import Message
from worldsvc.engine.facts import Facts
from worldsvc.engine.loaded import Loaded
from worldsvc.engine.sessions.archive import read_archive, write_archive
from worldsvc.engine.sessions.changes import MARKS, apply
from worldsvc.engine.sessions.journal import DamagedError
from worldsvc.engine.sessions.records import Change, Record, Snapshot
from worldsvc.engine.sessions.residency import Residency, Resident
from worldsvc.engine.sessions.store import SessionStore
from worldsvc.engine.timing import Timing
from worldsvc.media.reduction import is_out_of_memory
from worldsvc.protocol.errors import Code, ServiceError, brief
from worldsvc.settings import Settings
from worldsvc.slices import Slices
from worldsvc.state import device_bytes, trees
from worldsvc.state.copies import Copies
from worldsvc.state.ledger import Holding

log = logging.getLogger(__name__)

_LONGEST_JOURNAL = 128  # Changes. After these a snapshot is written, even if the model has no compact form to offer.


class WorkerSessions:
    def __init__(
        self, models: dict[str, Loaded], device: torch.device, budgets: dict[str, int], settings: Settings, folder: Path
    ) -> None:
        self._models, self._device, self._settings = models, device, settings
        # Without persistence the disk only takes what does not fit in memory, and that means nothing to the next run.
        shutil.rmtree(folder / "spilled", ignore_errors=True)
        names, in_memory = Copies(), {name: size for name, size in budgets.items() if name != "disk"}
        self.store = SessionStore(folder if settings.persist else folder / "spilled", budgets["disk"], names)
        self.residency = Residency(device, in_memory, self.store, names, settings.persist)
        self._residents, self._manager, self._ledger = (
            self.residency.residents,
            self.residency.manager,
            self.residency.ledger,
        )
        self.unusable: dict[str, Message] = {}  # By key: the `error`, and the `facts` if they are known.
        for key, stored in self.store.scan():
            self._register(key, stored)

    def run(self, request: Message, timing: Timing) -> Slices[Message]:
        key, op = request["owner"], request["op"]
        try:
            if op == "import":
                return (yield from self._import(key, request, timing))
            if op == "open" and key not in self._residents:
                self.unusable.pop(key, None)
                resident = Resident(
                    Facts.model_validate(request["facts"] | {"change": ""}), self._models[request["model"]]
                )
            else:
                resident = self._find(key)
            resident.connected, resident.used_at = resident.connected or op != "export", time.monotonic()
            if op == "fork":
                self._fork(resident, Facts.model_validate(request["facts"]))
            elif op == "export":
                self._export(resident, Path(request["file"]))
            elif op == "recall" or request["facts"]["change"] == resident.facts.change:
                yield from self._bring_in(resident, timing)
            else:
                yield from self._change(resident, Change.model_validate(request), timing)
            return {"outputs": resident.reply}
        except DamagedError as error:
            raise _damaged(request["name"], error) from error
        finally:
            self.residency.reserved.pop(key, None)

    def disconnect(self, key: str) -> None:
        if key in self._residents:
            self._residents[key].connected = False

    def drop(self, key: str) -> None:
        self.unusable.pop(key, None)
        if resident := self._residents.pop(key, None):
            self.residency.unload(resident)
        self.store.remove(key)

    def _find(self, key: str) -> Resident:
        if key in self.unusable:
            raise ServiceError(**self.unusable[key]["error"])
        if key not in self._residents:
            raise DamagedError("its file is gone")
        return self._residents[key]

    def _register(self, key: str, stored: tuple[Snapshot, list[Change]] | DamagedError) -> None:
        facts = None if isinstance(stored, DamagedError) else _newest(*stored).facts
        try:
            if isinstance(stored, DamagedError) or facts is None or facts.key != key:
                raise _damaged(
                    None, stored if isinstance(stored, DamagedError) else DamagedError("its file was renamed")
                )
            loaded = self._model_of(stored[0])
            self._residents[key] = Resident(facts.model_copy(update={"model": loaded.description.name}), loaded)
        except ServiceError as error:
            log.error("%s (file %s)", error, key)
            self.unusable[key] = {"error": error.as_map(), "facts": facts and facts.model_dump()}

    def _model_of(self, snapshot: Snapshot) -> Loaded:
        matches = [loaded for loaded in self._models.values() if loaded.fingerprint == snapshot.fingerprint]
        if not matches:
            made_with = f"another model, dtype or options than any here (it was called {brief(snapshot.facts.model)})"
            raise ServiceError(Code.MODEL_MISMATCH, f"session {brief(snapshot.facts.id)} was made with {made_with}")
        return max(matches, key=lambda loaded: loaded.description.name == snapshot.facts.model)

    def _change(self, resident: Resident, change: Change, timing: Timing) -> Slices[None]:
        key, model, opens = change.facts.key, resident.loaded.model, change.op == "open"
        if key in self._residents:
            yield from self._bring_in(resident, timing)
        if opens and not change.inputs:
            change.inputs = resident.start
        try:
            if change.op in ("open", "step"):
                yield from self._reserve(resident, model.session_bytes(change.facts.mode, change.inputs), opens, timing)
            session = self._manager.get_or_create_session(key)
            with session.transaction():
                reply = yield from self._apply(resident, change, timing)
                timing.enter("persist")
                holding = self.residency.admit(key)
                if self._settings.persist and opens:
                    blank = Snapshot(facts=change.facts, fingerprint=resident.loaded.fingerprint, start=change.inputs)
                    self.store.write(blank, [change])
                elif self._settings.persist:
                    self.store.append(change)
        except BaseException:
            if key not in self._residents:
                self._manager.drop_session(key)
            raise
        self._ledger.record(key, holding)
        self._commit(resident, change, reply)
        resident.facts, resident.tier, self._residents[key] = change.facts, "device", resident
        self._shorten_journal(resident)

    def _apply(self, resident: Resident, change: Change, timing: Timing) -> Slices[dict[str, Any] | None]:
        return apply(
            change, resident.loaded.model, self._manager, timing, self._device, self._settings.device_reduction
        )

    def _commit(self, resident: Resident, change: Change, reply: dict[str, Any] | None) -> None:
        if change.op not in ("note", "mark"):
            resident.reply = reply
        if change.op == "open":
            resident.start = change.inputs

    def _reserve(self, resident: Resident, peak: int, opens: bool, timing: Timing) -> Slices[None]:
        """The result takes the place of the session's own bytes, apart from those that its marks keep."""
        key, device = resident.facts.key, str(self._device)
        while True:
            marks = None if opens else self._manager.get_or_create_session(key).get(MARKS)
            replaced = max(self._ledger.exclusive(key, device) - device_bytes(marks).get(device, 0), 0)
            yield from self.residency.reserve(key, max(peak - replaced, 0))
            if resident.tier == "device" or key not in self._residents:
                return
            yield from self._bring_in(resident, timing)  # It was moved away while it waited for room.

    def _shorten_journal(self, resident: Resident) -> None:
        key, model = resident.facts.key, resident.loaded.model
        if (length := self.store.changes(key)) < model.journal_length:
            return
        compact = model.durable_form(self._manager.get_or_create_session(key).items())
        if compact is not None or length >= _LONGEST_JOURNAL:
            try:
                self.residency.save(resident, compact)
            except ServiceError as error:  # The journal still has everything.
                log.warning("session %r: %s", resident.facts.id, error)

    def _bring_in(self, resident: Resident, timing: Timing) -> Slices[None]:
        key = resident.facts.key
        if resident.tier == "device":
            self.residency.reserved[key] = 0
            return
        timing.enter("restore")
        stored = self.store.read(key) if resident.tier == "disk" else None
        yield from self.residency.reserve(key, self._bytes_to_restore(resident, stored))
        try:
            with self._manager.get_or_create_session(key).transaction():
                if resident.tier == "host":
                    self.residency.unpark(key)
                else:  # It may have gone on from the host to the disk while it waited.
                    yield from self._replay(resident, *stored or self.store.read(key))
                self._ledger.record(key, self.residency.admit(key))
        except BaseException:
            if resident.tier == "disk":
                self.residency.unload(resident)
            raise
        if not self._settings.persist:
            self.store.remove(key)
        resident.tier = "device"
        self.residency.moves["device"] += 1
        timing.enter("prepare")

    def _bytes_to_restore(self, resident: Resident, stored: tuple[Snapshot, list[Change]] | None) -> int:
        if stored is None:
            return self._ledger.nbytes(resident.facts.key, "cpu")
        snapshot, changes = stored
        replayed = (
            resident.loaded.model.session_bytes(each.facts.mode, each.inputs) for each in changes if each.op == "step"
        )
        return max([sum(blob.nbytes for blob in snapshot.blobs if blob.on_device), *replayed])

    def _replay(self, resident: Resident, snapshot: Snapshot, changes: list[Change]) -> Slices[None]:
        try:
            tensors = [self.store.load(blob, self._device) for blob in snapshot.blobs]
            self._manager.get_or_create_session(resident.facts.key).replace(
                trees.unflatten(snapshot.tree, tensors) or {}
            )
            resident.start, resident.reply = snapshot.start, snapshot.reply
            for change in changes:
                self._commit(resident, change, (yield from self._apply(resident, change, Timing())))
        except (DamagedError, ServiceError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.exception("session %r cannot be restored", resident.facts.id)
            raise DamagedError("what its file holds does not fit the model") from error

    def _fork(self, parent: Resident, facts: Facts) -> None:
        if facts.key in self._residents:
            return
        if self._settings.persist or parent.tier == "disk":
            self._store_as(facts, *self.store.read(parent.facts.key))
        parent.forked = True
        child = Resident(facts, parent.loaded, parent.tier, parent.start, parent.reply, forked=True, connected=True)
        if child.tier != "disk":
            session = self._manager.get_or_create_session(facts.key)
            session.replace(self._manager.get_or_create_session(parent.facts.key).items())
            self._ledger.record(facts.key, Holding.of(session))
        self._residents[facts.key] = child

    def _store_as(self, facts: Facts, snapshot: Snapshot, changes: list[Change], tensors: Any = None) -> None:
        """Store another session's history under new facts."""
        identity = {"id": facts.id, "owner": facts.owner}
        for record in (snapshot, *changes):
            record.facts = record.facts.model_copy(update=identity)
        _newest(snapshot, changes).facts = facts
        self.store.write(snapshot, changes, tensors)

    def _export(self, resident: Resident, file: Path) -> None:
        is_stored = self._settings.persist or resident.tier == "disk"
        try:
            if not is_stored:
                self.residency.save(resident)
            write_archive(self.store, resident.facts.key, file)
        except OSError as error:
            raise ServiceError(Code.STORAGE, f"the export cannot be written: {error.strerror}") from error
        finally:
            if not is_stored:
                self.store.remove(resident.facts.key)

    def _import(self, key: str, request: Message, timing: Timing) -> Slices[Message]:
        """The session is restored at once, so that a file that cannot be used is refused now."""
        snapshot, changes, tensors = read_archive(Path(request["file"]))
        loaded = self._model_of(snapshot)
        facts = _newest(snapshot, changes).facts.model_copy(
            update=request["identity"] | {"model": loaded.description.name}
        )
        if facts.mode not in loaded.description.modes:
            raise DamagedError("its mode is not one of the model's")
        self._store_as(facts, snapshot, changes, tensors)
        del tensors
        resident = self._residents[key] = Resident(facts, loaded)
        try:
            yield from self._bring_in(resident, timing)
        except BaseException:
            self.drop(key)
            raise
        return {"facts": facts.model_dump()}


def _newest(snapshot: Snapshot, changes: list[Change]) -> Record:
    return changes[-1] if changes else snapshot


def _damaged(name: str | None, error: DamagedError) -> ServiceError:
    return ServiceError(Code.SESSION_DAMAGED, f"session{f' {brief(name)}' if name else ''} cannot be restored: {error}")
