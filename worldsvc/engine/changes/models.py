"""Loading and unloading a model.

A model that is loaded gets a worker of its own on each slot. So its minutes of loading, and any crash, stall no other.
"""

import asyncio
import logging
from functools import partial

from worldsvc.engine.changes.budgets import Budgets, SlotBudgets, divide, floor_of
from worldsvc.engine.changes.waiting import WaitingSessions
from worldsvc.engine.engine import Engine
from worldsvc.engine.jobs.queue import JobQueue
from worldsvc.engine.workers.process import WorkerProcess
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import Footprint
from worldsvc.protocol.description import Description
from worldsvc.protocol.errors import Code, ServiceError, StartupError, bad_input
from worldsvc.protocol.sizes import format_bytes

log = logging.getLogger(__name__)


class ModelChanges:
    """One at a time."""

    def __init__(self, engine: Engine, jobs: JobQueue) -> None:
        self._engine = engine
        self._pool = engine.pool
        self._jobs = jobs
        self._waiting = WaitingSessions(engine)
        self._changing = asyncio.Lock()
        self._slots: dict[int, SlotBudgets] = {}

    async def load(self, location: str, options: dict[str, str]) -> Description:
        """If it fails, all is as it was."""
        async with self._changing:
            await self._begin()
            budgets_before = {replica: replica.info.budgets for replica in self._pool.replicas}
            pinned_before = set(self._pool.pins.locations())
            newcomers = [self._pool.new_replica(slot, location, options) for slot in self._slots]
            try:
                await self._start(newcomers)
            except BaseException:
                await asyncio.gather(*map(self._engine.placement.retire, newcomers))
                await asyncio.gather(*(replica.set_budgets(each) for replica, each in budgets_before.items()))
                for pin in set(self._pool.pins.locations()) - pinned_before:
                    self._pool.pins.remove(pin)
                raise
            self._pool.replicas += newcomers
            await self._divide_again()
            (model,) = newcomers[0].models
            resumed = await self._waiting.resume(model, newcomers)
            self._pool.offer(model)
            log.info("loaded %s; %d stored sessions go on", model.name, resumed, extra={"model": model.name})
            return model

    async def unload(self, name: str) -> int:
        """Returns how many sessions wait for it on disk."""
        async with self._changing:
            await self._begin()
            model = await self._engine.model(name)
            replicas = [replica for replica in self._pool.replicas if replica.serves(name)]
            self._check_can_unload(model, replicas)
            location = replicas[0].location_of(name)
            self._pool.withdraw(model)
            waiting = await self._waiting.put_aside(model)
            for replica in replicas:
                if len(replica.models) == 1:
                    await self._engine.placement.retire(replica)
                else:
                    await replica.unload(name)
            await self._divide_again()
            self._engine.loras.forget(name)
            self._engine.release_pins({name: location})
            log.info("unloaded %s; %d sessions wait on disk", name, waiting, extra={"model": name})
            return waiting

    async def _begin(self) -> None:
        if self._engine.settings.ray_address is not None:
            raise ServiceError(Code.UNSUPPORTED, "on a Ray cluster, models change only with a restart")
        await self._engine.loras.started.wait()
        self._slots = self._slots or {replica.slot: SlotBudgets(replica.info) for replica in self._pool.replicas}

    async def _start(self, newcomers: list[Replica]) -> None:
        starts = [asyncio.create_task(self._pool.start(each, partial(self._make_room, each))) for each in newcomers]
        try:
            await asyncio.gather(*starts)
        except StartupError as error:
            raise bad_input("model", str(error)) from error
        finally:
            for start in starts:
                start.cancel()

    async def _make_room(self, newcomer: Replica, worker: WorkerProcess) -> None:
        """Before its worker reads any weights."""
        slot = self._slots[newcomer.slot]
        floors = await self._floors(newcomer.slot)
        footprints = sum(replica.info.footprint for replica in floors)
        needed = sum(floor[slot.device] for floor in floors.values())
        planned = await worker.measure(newcomer.order, slot.room(footprints) - needed)
        if self._pool.has(planned.name):
            raise StartupError(f"a model named {planned.name} is loaded already; unload it first")
        footprints += planned.footprint
        total = slot.total(footprints)
        if slot.room(footprints) < 0 or total[slot.device] < needed + planned.session_bytes:
            raise _no_room(planned, slot.device, slot.room(footprints - planned.footprint) - needed)
        newcomer.use_offload(planned.offload)
        await _assign(divide(total, floors | {newcomer: {slot.device: planned.session_bytes}}))

    async def _divide_again(self) -> None:
        for number, slot in self._slots.items():
            floors = await self._floors(number)
            await _assign(divide(slot.total(sum(replica.info.footprint for replica in floors)), floors))

    async def _floors(self, slot: int) -> dict[Replica, Budgets]:
        return {each: await floor_of(each, self._engine.registry) for each in self._pool.replicas if each.slot == slot}

    def _check_can_unload(self, model: Description, replicas: list[Replica]) -> None:
        settings = self._engine.settings
        if jobs := self._jobs.count_unfinished(model.name):
            raise ServiceError(Code.IN_USE, f"{model.name} has {jobs} unfinished jobs; wait for them, or delete them")
        if not settings.persist and self._engine.registry.of_model(model.name):
            raise ServiceError(
                Code.IN_USE, f"with --no-persist, the sessions of {model.name} would be lost; close them"
            )
        if settings.parallel and len(replicas[0].models) > 1:
            problem = f"{model.name} shares a --parallel group with other models, and leaves it only with a restart"
            raise ServiceError(Code.UNSUPPORTED, problem)


async def _assign(shares: dict[Replica, Budgets]) -> None:
    """Those that shrink go first, so that no byte is promised twice."""

    def growth(replica: Replica) -> int:
        return shares[replica][replica.info.device] - replica.info.budget if replica.starts else 1

    for replica in sorted(shares, key=growth):
        await replica.set_budgets(shares[replica])


def _no_room(planned: Footprint, device: str, free: int) -> ServiceError:
    needs = f"{planned.name} takes {format_bytes(planned.footprint)} of the budget on {device}"
    session = f"a session of it {format_bytes(planned.session_bytes)}"
    spare = f"the other models and their connected sessions leave {format_bytes(max(free, 0))}"
    return ServiceError(Code.OVER_BUDGET, f"{needs}, and {session}; {spare} (see --memory-budget)")
