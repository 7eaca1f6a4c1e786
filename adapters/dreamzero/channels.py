"""The named parts of a robot's state and actions, and how each is normalised."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Normalisation: TypeAlias = Literal["q99", "min_max", "mean_std", "binary", "scale"]
_Float = TypeVar("_Float", np.float32, np.float64)

# The two statistics that each normalisation reads.
STATISTICS = {"q99": ("q01", "q99"), "min_max": ("min", "max"), "mean_std": ("mean", "std"), "scale": ("min", "max")}


@dataclass(frozen=True)
class Channel:
    name: str  # As in the checkpoint, such as `action.joint_position`.
    key: str  # Under which a request has the state of that name.
    size: int
    normalisation: Normalisation | None
    statistics: tuple[tuple[float, ...], ...]
    relative: bool = False  # The model gives the difference from that state.

    def normalise_state(self, state: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each normalisation has its own rule for a number that never varied in training."""
        if self.normalisation is None:
            return state
        if self.normalisation == "binary":
            return (state > 0.5).astype(np.float64)
        if self.normalisation == "mean_std":
            _, std = np.array(self.statistics)
            return np.where(std != 0, self.normalise(state), state)
        low, high = np.array(self.statistics)
        if self.normalisation == "scale":
            largest = np.maximum(np.abs(low), np.abs(high))
            return np.where(largest != 0, state / _unless_zero(largest), 0)
        without_range = state if self.normalisation == "q99" else 0
        return np.where(high != low, self.normalise(state), without_range).clip(-1, 1)

    def normalise(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The inverse of `restore`."""
        if self.normalisation in ("binary", None):
            return values
        if self.normalisation == "mean_std":
            mean, std = np.array(self.statistics)
            return np.asarray((values - mean) / _unless_zero(std))
        low, high = np.array(self.statistics)
        return np.asarray(2 * (values - low) / _unless_zero(high - low) - 1)

    def restore(self, normalised: NDArray[np.float32]) -> NDArray[np.float32]:
        """In float32, as the authors do it."""
        if self.normalisation is None:
            return normalised
        if self.normalisation == "binary":
            return (normalised > 0.5).astype(np.float32)
        if self.normalisation == "mean_std":
            mean, std = np.array(self.statistics, np.float32)
            return np.asarray(normalised * std + mean)
        low, high = np.array(self.statistics, np.float32)
        return np.asarray((normalised + 1) / 2 * (high - low) + low)


def split(rows: NDArray[_Float], channels: tuple[Channel, ...]) -> list[tuple[Channel, NDArray[_Float]]]:
    """Each channel with its columns. Further columns are dropped."""
    ends = np.cumsum([channel.size for channel in channels])
    return list(zip(channels, np.split(rows, ends, axis=-1), strict=False))


def _unless_zero(divisor: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(divisor != 0, divisor, 1)
