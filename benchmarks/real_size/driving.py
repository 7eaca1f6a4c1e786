"""A real worker in this process, sent the requests that a server would send."""

import itertools
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.real_size.counting import bytes_copied_by_this_thread
from worldsvc.adapters.lingbot_va.model import ONE_STEP
from worldsvc.ipc.jobs import AdvanceJob, EndJob, JobFinished, StartJob
from worldsvc.ipc.messages import Failure, Message
from worldsvc.ipc.sessions import OpenSession, RunStep, SetPrompt
from worldsvc.metadata import SessionMetadata
from worldsvc.protocol.description import Field
from worldsvc.protocol.videos import VideoParameters, resolve
from worldsvc.server.validation import validate
from worldsvc.settings import Settings
from worldsvc.testing.inputs import random_inputs
from worldsvc.worker import devices
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.scheduling.lane import Task
from worldsvc.worker.scheduling.scheduler import NO_LANE
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.worker import Worker

DEVICE = torch.device("cuda", 0)
_AMPLE_BYTES = 1 << 40


class Driver:
    def __init__(self, settings: Settings, folder: Path) -> None:
        dtype = devices.choose_dtype(settings.dtype, DEVICE)
        devices.prepare(DEVICE, dtype)
        adapters = find_adapters(settings.models, settings.option)
        self._replies: list[Message] = []
        self.most_copied_bytes = 0  # In one slice.
        self._numbers = itertools.count()
        self._sessions: dict[int, SessionMetadata] = {}
        self.description = adapters[0].describe()
        self._mode_name = next(iter(self.description.modes), "")
        self.worker = Worker(adapters, DEVICE, dtype, settings, folder, lambda _, reply: self._replies.append(reply))

    def admitted(self, prompt: str) -> int:
        """How many sessions the budget holds, if each is at its largest."""
        model = self.worker.models[self.description.name].model
        session_bytes = model.session_bytes(self._mode_name, {"prompt": prompt})
        return self.worker.info().budget // session_bytes

    def open(self, session: int, prompt: str) -> None:
        start = self.description.modes[self._mode_name].start
        required = {name: field for name, field in start.items() if field.required}
        metadata = SessionMetadata(
            id=str(session), owner="", model=self.description.name, mode=self._mode_name, created_at=0, seed=session
        )
        self._sessions[session] = metadata
        self._run([OpenSession(metadata, self._changed(session), _inputs(required, start, prompt))])

    def step(self, sessions: range, prompt: str, only_fills: bool = False) -> None:
        """All of them ask at once. A step that `only_fills` the window may leave out most of LingBot-VA's 75 passes."""
        fields = self.description.modes[self._mode_name].inputs
        given = {name: field for name, field in fields.items() if name != "executed"}
        inputs = _inputs(given, fields, prompt) | {"prompt": prompt, ONE_STEP: only_fills}
        self._run([RunStep(self._sessions[session], self._changed(session), inputs) for session in sessions])

    def move_out_and_back(self, session: int, to_host: bool) -> None:
        handlers = self.worker.sessions
        handlers.manager.budgets["cpu"] = handlers.store.budget = _AMPLE_BYTES
        record = handlers.manager.find(self._sessions[session].key, WorkerSession)
        self.worker.scheduler.add(NO_LANE, Task("mover", handlers.room.evict(record, to_host), pause=None))
        self._run([])
        assert record.tier == ("host" if to_host else "disk")
        self._run([SetPrompt(self._sessions[session], self._changed(session))])

    def generate(self, prompt: str, steps: int) -> None:
        """A clip of the default size and length."""
        offer = self.description.video
        assert offer is not None
        parameters = VideoParameters(prompt=prompt, num_inference_steps=steps)
        request = resolve(parameters, self.description.name, offer, 16, None)
        (report,) = self._run([StartJob("job", "job", request, images=[])])
        while not isinstance(report, JobFinished):
            (report,) = self._run([AdvanceJob("job")])
        self._run([EndJob("job")])

    def _changed(self, session: int) -> SessionMetadata:
        self._sessions[session] = self._sessions[session].model_copy(update={"change": str(next(self._numbers))})
        return self._sessions[session]

    def _run(self, requests: list[Message]) -> list[Message]:
        """It returns when the work that follows the replies is done too."""
        for request in requests:
            self.worker.accept(next(self._numbers), request)
        scheduler = self.worker.scheduler
        while scheduler.has_tasks:
            if delay := scheduler.delay():
                time.sleep(min(delay, 0.001))
            else:
                before = bytes_copied_by_this_thread()
                scheduler.run_slice()
                self.most_copied_bytes = max(self.most_copied_bytes, bytes_copied_by_this_thread() - before)
        replies = self._replies.copy()
        self._replies.clear()
        assert len(replies) == len(requests)
        for reply in replies:
            if isinstance(reply, Failure):
                raise reply.as_error()
        return replies


def _inputs(given: dict[str, Field], fields: dict[str, Field], prompt: str) -> dict[str, Any]:
    values = random_inputs(given, seed=0) | ({"prompt": prompt} if "prompt" in fields else {})
    return dict(validate(values, fields))
