"""What `/stats` says."""

import asyncio
import contextlib
from typing import Any

from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.session import Session
from worldsvc.engine.worker_process import WorkerGoneError

_ANSWER_WITHIN_S = 5
_NOTHING: dict[str, Any] = {"nbytes": {}, "exclusive_nbytes": {}, "items": {}}


async def collect_stats(engine: Engine, jobs: JobQueue) -> dict[str, Any]:
    """A worker that is loading, dead or silent is listed as not alive, with no bytes."""
    worker, report = engine.supervisor.current, None
    if worker is not None:
        with contextlib.suppress(WorkerGoneError, TimeoutError):
            report = await asyncio.wait_for(worker.call("stats"), _ANSWER_WITHIN_S)
    totals: dict[str, int] = report["totals"] if report else {}
    accounts: dict[str, Any] = report["sessions"] if report else {}
    devices = {}
    if worker is not None and report is not None:
        totals = {worker.device: 0, **totals}
        for device, nbytes in totals.items():
            own = report["device"] if device == worker.device else {"weights": 0, "workspace": 0}
            devices[device] = {**own, "session_state": nbytes, "budget": None}
    return {
        "total_nbytes": sum(totals.values()),
        **{f"nbytes:{device}": nbytes for device, nbytes in totals.items()},
        "devices": devices,
        "sessions": [_describe(session) | accounts.get(session.key, _NOTHING) for session in engine.sessions.values()],
        "workers": [
            {
                "pid": worker and worker.pid,
                "device": worker.device if worker else engine.settings.device,
                "alive": report is not None,
                "restarts": engine.supervisor.restarts,
            }
        ],
        "jobs": [
            {"id": job.id, "model": job.request.model, "status": job.status, "progress": job.progress}
            for job in jobs.unfinished()
        ],
    }


def _describe(session: Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "model": session.model.name,
        "mode": session.mode_name,
        "tier": "lost" if session.ended else "device",
        "steps": session.steps,
        "server_nbytes": session.server_nbytes,
        "streaming": session.stream is not None,
        "watchers": len(session.listeners) - (session.stream is not None),
        "dropped_inputs": session.dropped_inputs,
        "created_at": int(session.created_at),
    }
