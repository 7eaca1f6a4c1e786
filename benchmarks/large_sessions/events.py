"""Each function stages one kind of event for sessions of `mib` MiB, and prints what it cost."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.large_sessions.bench import MIB, Bench, Bystander, bench, show
from worldsvc.client import ServiceError, Session
from worldsvc.testing.server import until

JOURNAL_LENGTH = 128
SLOW_STEP = {"slices": 10, "slice_ms": 15}
AGES = (4, 124, 250)


def moves(mib: int, device: str) -> None:
    """The budget holds one large session, and the watchdog allows a second."""
    budget = f"{device}={mib + mib // 10 + 8}MiB"
    flags = f"--device={device}", "--hang-timeout=1", f"--memory-budget={budget}"
    with bench(mib, *flags) as on, Bystander(on.server.url) as bystander, tempfile.TemporaryDirectory() as scratch:
        first = _open_one_change_before_a_snapshot(on)
        with bystander.watching("a snapshot"):
            first.set_prompt("")
            on.wait_for_snapshot(first)
        first.close()

        parent = on.open()
        with bystander.watching("a fork, and its snapshot") as remarks:
            started = time.monotonic()
            child = parent.fork()
            remarks.append(f"answered in {1000 * (time.monotonic() - started):.0f} ms")
            on.wait_for_snapshot(child)
        child.close()

        other = on.open()
        with bystander.watching("a move out and a move in"):
            parent.set_prompt("this moves the other out, and brings it back")
        other.close()

        file = Path(scratch, "session")
        with bystander.watching("an export"):
            parent.export(file)
        expected = on.step(parent)
        with bystander.watching("a close"):
            parent.close()
        with bystander.watching("an import, with its trial step"):
            imported = on.client.import_session(file)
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
            started = time.monotonic()
            on.step(session, slices=0)
            bystander.report_recovery(f"kill -9 after {age} steps of 150 ms", started)


def small_disk(mib: int, device: str) -> None:
    with bench(mib, f"--device={device}", "--no-persist") as on:
        session = on.open()
        for _ in range(JOURNAL_LENGTH):
            on.step(session, slices=0)
        plain = _mean_step(on, session, 40)
    with bench(mib, f"--device={device}", f"--memory-budget=disk={mib * 3 // 4}MiB") as on:
        session = on.open()
        for _ in range(JOURNAL_LENGTH):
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
        results = f"steps {late / plain:.2f}x", f"{written:.0f} bytes written a step", f"{warnings} warning", end
        show("a disk too small for a snapshot", *results)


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
        cost = f"{1000 * seconds:.1f} ms a step, {seconds / plain - 1:+.1%}"
        show(flag, cost, f"{written / MIB:.1f} MiB written a step")


def _open_one_change_before_a_snapshot(on: Bench) -> Session:
    """If memory is slow to come, opening takes so long that a snapshot is due at once. Then it tries again."""
    for _ in range(5):
        session = on.open()
        for _ in range(JOURNAL_LENGTH - 2):
            session.set_prompt("")
        if on.server.stats()["disk"]["session_state"] < on.mib * MIB:
            return session
        session.close()
    raise SystemExit("every session had a snapshot too early")


def _mean_step(on: Bench, session: Session, steps: int) -> float:
    moments = [time.perf_counter()]
    for _ in range(steps):
        on.step(session)
        moments.append(time.perf_counter())
    return float(np.diff(moments).mean())
