"""What `/stats` says: the server's records, joined with each worker's report."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.session import Session
from worldsvc.engine.time_budget import TimeBudget
from worldsvc.engine.workers.process import WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import GetStats, WorkerStats
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.errors import ServiceError
from worldsvc.storage.worker_folders import stored_bytes

_ANSWER_WITHIN_S = 3
_BY_DEVICE = ("nbytes", "exclusive_nbytes", "shared_nbytes")
_NO_BYTES: dict[str, Any] = {"tier": "disk", "nbytes": {}, "exclusive_nbytes": {}, "shared_nbytes": {}, "items": {}}


@dataclass(frozen=True)
class _Report:
    """One worker's, with its devices under names that tell them from other workers'."""

    worker: dict[str, Any]
    sessions: dict[str, dict[str, Any]] = field(default_factory=dict)
    disk: dict[str, int] = field(default_factory=dict)


class StatsCollector:
    """It remembers each worker's last report, for when that worker is loading, dead or silent."""

    def __init__(self, engine: Engine, jobs: JobQueue) -> None:
        self._engine = engine
        self._jobs = jobs
        self._last: dict[Replica, _Report] = {}

    async def run(self) -> None:
        """Ask each replica once, so that its budgets are known even if it stops before anyone else has asked."""
        pool = self._engine.pool
        asked: set[Replica] = set()
        while True:
            new = await pool.until(lambda: {replica for replica in pool.replicas if replica.worker} - asked)
            asked.update(new)
            await asyncio.gather(*map(self._report, new))

    async def collect(self) -> dict[str, Any]:
        pool = self._engine.pool
        replicas = [each for each in pool.replicas if each.starts or not pool.is_started]
        reports = await asyncio.gather(*map(self._report, replicas))
        self._last = {replica: report for replica, report in self._last.items() if replica in pool.replicas}
        stats = _join(self._engine, self._jobs, replicas, reports)
        if waiting := await self._engine.placement.retired_bytes():
            stats["disk"].update(session_state=waiting, budget=waiting)  # No worker's budget has these.
        self._engine.metrics.count_workers_events(stats["workers"])
        return stats

    async def _report(self, replica: Replica) -> _Report:
        if (worker := replica.worker) is not None:
            with contextlib.suppress(ServiceError, TimeoutError):
                self._last[replica] = await _ask(replica, worker)
                return self._last[replica]
        return await self._stale_report(replica)

    async def _stale_report(self, replica: Replica) -> _Report:
        """A silent process still holds its memory. A dead one has left only its files."""
        settings = self._engine.settings
        folder = replica.folder if settings.persist else replica.folder / "spilled"
        on_disk = await asyncio.to_thread(stored_bytes, folder)
        last = self._last.get(replica, _Report({}))
        disk = {"budget": 0} | last.disk | {"session_state": on_disk}
        status = _describe_replica(replica, is_stale=True)
        pid = None if replica.worker is None else replica.worker.pid
        if pid is not None and pid == last.worker.get("pid"):
            return _Report(last.worker | status, last.sessions, disk)
        absent = {"pid": pid, "node": "", "device": settings.device}
        nothing = {"queued": 0, "moves": {}, "out_of_memory_errors": 0, "ranks": [], "devices": {}}
        sessions = {key: {"disk_nbytes": session["disk_nbytes"]} for key, session in last.sessions.items()}
        return _Report(status | absent | nothing, sessions, disk)


def _join(engine: Engine, jobs: JobQueue, replicas: list[Replica], reports: list[_Report]) -> dict[str, Any]:
    time_budget = engine.time_budget
    workers = [_with_time(report.worker, each, engine) for each, report in zip(replicas, reports, strict=True)]
    devices = _add_up_devices(workers)
    totals = {name: device["session_state"] for name, device in devices.items()}
    disk: Counter[str] = Counter()
    for report in reports:
        disk.update(report.disk)
    held: dict[object, Any] = {replica: report.sessions for replica, report in zip(replicas, reports, strict=True)}
    live = [
        _describe_session(session, time_budget) | _NO_BYTES | held.get(session.replica, {}).get(key, {})
        for key, session in engine.registry.sessions.items()
    ]
    unusable = [
        _describe_metadata(tombstone.metadata) | _NO_BYTES | {"tier": "unusable", "error": tombstone.error.message}
        for tombstone in engine.registry.tombstones.values()
        if tombstone.stored_in and tombstone.metadata
    ]
    return {
        "stale": any(report.worker["stale"] for report in reports),
        "total_nbytes": sum(totals.values()),
        **{f"nbytes:{device}": nbytes for device, nbytes in totals.items()},
        "devices": devices,
        "disk": disk,
        "sessions": live + unusable,
        "workers": workers,
        "jobs": [
            {"id": job.id, "model": job.request.model, "status": job.status, "progress": job.progress}
            for job in jobs.unfinished()
        ],
    }


def _with_time(worker: dict[str, Any], replica: Replica, engine: Engine) -> dict[str, Any]:
    """A worker's description, with what it has promised and what its steps cost. Its ranks all work at once."""
    budget = engine.time_budget
    committed, wanted = budget.shares(replica)
    shares = {"committed_time": round(committed, 4), "wanted_time": round(wanted, 4)}
    computing = {rank["device"] for rank in worker["ranks"]}
    devices = {name: figures | shares if name in computing else figures for name, figures in worker["devices"].items()}
    step_ms = {
        model.name: {mode: 1000 * budget.costs.of_mode(replica, model.name, mode) for mode in model.modes}
        for model in (replica.models if replica.starts else ())
    }
    return worker | shares | {"devices": devices, "step_ms": step_ms}


def _add_up_devices(workers: list[dict[str, Any]]) -> dict[str, Counter[str]]:
    devices: dict[str, Counter[str]] = defaultdict(Counter)
    for worker in workers:
        for name, device in worker["devices"].items():
            devices[name].update(device)
            if "capacity" in device:  # Workers that share a device do not make it larger.
                devices[name]["capacity"] = device["capacity"]
    return devices


async def _ask(replica: Replica, worker: WorkerProcess) -> _Report:
    async with asyncio.timeout(_ANSWER_WITHIN_S):
        leader, *followers = await asyncio.gather(*(rank.call(GetStats()) for rank in worker.ranks))
    names = _device_names(worker, leader)
    described = _describe_replica(replica, is_stale=False) | _describe_worker(worker, leader, followers, names)
    return _Report(described, _rename_devices(leader.sessions, names), leader.disk)


def _describe_replica(replica: Replica, is_stale: bool) -> dict[str, Any]:
    return {
        "id": replica.number,
        "restarts": replica.starts - (replica.current is not None),
        "models": [model.name for model in replica.models],
        "draining": replica.draining,
        "alive": not is_stale,
        "stale": is_stale,
    }


def _describe_worker(
    worker: WorkerProcess, leader: WorkerStats, followers: list[WorkerStats], names: dict[str, str]
) -> dict[str, Any]:
    ranks: list[dict[str, Any]] = [
        {"pid": rank.pid, "node": rank.link.node, "device": _public_name(rank, rank.info.device, number)}
        for number, rank in enumerate(worker.ranks)
    ]
    devices = {names[name]: device for name, device in leader.devices.items()}
    for number, follower in enumerate(followers, start=1):
        (device,) = follower.devices.values()
        # Only the leader's ledger knows what sessions hold on a follower.
        device |= {"session_state": leader.on_followers.get(f"rank {number}", 0), "budget": worker.info.budget}
        if "allocated" in device:
            explained = device["weights"] + device["workspace"] + device["session_state"]
            device["unexplained"] = max(device["allocated"] - explained, 0)
        devices[names[f"rank {number}"]] = device
    return ranks[0] | {
        "queued": leader.queued,
        "moves": leader.moves,
        "out_of_memory_errors": leader.out_of_memory_errors,
        "ranks": ranks,
        "devices": devices,
    }


def _device_names(worker: WorkerProcess, leader: WorkerStats) -> dict[str, str]:
    """From the names in a worker's ledger to those in `/stats`."""
    names = {name: _public_name(worker, name, 0) for name in leader.devices}
    for number, rank in enumerate(worker.ranks[1:], start=1):
        names[f"rank {number}"] = _public_name(rank, rank.info.device, number)
    return names


def _rename_devices(sessions: dict[str, dict[str, Any]], names: dict[str, str]) -> dict[str, dict[str, Any]]:
    if any(name != public for name, public in names.items()):
        for session in sessions.values():
            for key in _BY_DEVICE:
                session[key] = {names[name]: nbytes for name, nbytes in session.get(key, {}).items()}
    return sessions


def _public_name(process: WorkerProcess, device: str, rank: int) -> str:
    node = process.link.node
    if node and device != "cpu":  # Ray shows each process its own GPU as `cuda:0`.
        return f"{node}/{device}@{process.pid}"
    name = f"cpu:{rank}" if rank and device == "cpu" else device
    return f"{node}/{name}" if node else name


def _describe_session(session: Session, time_budget: TimeBudget) -> dict[str, Any]:
    streaming = session.stream is not None
    return _describe_metadata(session.metadata) | {
        "connections": len(session.users),
        "worker": session.replica and session.replica.number,
        "streaming": streaming,
        "watchers": len(session.listeners) - streaming,
        "dropped_inputs": session.dropped_inputs,
        "realtime": time_budget.is_promised(session),
        "wanted_time": round(time_budget.load(session), 4),
        "late_chunks": session.late_chunks,
    }


def _describe_metadata(metadata: SessionMetadata) -> dict[str, Any]:
    return {
        "id": metadata.id,
        "owner": metadata.owner,
        "model": metadata.model,
        "mode": metadata.mode,
        "steps": metadata.steps,
        "marks": len(metadata.marks),
        "created_at": int(metadata.created_at),
    }
