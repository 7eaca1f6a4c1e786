"""What a controller must know of a mode that gives actions."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from worldsvc.protocol.actions import ActionKinds, Promises, safe_action


class Policy(BaseModel, frozen=True):
    """A robot carries out one row of `actions` at each tick."""

    action_kind: ActionKinds | None = None

    # The camera frames that a step takes: those of so many ticks ago, oldest first,
    frame_ages: tuple[NonNegativeInt, ...] = ()
    frame_stride: PositiveInt = 1  # or else those since the last step, so many ticks apart.
    step_multiple: PositiveInt = 1  # Steps must lie a multiple of so many ticks apart.
    reads_executed: bool = False  # A step takes the input `executed`: the actions carried out since the last step.

    # What the model does with the actions that a robot has promised to carry out while it waits for the answer.
    promises: Promises = "ignored"

    def safe_action(self, last: NDArray[np.float32]) -> NDArray[np.float32]:
        return safe_action(self.action_kind, last)
