"""Loading and unloading a model.

A model that is loaded gets a worker of its own on each slot. So its minutes of loading, and any crash, stall no other.
"""

import asyncio
import logging
from functools import partial

from worldsvc.engine.changes.budgets import Budgets, Demand, SlotBudgets, demand_of, divide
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
    """It makes one change at a time."""

    def __init__(self, engine: Engine, jobs: JobQueue) -> None:
        self._engine = engine
        self._pool = engine.pool
        self._jobs = jobs
        self._waiting = WaitingSessions(engine)
        self._changing = asyncio.Lock()
        # The location of a load in progress, and the start of its workers.
        self._loading: tuple[str, asyncio.Future[list[None]]] | None = None
        self._slots: dict[int, SlotBudgets] = {}

    async def load(self, location: str, options: dict[str, str]) -> Description:
        """If it fails, all is as it was."""
        async with self._changing:
            await self._begin()
            budgets_before = {replica: replica.info.budgets for replica in self._pool.replicas}
            pinned_before = set(self._pool.pins.locations())
            newcomers = [self._pool.new_replica(slot, location, options) for slot in self._slots]
            try:
                await self._start(location, newcomers)
            except BaseException:
                await asyncio.gather(*map(self._engine.placement.retire, newcomers))
                await asyncio.gather(*(replica.set_budgets(each) for replica, each in budgets_before.items()))
                for pin in set(self._pool.pins.locations()) - pinned_before:
                    self._pool.pins.remove(pin)
                raise
            self._pool.replicas += newcomers
            (model,) = newcomers[0].models
            resumed = await self._waiting.resume(model, newcomers)
            await self._divide_again()
            self._pool.offer(model)
            log.info("loaded %s; %d stored sessions go on", model.name, resumed, extra={"model": model.name})
            return model

    async def unload(self, name: str) -> int:
        """Returns how many sessions wait for it on disk. Given the location of a load in progress, it cancels that."""
        if self._loading is not None and name == self._loading[0] and not self._pool.has(name):
            self._loading[1].cancel()
            async with self._changing:
                return 0
        async with self._changing:
            await self._begin()
            model = await self._engine.model(name)
            replicas = [replica for replica in self._pool.replicas if replica.serves(name)]
            self._check_can_unload(model, replicas)
            location = replicas[0].location_of(name)
            await self._jobs.drain(name)
            self._pool.withdraw(model)
            waiting = await self._waiting.suspend(model)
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

    async def _start(self, location: str, newcomers: list[Replica]) -> None:
        starts = [asyncio.create_task(self._pool.start(each, partial(self._make_room, each))) for each in newcomers]
        starting = asyncio.gather(*starts)
        self._loading = location, starting
        try:
            await asyncio.wait([starting])
            starting.result()
        except asyncio.CancelledError as error:
            if not starting.done():  # This task was cancelled, and not the load.
                raise
            raise ServiceError(Code.CANCELLED, f"the load of {location} was cancelled") from error
        except StartupError as error:
            raise bad_input("model", str(error)) from error
        finally:
            self._loading = None
            for start in starts:
                start.cancel()

    async def _make_room(self, newcomer: Replica, worker: WorkerProcess) -> None:
        """Plan the new model, and take its share from the slot's other workers, before it reads any weights."""
        slot = self._slots[newcomer.slot]
        demands = await self._demands(newcomer.slot)
        footprints = sum(replica.info.footprint for replica in demands)
        needed = sum(demand.minimum[slot.device] for demand in demands.values())
        planned = await worker.measure(newcomer.config, slot.room(footprints) - needed)
        if self._pool.has(planned.name):
            raise StartupError(f"a model named {planned.name} is loaded already; unload it first")
        total = slot.total(footprints + planned.footprint)
        if slot.room(footprints) < planned.footprint or total[slot.device] < needed + planned.session_bytes:
            raise _no_room(planned, slot.device, slot.total(footprints)[slot.device] - needed)
        newcomer.use_offload(planned.offload)
        demands[newcomer] = Demand({slot.device: planned.session_bytes}, planned.footprint + planned.session_bytes)
        await _assign(divide(total, demands))

    async def _divide_again(self) -> None:
        for number, slot in self._slots.items():
            demands = await self._demands(number)
            total = slot.total(sum(replica.info.footprint for replica in demands))
            total["disk"] = max(total["disk"] - await self._engine.placement.retired_bytes(number), 0)
            await _assign(divide(total, demands))

    async def _demands(self, slot: int) -> dict[Replica, Demand]:
        replicas = [replica for replica in self._pool.replicas if replica.slot == slot]
        return {replica: await demand_of(replica, self._engine.registry) for replica in replicas}

    def _check_can_unload(self, model: Description, replicas: list[Replica]) -> None:
        settings = self._engine.settings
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
