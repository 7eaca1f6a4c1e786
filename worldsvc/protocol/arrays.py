"""Lists of numbers, as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.protocol.codec import MAX_VALUES


def as_array(value: object) -> NDArray[Any]:
    """NumPy gives every entry of a list the room of the widest. So text is refused first, and so are large mixtures."""
    pending = [value]
    types = set()
    count = 0
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, str | bytes) or (isinstance(item, np.ndarray) and item.dtype.kind in "US"):
            raise ValueError("got text")
        else:
            types.add(item.dtype if isinstance(item, np.ndarray) else type(item))
            count += item.size if isinstance(item, np.ndarray) else 1
    if len(types) > 1 and count > MAX_VALUES:
        raise ValueError(f"got {count} values of mixed types")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError("got lists of unequal length") from error


def stack_padded(arrays: Sequence[NDArray[Any]], axis: int) -> NDArray[Any]:
    """One that is shorter along `axis`, as a stream's first chunk is, gets its first entry repeated in front."""
    if len({each.shape for each in arrays}) == 1:
        return np.stack(arrays)
    longest = max(each.shape[axis] for each in arrays)
    return np.stack(
        [each.take(np.arange(each.shape[axis] - longest, each.shape[axis]), axis, mode="clip") for each in arrays]
    )
