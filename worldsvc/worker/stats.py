"""A worker's part of `/stats`: the memory that it can account for, beside what it really holds."""

from typing import Any

import psutil
import torch

from worldsvc.ipc.messages import WorkerStats
from worldsvc.worker import devices
from worldsvc.worker.models.startup import ReadyModels
from worldsvc.worker.sessions.flat_state import HOST
from worldsvc.worker.sessions.handlers import SessionHandlers
from worldsvc.worker.sessions.records import WorkerSession

_EXPLAINED = ("weights", "offload", "workspace", "session_state", "in_flight")
_UNUSED = dict.fromkeys((*_EXPLAINED, "borrowed", "budget", "set_aside"), 0)


class MemoryReporter:
    """Make it when the models are ready: what the process holds on the host at that moment needs no explanation.

    Any thread may ask it.
    """

    def __init__(self, device: torch.device, ready: ReadyModels, sessions: SessionHandlers) -> None:
        self._device = device
        self._ready = ready
        self._manager = sessions.manager
        self._store = sessions.store
        self._process = psutil.Process()
        self._host_at_start = self._anonymous_bytes()

    def report(self) -> WorkerStats:
        totals, accounts = self._manager.report()
        sessions = {
            session.key: self._describe(session, accounts.get(session.key, {}))
            for session in self._manager.records(WorkerSession)
        }
        kept = sum(session["kept_nbytes"] for session in sessions.values())
        own_devices = self._devices(totals, kept)
        return WorkerStats(
            devices=own_devices,
            on_followers={name: nbytes for name, nbytes in totals.items() if name not in own_devices},
            disk={"session_state": self._store.nbytes, "budget": self._store.budget},
            sessions=sessions,
        )

    def _describe(self, session: WorkerSession, account: dict[str, Any]) -> dict[str, Any]:
        return {
            **account,
            "tier": session.tier,
            "disk_nbytes": self._store.nbytes_of(session.key),
            "kept_nbytes": session.kept_nbytes,
        }

    def _devices(self, session_state: dict[str, int], kept: int) -> dict[str, dict[str, int]]:
        """The worker's device and its host, which on a CPU are the same. And that of `--decode-on`."""
        ready = self._ready
        report = {
            name: _UNUSED
            | {"session_state": session_state.get(name, 0), "budget": budget}
            | {"in_flight": self._manager.in_flight(name), "set_aside": self._manager.reserved(name)}
            for name, budget in self._manager.budgets.items()
        }
        device = report[str(self._device)]
        host = report[str(HOST)]
        device |= {
            "weights": ready.weight_bytes,
            "offload": 0 if ready.offload is None else ready.offload.held_bytes,
            "workspace": ready.workspace.nbytes + ready.constant_bytes,
            "borrowed": ready.workspace.borrowed_bytes,
            "capacity": devices.capacity(self._device),
            **devices.usage(self._device),
        }
        if device is not host:
            explained = sum(device[use] for use in _EXPLAINED)
            device["unexplained"] = max(device["allocated"] - explained, 0)
            host |= devices.usage(HOST)
        explained = self._host_at_start + host["offload"] + host["session_state"] + host["in_flight"] + kept
        host["unexplained"] = max(self._anonymous_bytes() - explained, 0)
        if (second := ready.second_device) is not None:
            figures = report.setdefault(str(second.device), _UNUSED | {"capacity": devices.capacity(second.device)})
            figures |= {"weights": second.weight_bytes, **devices.usage(second.device)}
            figures.setdefault("unexplained", max(figures.get("allocated", 0) - second.weight_bytes, 0))
        return report

    def _anonymous_bytes(self) -> int:
        """Mapped files are left out: their pages come and go as the kernel likes."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
