"""The record that each step and each job leaves. Its keys include those of SGLang's `performance.log`."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from worldsvc.ipc.messages import Measurements
from worldsvc.logs import request_id
from worldsvc.protocol.errors import StartupError

log = logging.getLogger(__name__)


def performance_record(
    name: str, tag: str, measurements: Measurements, total_ms: float, frames: int, transport_dtype: str | None
) -> dict[str, Any]:
    """`name` is the job's or the step's. `transport_dtype` is that in which the frames left the worker."""
    return {
        "request_id": request_id.get() or name,
        "name": name,
        "tag": tag,
        "timestamp": datetime.now(UTC).isoformat(),
        "total_duration_ms": total_ms,
        "stages": [
            {"name": stage, "execution_time_ms": milliseconds, "is_denoising": stage == "denoise"}
            for stage, milliseconds in measurements.stages.items()
        ],
        "steps": measurements.steps,
        "skipped_steps": measurements.skipped,
        "frames": frames,
        "frames_per_second": 1000 * frames / total_ms,
        "peak_memory_mb": measurements.peak_bytes / 2**20,
        "transport_dtype": transport_dtype,
    }


class PerformanceLog:
    """Appends records to a file as JSON lines, if there is a file."""

    def __init__(self, path: Path | None) -> None:
        try:
            self._file = path and path.open("a", buffering=1)
        except OSError as error:
            raise StartupError(f"cannot write --perf-log {path}: {error.strerror}") from error

    def add(self, record: Mapping[str, Any]) -> None:
        if self._file:
            try:
                self._file.write(json.dumps(record) + "\n")
            except OSError as error:  # A full disk must not fail a step that has run.
                log.error("the performance log has stopped: %s", error)
                self._file = None
