"""Frames as they reach the server process, which has no torch."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray


class Payload(TypedDict):
    data: NDArray[Any]  # [T, H, W, 3]
    dtype: str  # For bfloat16, `data` holds the bits.
    value_range: list[int]


def as_float(payload: Payload) -> NDArray[np.float32]:
    """Frames in [0, 1], by the arithmetic of diffusers' post-processing."""
    data = payload["data"]
    wide = (
        (data.astype(np.uint32) << 16).view(np.float32) if payload["dtype"] == "bfloat16" else data.astype(np.float32)
    )
    if payload["dtype"] == "uint8":
        return wide / np.float32(255)
    unit: NDArray[np.float32] = (wide * 0.5 + 0.5 if payload["value_range"][0] < 0 else wide).clip(0, 1)
    return unit


def as_uint8(payload: Payload) -> NDArray[np.uint8]:
    """Frames that are uint8 already are never scaled again."""
    return payload["data"] if payload["dtype"] == "uint8" else (as_float(payload) * 255).round().astype(np.uint8)


def count_frames(outputs: dict[str, Any]) -> int:
    """Of a step's outputs, whether or not it has decoded them yet."""
    count: int = len(outputs["frames"]["data"]) if "frames" in outputs else outputs.get("deferred_frame_count", 0)
    return count
