"""Which solver steps run the transformer. The others reuse the latest velocities."""

from torch import Tensor
from torch.nn import functional

from worldsvc.adapters.dreamzero.options import Options

STEPS = 16

_EVALUATED = {
    "5": (0, 1, 2, 7, 12),
    "6": (0, 1, 5, 10, 14, 15),
    "7": (0, 1, 2, 6, 10, 14, 15),
    "8": (0, 1, 2, 6, 10, 13, 14, 15),
    "16": tuple(range(STEPS)),
    "dynamic": tuple(range(STEPS)),
}
_SKIPS = (4, 2)  # How many steps are skipped above the first threshold, and above the second.


class StepCache:
    """The schedule of one call."""

    def __init__(self, options: Options) -> None:
        self._remaining = list(_EVALUATED[options.step_cache])
        self.most_passes = len(self._remaining)
        self._thresholds = options.dynamic_thresholds if options.step_cache == "dynamic" else ()
        self._previous: Tensor | None = None

    def evaluates(self, step: int) -> bool:
        return step in self._remaining

    def is_last(self, step: int) -> bool:
        return step == self._remaining[-1]

    def observe(self, step: int, video_velocity: Tensor) -> None:
        """The dynamic schedule skips steps when the velocity keeps its direction. That needs a read from the device."""
        if not self._thresholds:
            return
        previous = self._previous
        self._previous = video_velocity.flatten().float()
        if previous is None:
            return
        similarity = functional.cosine_similarity(previous, self._previous, dim=0).item()
        for threshold, skipped in zip(self._thresholds, _SKIPS, strict=True):
            if similarity > threshold:
                self._remaining = [other for other in self._remaining if not step < other <= step + skipped]
                return
