"""Making a change to a session's state. New changes and replayed ones take the same way."""

from typing import Any

import torch

from worldsvc.engine.adapter import Model, Step, Timing
from worldsvc.engine.sessions.records import Change, freeze, thaw
from worldsvc.media.reduction import as_payload, prepare_for_transport
from worldsvc.protocol.errors import Code, ServiceError
from worldsvc.slices import Slices
from worldsvc.state import SessionStateManager

MARKS = "marks"


def apply(
    change: Change, model: Model, manager: SessionStateManager, timing: Timing, device: torch.device, reduce: bool
) -> Slices[dict[str, Any] | None]:
    """Returns a step's reply. A new step's `change` is given what was sampled."""
    facts = change.facts
    session = manager.get_or_create_session(facts.key)
    marks = session.get(MARKS, {})
    if change.op == "open":
        session.clear()
        yield from model.open(Step(facts.key, manager, facts.mode, timing), change.inputs, facts.seed)
    elif change.op == "mark":
        marks = marks | {change.mark: {name: item for name, item in session.copy_items().items() if name != MARKS}}
        session.put(MARKS, {name: marks[name] for name in facts.marks})
    elif change.op == "rewind":
        session.replace(marks[change.mark] | {MARKS: marks})
    elif change.op == "step":
        replaying = change.sampled is not None
        step = Step(
            facts.key, manager, facts.mode, timing, thaw(change.sampled, device) if replaying else {}, replaying
        )
        reply = dict((yield from model.step(step, change.inputs)))
        if "actions" in reply and not torch.tensor(reply["actions"]).isfinite().all():  # No robot may be sent these.
            raise ServiceError(Code.INTERNAL, "the model gave actions that are not finite; try another --dtype")
        timing.enter("transfer")
        if "frames" in reply:
            reply["frames"] = as_payload(prepare_for_transport(reply["frames"], reduce))
        change.sampled = freeze(step.sampled)
        return reply
    return None
