"""What a step gives."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from worldsvc.media.encoding import decode_frames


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

    @classmethod
    def from_message(cls, message: dict[str, Any], skipped_here: int = 0) -> Self:
        outputs = message["outputs"]
        return cls(
            frames=decode_frames(outputs["frames"]) if "frames" in outputs else None,
            actions=np.array(outputs["actions"]) if "actions" in outputs else None,
            skipped_chunks=message.get("skipped_chunks", 0) + skipped_here,
            offset=message.get("offset", 0),
            partial=message.get("partial", False),
            **{
                key: message[key]
                for key in ("index", "timing", "performance", "epoch", "prompt", "input", "dropped_inputs")
            },
        )
