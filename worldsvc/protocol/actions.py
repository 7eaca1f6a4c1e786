"""What a robot's actions mean, to a controller and to the server alike."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

ActionKind: TypeAlias = Literal["position", "velocity"]
ActionKinds: TypeAlias = ActionKind | tuple[ActionKind, ...]  # For all columns, or for each.
Promises: TypeAlias = Literal["ignored", "held", "imagined"]

MAX_HORIZON = 256  # The most ticks that a step may promise, or ask to have planned.


def safe_action(kinds: ActionKinds | None, last: NDArray[np.float32]) -> NDArray[np.float32]:
    """What keeps a robot still after the action `last`: the same position, and no velocity."""
    return np.where(np.asarray(kinds) == "position", last, np.float32(0))
