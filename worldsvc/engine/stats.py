"""What `/stats` says."""

import asyncio
import contextlib
from typing import Any

from worldsvc.engine.engine import Engine
from worldsvc.engine.facts import Facts
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.session import Session
from worldsvc.engine.worker_process import WorkerGoneError

_ANSWER_WITHIN_S = 3
_NO_REPORT: dict[str, Any] = {"devices": {}, "sessions": {}, "disk": {}, "queued": 0, "moves": {}}
_NO_BYTES: dict[str, Any] = {"tier": "disk", "nbytes": {}, "exclusive_nbytes": {}, "shared_nbytes": {}, "items": {}}


async def collect_stats(engine: Engine, jobs: JobQueue) -> dict[str, Any]:
    """A worker that is loading, dead or silent is listed as not alive, with no bytes."""
    worker, report = engine.supervisor.current, _NO_REPORT
    if worker is not None:
        with contextlib.suppress(WorkerGoneError, TimeoutError):
            report = await asyncio.wait_for(worker.call("stats"), _ANSWER_WITHIN_S)
    totals = {name: device["session_state"] for name, device in report["devices"].items()}
    live = [
        _describe(each) | _NO_BYTES | report["sessions"].get(key, {}) for key, each in engine.registry.sessions.items()
    ]
    unusable = [
        _facts(notice.facts) | _NO_BYTES | {"tier": "unusable", "error": notice.error.message}
        for notice in engine.registry.notices.values()
        if notice.stored and notice.facts
    ]
    return {
        "total_nbytes": sum(totals.values()),
        **{f"nbytes:{device}": nbytes for device, nbytes in totals.items()},
        "devices": report["devices"],
        "disk": report["disk"],
        "sessions": live + unusable,
        "workers": [
            {
                "pid": worker and worker.pid,
                "device": worker.device if worker else engine.settings.device,
                "alive": report is not _NO_REPORT,
                "restarts": engine.supervisor.restarts,
                "queued": report["queued"],
                "moves": report["moves"],
            }
        ],
        "jobs": [
            {"id": job.id, "model": job.request.model, "status": job.status, "progress": job.progress}
            for job in jobs.unfinished()
        ],
    }


def _describe(session: Session) -> dict[str, Any]:
    streaming = session.stream is not None
    return _facts(session.facts) | {
        "connections": len(session.users),
        "streaming": streaming,
        "watchers": len(session.listeners) - streaming,
        "dropped_inputs": session.dropped_inputs,
    }


def _facts(facts: Facts) -> dict[str, Any]:
    named = {"id": facts.id, "owner": facts.owner, "model": facts.model, "mode": facts.mode}
    return named | {"steps": facts.steps, "marks": len(facts.marks), "created_at": int(facts.created_at)}
