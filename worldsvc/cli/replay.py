"""`worldsvc replay`: how a server's answers differ from those of a recording."""

import asyncio
import statistics
from pathlib import Path

from worldsvc.client.connection import Connection
from worldsvc.client.recording import TABLE
from worldsvc.client.replay import Replay, Report
from worldsvc.protocol.errors import ServiceError, StartupError, brief

_RECONNECT_FOR_S = 120


def print_replay(folder: Path, url: str, api_key: str | None, model: str | None, tolerance: float, levels: int) -> bool:
    """Says whether all of it was replayed, with every output within its tolerance. `levels` is that of frames."""
    if not (folder / TABLE).is_file():
        raise StartupError(f"{folder} is not a recording: it has no {TABLE}")
    try:
        report = asyncio.run(_replay(folder, url, api_key, model))
    except (ConnectionError, ServiceError) as error:
        raise StartupError(str(error)) from error
    if not report.milliseconds:
        raise StartupError(report.problem or f"{folder} has no steps")
    then, now = report.median_milliseconds
    print(f"{len(report.milliseconds)} steps; the median took {then:.1f} ms then, and {now:.1f} ms now")
    is_same = not report.problem
    for name, differences in report.outputs.items():
        allowed = levels if name == "frames" else tolerance
        line = differences.first_beyond(allowed)
        verdict = f"within {allowed:g}" if line is None else f"BEYOND {allowed:g}, first at line {line}"
        sizes = f"largest difference {max(differences.largest):.3g}, mean {statistics.fmean(differences.means):.3g}"
        print(f"{brief(name)}: {sizes}; {verdict}")
        is_same &= line is None
    if report.problem:
        print(f"it ended early: {report.problem}")
    return is_same


async def _replay(folder: Path, url: str, api_key: str | None, model: str | None) -> Report:
    connection = Connection(url, api_key, _RECONNECT_FOR_S, timeout=None)
    await connection.open()
    try:
        return await Replay(connection, folder, model).run()
    finally:
        await connection.close()
