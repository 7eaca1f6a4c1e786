"""Dividing a device's budgets among the workers that share it."""

import contextlib
from collections.abc import Mapping
from typing import TypeAlias

from worldsvc.engine.registry import Registry
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import GetStats, WorkerInfo
from worldsvc.protocol.errors import ServiceError

Budgets: TypeAlias = dict[str, int]  # By device, and for the disk.


class SlotBudgets:
    """All that the first worker of a slot had, before any model came or went."""

    def __init__(self, first: WorkerInfo) -> None:
        self.device = first.device
        self._budgets = first.budgets
        self._without_models = first.budget + first.unbudgeted_bytes + first.footprint
        self._is_given = first.is_budget_given

    def room(self, footprints: int) -> int:
        """What the device has left for session state, beside models that take so many bytes."""
        return self._without_models - footprints

    def total(self, footprints: int) -> Budgets:
        room = max(self.room(footprints), 0)
        return self._budgets | {self.device: min(room, self._budgets[self.device]) if self._is_given else room}


def divide(total: Budgets, floors: Mapping[Replica, Budgets]) -> dict[Replica, Budgets]:
    """Each gets what it needs, and an equal part of the rest. If there is too little, all give up the same share."""
    shares: dict[Replica, Budgets] = {replica: {} for replica in floors}
    for tier, nbytes in total.items():
        needed = sum(floor.get(tier, 0) for floor in floors.values())
        for replica, floor in floors.items():
            own = floor.get(tier, 0)
            shares[replica][tier] = (
                own + (nbytes - needed) // len(floors) if needed <= nbytes else own * nbytes // needed
            )
    return shares


async def floor_of(replica: Replica, registry: Registry) -> Budgets:
    """On the device: its connected sessions at their peak, and at least one session. Elsewhere: what it holds."""
    info = replica.info
    floor = {}
    if replica.worker is not None:
        with contextlib.suppress(ServiceError):
            stats = await replica.worker.call(GetStats())
            floor = {tier: each["session_state"] for tier, each in (stats.devices | {"disk": stats.disk}).items()}
    connected = sum(info.session_bytes[each.model.name] for each in registry.on(replica) if each.users)
    one_session = max(info.session_bytes[model.name] for model in replica.models)
    return floor | {info.device: min(max(connected, one_session), info.budget)}
