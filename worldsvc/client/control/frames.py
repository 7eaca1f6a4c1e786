"""The cameras' recent frames, of which each step takes those that the model's history needs."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

from worldsvc.client.control.policy import DrivenPolicy


class FrameHistory:
    def __init__(self, policy: DrivenPolicy, most_ticks: int) -> None:
        self._policy = policy
        self._ticks: deque[dict[str, Any]] = deque(maxlen=1 + max(policy.frame_ages, default=most_ticks - 1))

    def add(self, inputs: Mapping[str, Any]) -> None:
        """One tick's frames. They are copied, because a camera may reuse its buffer.

        A camera that gives no frame at this tick repeats its last.
        """
        fresh = {name: copy.deepcopy(inputs[name]) for name in self._policy.cameras if inputs.get(name) is not None}
        self._ticks.append(self._ticks[-1] | fresh if self._ticks else fresh)

    def for_step(self, ticks_since_last: int) -> dict[str, list[Any]]:
        """Each camera's frames, oldest first. The first step has no earlier ticks, and takes one frame."""
        oldest = len(self._ticks) - 1
        if oldest == 0:
            ages = [0]
        elif self._policy.frame_ages:
            ages = [min(age, oldest) for age in self._policy.frame_ages]
        else:
            ages = list(reversed(range(0, min(ticks_since_last, oldest + 1), self._policy.frame_stride)))
        chosen = [self._ticks[-1 - age] for age in ages]
        return {name: [tick[name] for tick in chosen if name in tick] for name in self._ticks[-1]}
