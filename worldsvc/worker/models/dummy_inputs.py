"""All-zero inputs, for steps that only try a model out."""

import numpy as np

from worldsvc.protocol.description import Field
from worldsvc.sdk.adapter import Values


def dummy_inputs(fields: dict[str, Field]) -> Values:
    """Text, flags and integers are left out."""
    inputs: dict[str, object] = {}
    for name, field in fields.items():
        if field.kind == "frames":
            inputs[name] = np.zeros((1, *field.shape), np.uint8)
        elif field.kind == "image":
            inputs[name] = np.zeros(field.shape, np.uint8)
        elif field.kind in ("array", "keys"):
            inputs[name] = np.zeros(field.shape, np.float64)
        elif field.kind == "pose":
            inputs[name] = np.eye(4)
    return inputs
