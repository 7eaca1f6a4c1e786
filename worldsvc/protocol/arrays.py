"""Lists of numbers, as arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: object) -> NDArray[Any]:
    """Text is refused first: NumPy would give every entry of a list the room of the longest."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, str | bytes) or (isinstance(item, np.ndarray) and item.dtype.kind in "US"):
            raise ValueError("got text")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError("got lists of unequal length") from error
