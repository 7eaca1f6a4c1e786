"""What a step gives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldsvc.client.compat import Self
from worldsvc.client.decoding import decode_frames


@dataclass(frozen=True, eq=False)
class Chunk:
    index: int  # Counts from 0 after each reset.
    frames: NDArray[np.uint8] | None  # [T, H, W, 3]
    actions: NDArray[np.float32] | None
    timing: dict[str, float]  # Milliseconds, by stage.
    performance: dict[str, Any]  # The whole record, with each denoising step and the peak memory.
    epoch: int  # How often the session had been reset.
    prompt: str
    input: int | None  # The step's number, or in a stream that of the newest input that it reflects.
    dropped_inputs: int  # So far, because newer ones came before they were used.
    skipped_chunks: int  # So far, because this reader was too slow.
    # For a reader that asked for `partial` chunks:
    offset: int = 0  # How many of the chunk's frames came before these.
    partial: bool = False  # More of them follow.
    outputs: dict[str, Any] = field(default_factory=dict)  # Every output by name, `frames` and `actions` included.

    @classmethod
    def from_message(cls, message: dict[str, Any], skipped_here: int = 0) -> Self:
        outputs = {name: _decoded(name, value) for name, value in message["outputs"].items()}
        return cls(
            frames=outputs.get("frames"),
            actions=outputs.get("actions"),
            outputs=outputs,
            skipped_chunks=message.get("skipped_chunks", 0) + skipped_here,
            offset=message.get("offset", 0),
            partial=message.get("partial", False),
            **{
                key: message[key]
                for key in ("index", "timing", "performance", "epoch", "prompt", "input", "dropped_inputs")
            },
        )


def _decoded(name: str, value: Any) -> Any:
    """Arrays are copied, because those over a received message are read-only."""
    if name == "frames":
        return decode_frames(value)
    return np.array(value) if name == "actions" or isinstance(value, np.ndarray) else value
