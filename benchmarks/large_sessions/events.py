"""Each function stages one kind of event for sessions of `mib` MiB, and prints what it cost."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.large_sessions.bench import MIB, Bench, Bystander, bench
from worldsvc.client import ServiceError, Session
from worldsvc.testing.server import until

JOURNAL_LENGTH = 128
SLOW_STEP = {"slices": 10, "slice_ms": 15}
AGES = (4, 124, 250)


def show(event: str, result: str) -> None:
    print(f"  {event:34}{result}", flush=True)


def moves(mib: int, device: str) -> None:
    """The budget holds one large session, and the watchdog allows a second."""
    budget = f"{device}={mib + mib // 10 + 8}MiB"
    flags = f"--device={device}", "--hang-timeout=1", f"--memory-budget={budget}"
    with bench(mib, *flags) as on, Bystander(on.server.url) as bystander, tempfile.TemporaryDirectory() as scratch:
        first = on.open()
        for _ in range(JOURNAL_LENGTH - 2):  # Changes that cost nothing, up to the one that makes a snapshot due.
            first.set_prompt("")
        started = time.perf_counter()
        first.set_prompt("")
        on.wait_for_snapshot(first)
        show("a snapshot", bystander.describe_since(started))
        first.close()

        parent = on.open()
        started = time.perf_counter()
        child = parent.fork()
        answered = time.perf_counter() - started
        on.wait_for_snapshot(child)
        show("a fork, and its snapshot", f"{bystander.describe_since(started)}; answered in {1000 * answered:.0f} ms")
        child.close()

        other = on.open()
        started = time.perf_counter()
        parent.set_prompt("this moves the other out, and brings it back")
        show("a move out and a move in", bystander.describe_since(started))
        other.close()

        file = Path(scratch, "session")
        started = time.perf_counter()
        parent.export(file)
        show("an export", bystander.describe_since(started))
        expected = on.step(parent)
        started = time.perf_counter()
        parent.close()
        show("a close", bystander.describe_since(started))

        started = time.perf_counter()
        imported = on.client.import_session(file)
        show("an import, with its trial step", bystander.describe_since(started))
        if on.step(imported) != expected:
            raise SystemExit("the imported session gives another answer")
        show("restarts, with --hang-timeout 1", str(on.server.stats()["workers"][0]["restarts"]))


def kills(mib: int, device: str) -> None:
    """Times count from the moment at which the next worker is ready."""
    with bench(mib, f"--device={device}") as on, Bystander(on.server.url) as bystander:
        session = on.open()
        steps = 0
        for age in AGES:
            for _ in range(age - steps):
                on.step(session, **SLOW_STEP)
            steps = age + 1
            on.server.kill_worker()
            until(lambda: on.server.http.get("/readyz").is_error)
            until(lambda: on.server.http.get("/readyz").is_success)
            started = time.perf_counter()
            on.step(session, slices=0)
            show(f"kill -9 after {age} steps of 150 ms", bystander.describe_since(started))


def small_disk(mib: int, device: str) -> None:
    with bench(mib, f"--device={device}", f"--memory-budget=disk={mib * 3 // 4}MiB") as on:
        session = on.open()
        early = _mean_step(on, session, 40)
        for _ in range(JOURNAL_LENGTH - 40):
            on.step(session, slices=0)
        before = on.written_bytes()
        late = _mean_step(on, session, 40)
        written = (on.written_bytes() - before) / 40
        steps = JOURNAL_LENGTH + 40
        try:
            while steps < 10_000:
                on.step(session, slices=0)
                steps += 1
        except ServiceError as error:
            end = f"{error.code} after {steps} steps"
        else:
            end = "the journal is not bounded"
        warnings = on.server.log.count("WARNING")
        show(
            "a disk too small for a snapshot",
            f"steps {late / early:.2f}x; {written:.0f} B a step; {warnings} warning; {end}",
        )


def persistence(mib: int, device: str) -> None:
    """The large session's own steps, with no pause between them. Means, so that snapshots count."""
    plain = None
    for flag in ("--no-persist", "--durability=grouped", "--durability=strict"):
        with bench(mib, f"--device={device}", flag) as on:
            session = on.open()
            before = on.written_bytes()
            seconds = _mean_step(on, session, 3 * JOURNAL_LENGTH)
            written = (on.written_bytes() - before) / (3 * JOURNAL_LENGTH)
        plain = plain or seconds
        show(
            flag, f"{1000 * seconds:.1f} ms a step ({seconds / plain - 1:+.1%}); {written / MIB:.1f} MiB written a step"
        )


def _mean_step(on: Bench, session: Session, steps: int) -> float:
    moments = [time.perf_counter()]
    for _ in range(steps):
        on.step(session)
        moments.append(time.perf_counter())
    return float(np.diff(moments).mean())
