"""Answering each request exactly once, whatever becomes of its work."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from worldsvc.ipc.messages import Failure, Interim, Message
from worldsvc.media.out_of_memory import exhausted_device, is_out_of_memory
from worldsvc.protocol.errors import Code, ServiceError, one_line
from worldsvc.slices import Slices
from worldsvc.worker import devices
from worldsvc.worker.memory.failures import clear_frames
from worldsvc.worker.sessions.tiers import Tiers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    """How to speak of a piece of work if it fails."""

    name: str  # For the log.
    after_a_bug: str = ""  # These end the client's message.
    after_out_of_memory: str = ""


class Replier:
    def __init__(self, send: Callable[[int, Message], None], tiers: Tiers) -> None:
        self._send = send
        self._tiers = tiers
        self._unfinished: set[threading.Event] = set()  # One for each task that has replied and still runs.

    def answer(
        self, call: int, work: Slices[Message], subject: Subject, follow_up: Slices[None] | None = None
    ) -> Slices[None]:
        """A task that runs `work` and sends its reply or its failure. After a reply it runs `follow_up`."""
        task = self._answer(call, work, subject, follow_up)
        next(task)  # Up to its first `yield`, so that it answers even if it is cancelled before its turn.
        return task

    def unasked(self, work: Slices[None], is_brief: bool) -> Slices[None]:
        """A task that no request waits for. If it is brief, `/stats` waits for it as for a follow-up."""
        finished = threading.Event()
        if is_brief:
            self._unfinished.add(finished)
        return self._unasked(work, finished)

    def tell(self, call: int, news: Interim) -> None:
        with contextlib.suppress(ConnectionError):  # The server is gone.
            self._send(call, news)

    def fail(self, call: int, error: Exception, subject: Subject) -> None:
        """Answer a request that failed before it had a task."""
        self._send_or_fail(call, self._describe(error, subject), subject)

    def wait_for_follow_ups(self, deadline: float) -> None:
        """For another thread. It waits only for tasks that have replied by now."""
        for finished in self._unfinished.copy():
            finished.wait(deadline - time.monotonic())

    def _answer(
        self, call: int, work: Slices[Message], subject: Subject, follow_up: Slices[None] | None
    ) -> Slices[None]:
        try:
            yield
            reply = yield from work
        except GeneratorExit:
            self._send_or_fail(call, Failure(Code.UNAVAILABLE, "the work was cancelled"), subject)
            raise
        except Exception as error:  # One failure must not end the other sessions.
            reply = self._describe(error, subject)
            follow_up = None
            clear_frames(error)
        finished = threading.Event()
        self._unfinished.add(finished)
        try:
            self._send_or_fail(call, reply, subject)
            del reply  # It may hold frames.
            if follow_up is not None:
                yield from self._follow_up(follow_up)
        finally:
            self._tiers.return_freed_memory()
            self._unfinished.remove(finished)
            finished.set()

    def _unasked(self, work: Slices[None], finished: threading.Event) -> Slices[None]:
        try:
            yield from self._follow_up(work)
        finally:
            self._unfinished.discard(finished)
            finished.set()

    def _send_or_fail(self, call: int, reply: Message, subject: Subject) -> None:
        try:
            self._send(call, reply)
        except ConnectionError:
            pass  # The server is gone, and the listening thread is about to end the process.
        except Exception as error:
            log.error("the result of %s cannot be sent", subject.name, exc_info=error)
            self._send(call, Failure(Code.INTERNAL, f"the model's result cannot be sent: {one_line(error)}"))
            clear_frames(error)

    def _follow_up(self, work: Slices[None]) -> Slices[None]:
        try:
            yield from work
        except Exception as error:  # The session was closed, or else its next step does this work and reports it.
            level = logging.DEBUG if isinstance(error, ServiceError) else logging.WARNING
            log.log(level, "the work after a reply failed: %r", error)
            clear_frames(error)
            devices.wait(self._tiers.device)

    def _describe(self, error: Exception, subject: Subject) -> Failure:
        """What the client is told. The traceback goes to the log."""
        if isinstance(error, ServiceError):
            return Failure.of(error)
        log.error("%s failed", subject.name, exc_info=error)
        device = self._tiers.device
        devices.wait(device)  # After a CUDA fault this raises. That ends the process, and the server replaces it.
        if is_out_of_memory(error):
            problem = f"{exhausted_device(error, device)} ran out of memory, even with idle sessions moved out"
            return Failure(Code.OUT_OF_MEMORY, problem + subject.after_out_of_memory)
        return Failure(Code.INTERNAL, f"the model failed ({type(error).__name__}){subject.after_a_bug}")
