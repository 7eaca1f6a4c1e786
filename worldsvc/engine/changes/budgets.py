"""Dividing a device's budgets among the workers that share it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from worldsvc.engine.registry import Registry
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import GetStats, WorkerInfo
from worldsvc.protocol.errors import ServiceError

Budgets: TypeAlias = dict[str, int]  # By device, and for the disk.


class SlotBudgets:
    """What the workers of a slot may share. It is taken from the first one, before any model comes or goes."""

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


@dataclass(frozen=True)
class Demand:
    minimum: Budgets
    size: int  # Of its models and one session. A large model's sessions and jobs need more than a small one's.


def divide(total: Budgets, demands: Mapping[Replica, Demand]) -> dict[Replica, Budgets]:
    """Each gets its minimum, and a part of the rest by its size. If there is too little, all give up the same share."""
    sizes = {replica: max(demand.size, 1) for replica, demand in demands.items()}
    shares: dict[Replica, Budgets] = {replica: {} for replica in demands}
    for tier, nbytes in total.items():
        minimums = {replica: demand.minimum.get(tier, 0) for replica, demand in demands.items()}
        needed = sum(minimums.values())
        for replica, minimum in minimums.items():
            if needed <= nbytes:
                shares[replica][tier] = minimum + (nbytes - needed) * sizes[replica] // sum(sizes.values())
            else:
                shares[replica][tier] = minimum * nbytes // needed
    return shares


async def demand_of(replica: Replica, registry: Registry) -> Demand:
    """It needs room for its connected sessions, and for one at least. Off the device, it needs what it holds."""
    info = replica.info
    minimum = {}
    if replica.worker is not None:
        with contextlib.suppress(ServiceError):
            stats = await replica.worker.call(GetStats())
            minimum = {tier: each["session_state"] for tier, each in (stats.devices | {"disk": stats.disk}).items()}
    connected = sum(info.session_bytes[each.model.name] for each in registry.on(replica) if each.users)
    one_session = max(info.session_bytes[model.name] for model in replica.models)
    minimum[info.device] = min(max(connected, one_session), info.budget)
    return Demand(minimum, info.footprint + one_session)
