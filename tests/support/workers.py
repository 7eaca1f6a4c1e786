"""A worker in the test's own process. The test runs its slices, and sees every tensor that it keeps alive."""

import contextlib
import gc
import itertools
import logging
import math
import sys
import time

import numpy as np
import torch

from tests.support.servers import PLUGIN
from worldsvc.adapters.rollout.model import RolloutModel
from worldsvc.diffusion.transformer.workspace import Workspace
from worldsvc.diffusion.weights.loading import tensors_of
from worldsvc.ipc.jobs import AdvanceJob, EndJob, JobFinished, StartJob
from worldsvc.ipc.messages import Failure
from worldsvc.ipc.sessions import CloseSession, Disconnect, ForkSession, OpenSession, RunStep, SetMark
from worldsvc.metadata import Mark, SessionMetadata
from worldsvc.protocol import images, videos
from worldsvc.settings import Settings
from worldsvc.slices import finish
from worldsvc.state.accounting import spans
from worldsvc.worker.memory.lending import Lender
from worldsvc.worker.models.discovery import find_adapters
from worldsvc.worker.sessions.handlers import SessionHandlers
from worldsvc.worker.sessions.records import WorkerSession
from worldsvc.worker.worker import Worker

sys.path.append(str(PLUGIN))

BALLAST = PLUGIN / "ballast_model"


class LocalWorker:
    """Its methods send what the server would. Those that begin with `send` do not wait for the answer."""

    def __init__(self, folder, *models, device="cpu", options=(), **settings):
        folder.mkdir(exist_ok=True)
        self.device = torch.device(device)
        self.replies = {}
        self.metadata = {}  # By id, as it is once all requests that were sent have succeeded.
        self._before = {}  # By call: the metadata that holds again if it fails.
        self._calls = itertools.count()
        adapters = find_adapters(
            [str(each) for each in models], {name: str(each) for name, each in dict(options).items()}
        )
        settings = Settings(compile=False, **settings)
        self.worker = Worker(adapters, self.device, torch.float32, settings, folder, self._note)
        self.name, self.loaded = next(iter(self.worker.models.items()))
        self.manager = self.worker.sessions.manager
        self.mover = self.worker.sessions.tiers

    def run(self, until=lambda: False):
        """Until there are no tasks, or `until` holds."""
        scheduler = self.worker.scheduler
        stalled_at = time.monotonic()
        while not until() and scheduler.has_tasks:
            if scheduler.delay() < math.inf:
                scheduler.run_slice()
                stalled_at = time.monotonic()
            else:
                assert time.monotonic() < stalled_at + 60, "every task waits"
                time.sleep(0.0005)

    def answer(self, call):
        self.run()
        return self.replies.pop(call)

    def send(self, request):
        call = next(self._calls)
        self.worker.accept(call, request)
        return call

    def ask(self, request):
        return succeeded(self.answer(self.send(request)))

    def send_change(self, session, kind, updates=(), **arguments):
        before = self.metadata[session]
        after = before.model_copy(update={"change": str(next(self._calls)), **dict(updates)})
        self.metadata[session] = after
        call = self.send(kind(before, after, **arguments))
        self._before[call] = before
        return call

    def send_open(self, session, mode=None, model=None, **inputs):
        description = self.worker.models[model or self.name].description
        mode = mode or next(iter(description.modes))
        self.metadata[session] = SessionMetadata(id=session, owner="", model=description.name, mode=mode, created_at=0)
        start = description.modes[mode].start
        pictures = {name: np.zeros(field.shape, np.uint8) for name, field in start.items() if field.required}
        return self.send_change(session, OpenSession, inputs=pictures | inputs)

    def send_step(self, session, prompt="", **inputs):
        metadata = self.metadata[session]
        blank = self.worker.models[metadata.model].blank_inputs(metadata.mode, prompt)
        return self.send_change(session, RunStep, inputs=blank | inputs)

    def send_job(self, request):
        video = self.worker.models[request.model].description.video
        needs_image = request.kind == "video" and video.image == "required"
        images = [np.zeros((32, 48, 3), np.uint8)] if needs_image else []
        return self.send(StartJob("job", "job", request, images))

    def open(self, session, **arguments):
        succeeded(self.answer(self.send_open(session, **arguments)))

    def step(self, session, **arguments):
        return succeeded(self.answer(self.send_step(session, **arguments))).outputs

    def change(self, session, kind, updates=(), **arguments):
        succeeded(self.answer(self.send_change(session, kind, updates, **arguments)))

    def mark(self, session, name):
        self.change(session, SetMark, {"marks": {name: Mark(steps=0, prompt="")}}, mark=name)

    def fork(self, parent, child):
        self.metadata[child] = self.metadata[parent].model_copy(update={"id": child})
        self.ask(ForkSession(self.metadata[parent], self.metadata[child]))

    def close(self, session):
        """It runs no slice. The answer comes with the next run, once the files are deleted."""
        self.send(CloseSession(self.metadata[session].key))

    def disconnect(self, *sessions):
        for session in sessions:
            self.replies.pop(self.send(Disconnect(self.metadata[session].key)))

    def end_job(self):
        self.replies.pop(self.send(EndJob("job")))

    def job_request(self, prompt="a cat"):
        """For a small picture or a short clip."""
        description = self.loaded.description
        offer = description.video or description.image
        asked = {"prompt": prompt, "seed": 1}
        if "num_inference_steps" in offer.sampling:
            asked |= {"num_inference_steps": 3, "size": "32x32"}
        if description.video is None:
            return images.resolve(images.ImageParameters(**asked), self.name, offer, [])
        parameters = videos.VideoParameters(num_frames=13, **asked)
        return videos.resolve(parameters, self.name, offer, description.fps, None)

    def job(self, request):
        """Its reports, up to its end or its error. It is left open."""
        call = self.send_job(request)
        while True:
            self.run(until=lambda: call in self.replies)  # noqa: B023
            yield (report := self.replies.pop(call))
            if isinstance(report, JobFinished | Failure):
                return
            call = self.send(AdvanceJob("job"))

    def record(self, session):
        return self.manager.find(self.metadata[session].key, WorkerSession)

    def move(self, session, to):
        finish(self.worker.sessions.room.evict(self.record(session), to_host=to == "host"))

    def snapshot(self, session):
        finish(self.worker.sessions.snapshots.write(self.record(session)))

    def tiers(self):
        return {each.metadata.id: each.tier for each in self.manager.records(WorkerSession)}

    def stats(self):
        """Of its device."""
        return self.worker.stats().devices[str(self.device)]

    def strays(self):
        """The shapes of the tensors, made under `collector_off`, that are alive though nothing accounts for them."""
        ready = self.worker._ready
        models = [[*tensors_of(each.model.networks), each.model.constants] for each in ready.models.values()]
        sessions = [[each.state, each.last_outputs] for each in self.manager.records(WorkerSession)]
        known = spans([models, ready.workspace, sessions, self._noise_drawn_ahead()])
        alive = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        return [tuple(each.shape) for each in alive if spans(each) - known]

    def _noise_drawn_ahead(self):
        """For the sessions that are in memory. The thread that draws it has nothing else in hand afterwards."""
        if not isinstance(model := self.loaded.model, RolloutModel):
            return []
        noise = model._noise
        noise._drawer.submit(int).result()
        states = [each.state for each in self.manager.records(WorkerSession) if each.tier != "disk"]
        return [noise._ahead[state][1].result() for state in states if state in noise._ahead]

    def _note(self, call, reply):
        self.replies[call] = reply
        before = self._before.pop(call, None)
        if before is not None and failed(reply):
            self.metadata[before.id] = before


def session_handlers(loaded, folder, budget=1 << 30, **settings):
    """The part of a worker on the CPU that holds sessions. It starts at once, since the model is loaded already."""
    models = {loaded.description.name: loaded}
    budgets = {"cpu": budget, "disk": 1 << 30}
    lender = Lender(Workspace(), 0)
    return SessionHandlers(
        models, torch.device("cpu"), budgets, Settings(**settings), folder, lender, lambda work, _: finish(work)
    )


@contextlib.contextmanager
def room_on_the_card(nbytes):
    """An allocation that takes the card more than so many bytes beyond what it holds now fails."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def failed(reply):
    return isinstance(reply, Failure)


def succeeded(reply):
    assert not failed(reply), reply
    return reply


@contextlib.contextmanager
def collector_off():
    """What exists already is frozen, so that `gc.get_objects` lists only what is made in the block."""
    gc.disable()
    gc.freeze()
    logging.disable()  # pytest keeps each record, with its traceback.
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        gc.unfreeze()
        gc.enable()
