"""Good and bad inputs, made from a model's description."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from worldsvc.protocol.description import Field


def random_inputs(fields: Mapping[str, Field], seed: int) -> dict[str, Any]:
    """A value for each field that takes pictures or numbers."""
    random = np.random.default_rng(seed)
    values: dict[str, Any] = {}
    for name, field in fields.items():
        if field.kind in ("frames", "image"):
            values[name] = random.integers(0, 256, field.shape, np.uint8)
        elif field.kind == "array":
            low, high = field.bounds or (-1, 1)
            values[name] = random.uniform(low, high, field.shape)
        elif field.kind == "keys":
            values[name] = np.eye(field.shape[0])[random.integers(field.shape[0])]
        elif field.kind == "pose":
            values[name] = np.eye(4)
            values[name][:3, 3] = random.uniform(-1, 1, 3)
    return values


def bad_values(field: Field) -> Iterator[object]:
    """Values that the server must refuse for this field."""
    yield {"a": "map"}
    if field.kind in ("array", "keys", "pose"):
        yield np.zeros((*field.shape[:-1], field.shape[-1] + 1))
        yield np.full(field.shape, np.nan)
    if field.kind == "keys":
        yield ["no such key"]
    if field.kind == "pose":
        yield np.ones(field.shape)
    if field.kind in ("frames", "image"):
        yield b"not a picture"
