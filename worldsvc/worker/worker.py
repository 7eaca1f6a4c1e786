"""The work of one device: it turns requests into tasks, and their results and failures into replies."""

import gc
import itertools
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import torch

from worldsvc.ipc import jobs, sessions
from worldsvc.ipc.messages import Done, Failure, Message, SetBudgets, UnloadModel, UnusableFile, WorkerInfo, WorkerStats
from worldsvc.ipc.sharing import ALONE, Sharing
from worldsvc.protocol.errors import Code
from worldsvc.sdk.adapter import Adapter
from worldsvc.settings import Settings
from worldsvc.slices import Slices, Turn, in_one_slice
from worldsvc.timing import Timing
from worldsvc.worker import devices
from worldsvc.worker.jobs.handlers import JobHandlers, RunningJob
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.models.footprint import footprint
from worldsvc.worker.models.startup import start_models
from worldsvc.worker.replies import Replier, Subject
from worldsvc.worker.retries import OutOfMemoryRetries
from worldsvc.worker.scheduling.cuda_clock import CudaClock
from worldsvc.worker.scheduling.lane import Task
from worldsvc.worker.scheduling.scheduler import JOBS, NO_LANE, CancelledError, Scheduler
from worldsvc.worker.sessions.handlers import SessionHandlers
from worldsvc.worker.sessions.overlap import Overlap
from worldsvc.worker.sessions.records import UnusableSession, WorkerSession
from worldsvc.worker.sessions.rollouts import PendingRollout
from worldsvc.worker.sessions.second_work import RoomForSecondWork
from worldsvc.worker.sessions.steps import PendingStep
from worldsvc.worker.stats import MemoryReporter

if TYPE_CHECKING:
    from worldsvc.worker.parallel.networks import SplitNetworks

_Request = TypeVar("_Request", bound=sessions.SessionRequest[Any])

_Handler: TypeAlias = Callable[[_Request, Timing], Slices[Message]]

_BATCH_FOR_A_THREAD = 4
_CLOSED = "the session was closed in mid-step"
_UNCHANGED = "; the session is as it was"


class Worker:
    """It takes requests with `accept`, and answers each through `send` as `scheduler` runs their slices."""

    def __init__(
        self,
        adapters: list[Adapter],
        device: torch.device,
        dtype: torch.dtype,
        settings: Settings,
        folder: Path,
        send: Callable[[int, Message], None],
        sharing: Sharing = ALONE,
        split: "SplitNetworks | None" = None,
        serves: bool = True,
        budgets: dict[str, int] | None = None,
    ) -> None:
        self.device = device
        self._send = send
        self._split = split
        self._task_numbers = itertools.count()
        self._reduces_on_device = settings.device_reduction
        self._pending_steps: WeakValueDictionary[str, PendingStep] = WeakValueDictionary()  # By session.
        self._pending_rollouts: WeakValueDictionary[str, PendingRollout] = WeakValueDictionary()
        self._max_batch = 1 if split else settings.max_batch  # Parts of blocks cannot be joined.
        self._threads = torch.get_num_threads()
        self._ready = start_models(
            adapters, device, dtype, settings, folder, sharing, None if split is None else split.add, serves, budgets
        )
        self.models = self._ready.models
        self._options = {
            name: list(each.Options.model_fields) for name, each in zip(self.models, adapters, strict=True)
        }
        # A group gains nothing from a loan to its leader alone, and cannot try a failed pass again.
        self._lender = Lender(self._ready.workspace, 0 if split else self._ready.lendable_bytes)
        divide = None if split is None else split.divide
        budgets = self._ready.budgets
        self.sessions = SessionHandlers(
            self.models, device, budgets, settings, folder, self._lender, self._spawn, divide
        )
        self.scheduler = Scheduler(
            max_batch=self._max_batch,
            device_clock=CudaClock() if device.type == "cuda" else None,
            models=sum(bool(each.description.modes) for each in self.models.values()),
            room=RoomForSecondWork("overtaking", self._ready, self.sessions.room),
        )
        self._overlap = None
        if settings.decode_on is not None:
            room = RoomForSecondWork("decoding", self._ready, self.sessions.room)
            self._overlap = Overlap(device, self._ready.second_device, room)
        self._retries = OutOfMemoryRetries(device, self.sessions.room, self._lender)
        self._jobs = JobHandlers(self._ready, device, settings, self.sessions.room, self._retries, self._lender)
        self._replier = Replier(send, self.sessions.tiers)
        self._memory = MemoryReporter(device, self._ready, self.sessions)

    def accept(self, call: int, request: Message) -> None:
        try:
            self._handle(call, request)
        except Exception as error:  # One request must not end the other sessions.
            self._replier.fail(call, error, Subject(type(request).__name__))

    def info(self) -> WorkerInfo:
        manager = self.sessions.manager
        session_bytes = {
            name: max((loaded.model.session_bytes(mode, {}) for mode in loaded.description.modes), default=0)
            for name, loaded in self.models.items()
        }
        unusable = manager.records(UnusableSession)
        return WorkerInfo(
            device=str(self.device),
            budget=manager.budgets[str(self.device)],
            models=[loaded.description for loaded in self.models.values()],
            session_bytes=session_bytes,
            sessions=[session.metadata for session in manager.records(WorkerSession)],
            unusable=[
                UnusableFile(each.key, Failure.of(each.error), each.metadata, each.fingerprint) for each in unusable
            ],
            step_costs={name: needs.costs for name, needs in self._ready.needs.items()},
            fingerprints={name: loaded.fingerprint for name, loaded in self.models.items()},
            options=self._options,
            budgets=self._ready.budgets,
            is_budget_given=self._ready.is_budget_given,
            unbudgeted_bytes=self._ready.unbudgeted_bytes,
            footprint=footprint(self._ready.resident_bytes, self.device),
        )

    def stats(self, deadline: float = 0) -> WorkerStats:
        """Any thread may ask. Until `deadline` it waits for the work that follows replies which are already sent."""
        self._replier.wait_for_follow_ups(deadline)
        if freed := self.sessions.background.freed:
            futures.wait([freed], deadline - time.monotonic())
        return replace(
            self._memory.report(),
            queued=self.scheduler.live_tasks,
            moves=dict(self.sessions.tiers.moves),
            out_of_memory_errors=self._retries.errors,
        )

    def tidy_up(self) -> None:
        """There has been no work for a while."""
        self.sessions.files.tidy_soon()
        devices.release_memory(self.device)
        if self._split is not None:
            self._split.group.command("rest", lambda _: None)  # It tells the followers what they may let go of.

    def _handle(self, call: int, request: Message) -> None:
        handlers = self.sessions
        match request:
            case sessions.RunStep():
                self._queue_step(call, request)
            case sessions.ReplaceInput():
                if pending := self._pending_steps.get(request.key):
                    pending.offer(request.newer)
                self._send(call, Done())
            case sessions.RunRollout():
                self._queue_rollout(call, request)
            case sessions.CancelRollout():
                if rollout := self._pending_rollouts.get(request.key):
                    rollout.is_cancelled = True
                self._send(call, Done())
            case sessions.EncodeImage():
                self._queue_for_session(call, request, handlers.encode)
            case sessions.Reseed():
                self._queue_for_session(call, request, handlers.reseed)
            case sessions.OpenSession():
                self._queue_for_session(call, request, handlers.open)
            case sessions.ResetSession():
                self._queue_for_session(call, request, handlers.reset)
            case sessions.SetPrompt():
                self._queue_for_session(call, request, handlers.set_prompt)
            case sessions.SetMark():
                self._queue_for_session(call, request, handlers.set_mark)
            case sessions.Rewind():
                self._queue_for_session(call, request, handlers.rewind)
            case sessions.RecallStep():
                self._queue_for_session(call, request, handlers.recall)
            case sessions.ForkSession():
                self._queue_for_session(call, request, handlers.fork)
            case sessions.ExportSession():
                self._queue_for_session(call, request, handlers.export)
            case sessions.ImportSession():
                self._queue_for_session(call, request, handlers.import_)
            case sessions.ReleaseSession():
                self._queue_for_session(call, request, handlers.release)
            case sessions.AdoptSession():
                self._queue_for_session(call, request, handlers.adopt)
            case sessions.CloseSession():
                self.scheduler.cancel(request.key, CancelledError(Code.UNKNOWN_SESSION, _CLOSED))
                self._add_without_turn(self._replier.answer(call, handlers.close(request), Subject("closing")))
            case sessions.Disconnect():
                self._send(call, handlers.disconnect(request))
            case jobs.StartJob():
                self._queue_for_job(call, self._jobs.start(request))
            case jobs.AdvanceJob():
                self._queue_for_job(call, self._jobs.running[request.key])
            case jobs.EndJob():
                self.scheduler.cancel(request.key, CancelledError(Code.UNKNOWN_JOB, "the job was cancelled"))
                self._send(call, self._jobs.end(request.key))
            case jobs.CheckLoras():
                checking = in_one_slice(partial(self._jobs.check_loras, request))
                work = self._replier.answer(call, checking, Subject("checking a LoRA"))
                self.scheduler.add(JOBS, self._task(request.model, "loras", work, Timing(), Turn.TAKE))
            case SetBudgets():
                work = self._replier.answer(call, self._set_budgets(request.budgets), Subject("a change of budgets"))
                self._add_without_turn(work)
            case UnloadModel():
                self._unload(request.name)
                self._send(call, self.info())
            case _:
                raise TypeError(f"a worker has no handler for {type(request).__name__}")

    def _set_budgets(self, budgets: dict[str, int]) -> Slices[WorkerInfo]:
        self._ready.budgets = budgets
        self._ready.unbudgeted_bytes = 0  # Another worker may have them now.
        if self.device.type == "cuda" and self._split is None:
            self._lender.resize(budgets[str(self.device)])
        yield from self.sessions.set_budgets(budgets)
        devices.release_device_memory(self.device)
        return self.info()

    def _unload(self, name: str) -> None:
        self.sessions.suspend_sessions_of(self.models[name])
        self._ready.remove(name)
        gc.unfreeze()  # Its modules refer to each other, and were frozen with all else that loading left.
        gc.collect()
        gc.freeze()
        devices.release_device_memory(self.device)

    def _queue_step(self, call: int, request: sessions.RunStep) -> None:
        pending = PendingStep(request, partial(self._replier.tell, call), self._reduces_on_device, self._overlap)
        self._pending_steps[request.session.key] = pending
        task = self._session_task(call, request, partial(self.sessions.step, pending=pending))
        task.is_paced = request.is_streamed and request.deadline is not None
        self.scheduler.add(request.session.model, task)

    def _queue_rollout(self, call: int, request: sessions.RunRollout) -> None:
        rollout = PendingRollout(request)
        together = min(len(request.plans), self._max_batch)
        self._pending_rollouts[request.session.key] = rollout
        task = self._session_task(call, request, partial(self.sessions.roll_out, rollout=rollout))
        task.before_slice = lambda _: self._use_threads(request.session.model, together)
        self.scheduler.add(request.session.model, task)

    def _queue_for_session(self, call: int, request: _Request, handler: _Handler[_Request]) -> None:
        self.scheduler.add(request.session.model, self._session_task(call, request, handler))

    def _session_task(self, call: int, request: _Request, handler: _Handler[_Request]) -> Task:
        """It begins without a turn, and its handler says when it needs the device."""
        session = request.session
        key = session.key
        what = f"session {session.id!r}"
        if self.device.type == "cuda":
            records = self.sessions.manager.records(WorkerSession)
            self.scheduler.has_impatient_sessions = any(each.is_impatient for each in records)
        timing = Timing()
        retrying = partial(self._retries.run, what=what, may_move=lambda other: other.key != key)
        handling = retrying(partial(handler, request, timing), timing=timing)
        follow_up = None
        if isinstance(request, sessions.ChangeRequest):
            follow_up = retrying(partial(self.sessions.finalize, session, timing), timing=timing)
        subject = Subject(f"a step of {what}", after_a_bug=_UNCHANGED, after_out_of_memory=_UNCHANGED)
        work = self._replier.answer(call, handling, subject, follow_up)
        task = self._task(session.model, key, work, timing, pause=None)
        if isinstance(request, sessions.RunStep | sessions.RecallStep) and request.deadline is not None:
            task.deadline = self.scheduler.now() + request.deadline.seconds
            task.is_promised = request.deadline.is_promised
        return task

    def _queue_for_job(self, call: int, job: RunningJob) -> None:
        start = job.start
        subject = Subject(f"job {start.name!r}", after_out_of_memory="; ask for a smaller or shorter result")
        work = self._replier.answer(call, self._jobs.advance(job), subject)
        self.scheduler.add(JOBS, self._task(start.request.model, start.key, work, job.timing, Turn.TAKE))

    def _task(self, model: str, key: str, work: Slices[None], timing: Timing, pause: Turn | None) -> Task:
        run_batch = partial(self._retries.run, what="a batch", may_move=lambda _: True, timing=Timing())
        return Task(key, work, timing, partial(self._use_threads, model), run_batch, pause)

    def _use_threads(self, model: str, together: int) -> None:
        """A model's limit is for one session's operations. Those of several together are larger."""
        limit = self.models[model].model.cpu_threads or self._threads
        devices.use_threads(min(limit * max(together // _BATCH_FOR_A_THREAD, 1), self._threads))

    def _spawn(self, work: Slices[None], is_brief: bool) -> None:
        self._add_without_turn(self._replier.unasked(work, is_brief))

    def _add_without_turn(self, work: Slices[None]) -> None:
        self.scheduler.add(NO_LANE, Task(f"task-{next(self._task_numbers)}", work, pause=None))
