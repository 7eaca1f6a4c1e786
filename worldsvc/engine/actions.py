"""What a client can do with an open session.

A request's `token` makes it safe to send again: a request that has been carried out is answered, and not run twice.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.engine.engine import Engine
from worldsvc.engine.session import Result, Session
from worldsvc.engine.stepping import Step, advance, recall
from worldsvc.ipc.sessions import EncodeImage, ResetSession, Rewind, SetMark, SetPrompt
from worldsvc.metadata import Mark, SessionMetadata, session_key
from worldsvc.protocol.errors import Code, ServiceError, bad_input, brief

MAX_MARKS = 64
REMEMBERED_REQUESTS = 32  # Of each session's resets, rewinds, marks and prompts. Steps have their numbers instead.


async def step(engine: Engine, session: Session, asked: Step) -> Result:
    """`asked.input` is the step's number. With the number and the token of the last step, its result is given again."""
    async with session.turn:
        check_lockstep(session)
        metadata = session.metadata
        if metadata.repeatable and asked.input == metadata.steps - 1 and asked.token == metadata.token:
            return await recall(engine, session)
        if asked.input != metadata.steps:
            raise ServiceError(Code.OUT_OF_ORDER, f"the next step is {metadata.steps}; got {asked.input}", "step")
        if asked.robot_asked_at is not None:
            engine.time_budget.claim_for_robot(session, asked.robot_asked_at)
        return await advance(engine, session, asked)


def check_lockstep(session: Session) -> None:
    session.check_alive()
    if session.stream is not None:
        raise ServiceError(Code.STREAMING, "the session is streaming; send it inputs, or stop it first")


async def fork(engine: Engine, parent: Session, seeds: dict[str, int | None], transient: bool) -> list[Session]:
    """A child for each id in `seeds`, all from the same moment. If one cannot be made, none is left."""
    owner = parent.metadata.owner
    async with parent.turn:
        if new := [session_id for session_id in seeds if engine.registry.lookup(owner, session_id) is None]:
            engine.registry.check_room(owner, len(new))
        try:
            return [await engine.fork(parent, session_id, seed, transient) for session_id, seed in seeds.items()]
        except ServiceError:
            for session_id in new:
                if child := engine.registry.sessions.get(session_key(owner, session_id)):
                    await engine.close(child, "could not be forked")
            raise


async def encode(engine: Engine, session: Session, image: NDArray[Any]) -> NDArray[np.float32]:
    async with session.turn:
        encoded = await engine.call(session, EncodeImage(session.metadata, image))
    return encoded.latents


async def set_prompt(engine: Engine, session: Session, prompt: str, token: str | None) -> None:
    """On return, the session's next step is the first that uses it."""
    digest = _digest(token, "prompt", prompt)
    async with session.turn:
        session.check_alive()
        if not _was_applied(session, digest):
            after = _next_metadata(session, digest, prompt=prompt)
            await engine.call(session, SetPrompt(session.metadata, after))


async def reset(
    engine: Engine, session: Session, inputs: dict[str, Any], seed: int | None, prompt: str | None, token: str | None
) -> None:
    """Start over under the same id, without the marks. Whatever is not given stays as it was."""
    digest = _digest(token, "reset")
    given = {name: value for name, value in {"seed": seed, "prompt": prompt}.items() if value is not None}
    async with session.turn:
        session.check_alive()
        if not _was_applied(session, digest):
            after = _next_metadata(session, digest, epoch=session.metadata.epoch + 1, steps=0, marks={}, **given)
            await engine.call(session, ResetSession(session.metadata, after, inputs))


async def mark(engine: Engine, session: Session, name: str, keep: bool, token: str | None) -> None:
    """Remember the present under `name`, in the place of any earlier mark of that name. Without `keep`, remove it."""
    digest = _digest(token, "mark" if keep else "unmark", name)
    async with session.turn:
        session.check_alive()
        if _was_applied(session, digest):
            return
        before = session.metadata
        marks = {other: each for other, each in before.marks.items() if other != name}
        if keep:
            if len(marks) >= MAX_MARKS:
                raise bad_input("mark", f"a session has at most {MAX_MARKS} marks; use a name again, or remove one")
            marks[name] = Mark(steps=before.steps, prompt=before.prompt)
        # The last step can still be asked for again.
        after = _next_metadata(session, digest, marks=marks, token=before.token, repeatable=before.repeatable)
        await engine.call(session, SetMark(before, after, name))


async def rewind(engine: Engine, session: Session, name: str, token: str | None) -> None:
    """Go back to a mark. All marks stay, so the future that is left can be returned to as well."""
    digest = _digest(token, "rewind", name)
    async with session.turn:
        session.check_alive()
        if _was_applied(session, digest):
            return
        before = session.metadata
        if name not in before.marks:
            known = ", ".join(map(brief, before.marks)) or "none"
            raise ServiceError(Code.UNKNOWN_MARK, f"there is no mark {brief(name)}; the marks are {known}", "mark")
        target = before.marks[name]
        after = _next_metadata(session, digest, epoch=before.epoch + 1, steps=target.steps, prompt=target.prompt)
        await engine.call(session, Rewind(before, after, name))


def _digest(token: str | None, *request: str) -> str | None:
    """Short, because each record of the journal lists the recent ones."""
    return None if token is None else hashlib.sha256(repr((token, *request)).encode()).hexdigest()[:16]


def _was_applied(session: Session, digest: str | None) -> bool:
    return digest in session.metadata.recent_requests


def _next_metadata(session: Session, digest: str | None, **updates: Any) -> SessionMetadata:
    """It remembers the request, so that the same one is not applied again."""
    recent = session.metadata.recent_requests
    if digest is not None:
        recent = (*recent, digest)[-REMEMBERED_REQUESTS:]
    return session.next_metadata(recent_requests=recent, **updates)
