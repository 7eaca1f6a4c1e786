"""Checking the `control` of a step against what the model can do with it."""

import numpy as np

from worldsvc.ipc.sessions import ActionPlan
from worldsvc.protocol.description import Field, Mode
from worldsvc.protocol.errors import bad_input
from worldsvc.protocol.messages import Control
from worldsvc.server.validation import validate


def read_plan(control: Control, mode: Mode) -> ActionPlan | None:
    """None if the step asks nothing of the model."""
    promises = mode.policy.promises
    if "actions" not in mode.outputs:
        raise bad_input("control", "this mode gives no actions")
    if control.horizon and promises != "imagined":
        raise bad_input("horizon", "this model cannot plan beyond one chunk")
    if control.plan is None:
        if control.promised or control.pending is not None:
            raise bad_input("plan", "missing; it goes with `promised` and `pending`")
        return ActionPlan(None, 0, control.horizon, None) if control.horizon else None
    if promises == "ignored":
        raise bad_input("plan", "this model takes no promised actions")

    chunk_rows, columns = mode.outputs["actions"].shape
    if promises == "held" and control.promised >= chunk_rows:
        raise bad_input("promised", f"expected fewer ticks than a chunk's {chunk_rows}; got {control.promised}")
    if control.pending is not None and control.pending >= control.tick:
        raise bad_input("pending", f"expected a tick before {control.tick}; got {control.pending}")
    field = Field(kind="array", shape=(columns,), per_frame=True)
    rows = np.atleast_2d(validate({"plan": control.plan}, {"plan": field})["plan"])
    ticks_since_pending = None if control.pending is None else control.tick - control.pending
    return ActionPlan(rows, control.promised, control.horizon, ticks_since_pending)
