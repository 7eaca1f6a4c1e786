"""The session protocol's `chunk` and `session` messages."""

import asyncio
import time
from typing import Any

from worldsvc.engine.session import Result, Session
from worldsvc.media.encoding import encode_frames
from worldsvc.protocol.codec import FrameFormat


async def chunk_message(session: Session, result: Result, form: FrameFormat, offset: int = 0) -> dict[str, Any]:
    """`offset` counts the chunk's frames that came before the result's."""
    started = time.perf_counter()
    outputs = result.outputs
    if "frames" in outputs and form != "raw":
        first_frame = result.first_frame + offset
        frames = await asyncio.to_thread(encode_frames, outputs["frames"], form, session.model.fps, first_frame)
        outputs = outputs | {"frames": frames}
    pack_ms = 1000 * (time.perf_counter() - started)
    timing = result.timing | {"pack_ms": pack_ms}
    if "total_ms" in timing:
        timing["total_ms"] += pack_ms
    return {
        "type": "chunk",
        "session": session.id,
        "index": result.index,
        "epoch": result.epoch,
        "input": result.input,
        "prompt": result.prompt,
        "dropped_inputs": result.dropped_inputs,
        "outputs": outputs,
        "offset": offset,
        "partial": result.early_offset is not None,
        "streaming": result.is_streamed,
        "realtime": result.realtime,
        "timing": timing,
        "performance": result.performance,
    }


def status(session: Session, is_promised: bool = False) -> dict[str, Any]:
    metadata = session.metadata
    return {
        "type": "session",
        "session": metadata.id,
        "model": metadata.model,
        "mode": metadata.mode,
        "prompt": metadata.prompt,
        "epoch": metadata.epoch,
        "next_step": metadata.steps,
        "marks": {name: mark.steps for name, mark in metadata.marks.items()},
        "streaming": session.stream is not None,
        "realtime": is_promised,
    }
