"""The work of one device: its models, its sessions, and the operations on them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from worldsvc.diffusion.loading import tensors_of
from worldsvc.diffusion.workspace import Workspace
from worldsvc.engine import devices
from worldsvc.engine.adapter import Adapter, Model, Step
from worldsvc.engine.channel import Message
from worldsvc.engine.scheduler import Scheduler, Task
from worldsvc.engine.timing import Timing
from worldsvc.protocol.errors import Code, ServiceError, StartupError
from worldsvc.slices import Slices
from worldsvc.state import SessionStateManager, device_bytes
from worldsvc.state.ledger import Ledger

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Use:
    model: str
    mode: str


class Worker:
    """Takes requests with `accept`, and answers each through `reply` as `scheduler` runs their slices."""

    def __init__(
        self, adapters: list[Adapter], device: torch.device, dtype: torch.dtype, reply: Callable[[Message], None]
    ) -> None:
        self.device, self.scheduler, self._reply = device, Scheduler(), reply
        self.manager, self.ledger, self._workspace = SessionStateManager(), Ledger(), Workspace()
        self.descriptions = [adapter.describe() for adapter in adapters]
        names = [description.name for description in self.descriptions]
        if len(set(names)) < len(names):
            raise StartupError(f"two models have the same name: {', '.join(names)}")
        self._models: dict[str, Model] = {
            name: adapter.load(device, dtype, self._workspace) for name, adapter in zip(names, adapters, strict=True)
        }
        self._weight_bytes = sum(device_bytes([tensors_of(each.networks) for each in self._models.values()]).values())
        self._constant_bytes = sum(device_bytes([each.constants for each in self._models.values()]).values())
        self._uses: dict[str, _Use] = {}
        self._threads = torch.get_num_threads()

    def accept(self, request: Message) -> None:
        session_id = request["session"]
        if request["op"] == "close":
            self.scheduler.cancel(session_id, ServiceError(Code.UNKNOWN_SESSION, "the session was closed in mid-step"))
            self._drop(session_id)
            self._reply({"call": request["call"]})
            return
        if request["op"] == "open":
            self._uses[session_id] = _Use(request["model"], request["mode"])
        timing = Timing()
        work = self._answer(request, timing)
        next(work)
        name = self._uses[session_id].model
        threads = min(self._models[name].cpu_threads or self._threads, self._threads)
        self.scheduler.add(name, Task(session_id, work, timing, partial(devices.use_threads, threads)))

    def stats(self) -> Message:
        """Safe to call from another thread. A step in progress is not in it yet."""
        totals, sessions = self.ledger.report()
        device = {
            "weights": self._weight_bytes,
            "workspace": self._workspace.nbytes + self._constant_bytes,
            "capacity": devices.capacity(self.device),
            **devices.usage(self.device),
        }
        return {"totals": totals, "sessions": sessions, "device": device}

    def _answer(self, request: Message, timing: Timing) -> Slices[None]:
        session_id = request["session"]
        try:
            yield  # `accept` runs up to here, so that a task cancelled while it waits is still answered.
            use = self._uses[session_id]
            model, step = self._models[use.model], Step(session_id, self.manager, use.mode, timing)
            session = self.manager.get_or_create_session(session_id)
            outputs = None
            with session.transaction():
                if request["op"] == "open":
                    session.clear()
                    yield from model.open(step, request["inputs"], request["seed"])
                else:
                    outputs = yield from model.step(step, request["inputs"])
            self.ledger.record(session_id, session)
            answer = {"outputs": outputs, "timing": timing.report()}
        except Exception as error:  # One session's failure must not end the others.
            answer = {"error": _public(error, session_id).as_map()}
        self._reply({"call": request["call"], **answer})

    def _drop(self, session_id: str) -> None:
        self._uses.pop(session_id, None)
        self.manager.drop_session(session_id)
        self.ledger.forget(session_id)


def _public(error: Exception, session_id: str) -> ServiceError:
    """What the client is told. The traceback goes to the log, and is then let go with the tensors that it holds."""
    if isinstance(error, ServiceError):
        return error.with_traceback(None)
    log.error("session %r: the operation failed", session_id, exc_info=error)
    if devices.is_out_of_memory(error):
        return ServiceError(Code.OUT_OF_MEMORY, "the device ran out of memory; the session is as it was")
    return ServiceError(Code.INTERNAL, f"the model failed ({type(error).__name__}); the session is as it was")
