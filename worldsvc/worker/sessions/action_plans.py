"""The actions that a robot has promised to carry out while it waits for an answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.ipc.sessions import ActionPlan
from worldsvc.protocol.description import Mode


def plan_as_inputs(plan: ActionPlan, mode: Mode, last_outputs: dict[str, Any] | None) -> dict[str, Any]:
    """What the model reads: `plan`, of at least `promised` rows, and if it imagines, `horizon`."""
    chunk_rows, columns = mode.outputs["actions"].shape
    rows = np.zeros((0, columns)) if plan.rows is None else plan.rows
    if plan.ticks_since_pending is not None and last_outputs:
        # That answer reaches the robot before this one does, and then replaces the plan that it sent.
        pending = last_outputs["actions"][plan.ticks_since_pending :]
        rows = pending.astype(np.float64) if len(pending) else rows
    if len(rows) < plan.promised:
        standing_still = mode.policy.safe_action(rows[-1])
        rows = np.concatenate([rows, np.tile(standing_still, (plan.promised - len(rows), 1))])
    inputs = {"plan": rows, "promised": plan.promised}
    if mode.policy.promises == "imagined":
        inputs["horizon"] = max(plan.horizon, plan.promised + 1, chunk_rows)
    return inputs


def with_promised_rows(actions: NDArray[Any], inputs: dict[str, Any]) -> NDArray[Any]:
    """The answer begins with exactly what was promised, whatever the model's rounding made of it."""
    promised = inputs.get("promised", 0)
    if not promised:
        return actions
    return np.concatenate([inputs["plan"][:promised].astype(actions.dtype), actions[promised:]])
