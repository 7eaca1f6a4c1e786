"""Each worker's time, shared out like its bytes: who is promised how much, and what a newcomer can have.

A load is a share of the device's time. A stream that needs 0.3 s for each chunk of 0.5 s has a load of 0.6.
"""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from worldsvc.engine.costs import StepCosts
from worldsvc.engine.session import Session
from worldsvc.engine.workers.replica import Replica

log = logging.getLogger(__name__)

MOST_PROMISED = 0.9
_MOST_KEPT = 0.95  # Beyond this, a promise is withdrawn. So all other work is left some time.
_OUTGROWN = 1.5  # Times the load that was promised.
_WITHDRAWN_FOR_S = 5
_KEPT_FOR_A_LOST_SOCKET_S = 5
_LARGEST_LOAD = 1000.0
_ROBOT_ARRIVALS = 9
_ROBOT_SILENCE_S = 3  # After this, or after three of its intervals, a robot is taken to have stopped.


@dataclass(eq=False)
class _Claim:
    """A stream's rate is stated. A robot's is measured, from the times at which its steps arrive."""

    fps: float | None
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=_ROBOT_ARRIVALS))
    load: float = 0
    promised_load: float = 0
    promised_at: float = 0
    promised_by: Replica | None = None  # While it is promised. A promise does not move with its session.
    suspended_at: float = math.inf  # When its stream lost its socket.
    withdrawn_at: float = -math.inf

    @property
    def interval(self) -> float | None:
        arrivals = self.arrivals
        return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1) if len(arrivals) > 1 else None

    @property
    def has_lapsed(self) -> bool:
        if self.fps is not None:
            return time.monotonic() - self.suspended_at > _KEPT_FOR_A_LOST_SOCKET_S
        return time.monotonic() - self.arrivals[-1] > max(_ROBOT_SILENCE_S, 3 * (self.interval or 0))

    def promise(self, replica: Replica) -> None:
        self.promised_load = self.load
        self.promised_at = time.monotonic()
        self.promised_by = replica


class TimeBudget:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._claims: dict[Session, _Claim] = {}
        self._incoming: dict[Session, tuple[Replica, float]] = {}  # Sessions that are moving, with their loads.

    # Claims.

    def claim_for_stream(self, session: Session, fps: float) -> None:
        self._claims[session] = _Claim(fps)
        self.review(session)

    def claim_for_robot(self, session: Session, arrived_at: float) -> None:
        """Call it for each of a controller's steps."""
        claim = self._claims.get(session)
        if claim is None or claim.has_lapsed or claim.fps is not None:
            claim = self._claims[session] = _Claim(fps=None)
        claim.arrivals.append(arrived_at)
        self.review(session)

    def release(self, session: Session) -> None:
        self._claims.pop(session, None)

    def release_robot(self, session: Session) -> None:
        if session in self._claims and self._claims[session].fps is None:
            self.release(session)

    def suspend(self, session: Session) -> None:
        """Its stream has ended, and its client is likely to start it again."""
        if session in self._claims:
            self._claims[session].suspended_at = time.monotonic()

    def resume(self, session: Session, fps: float) -> bool:
        """Whether it still has a promise for this rate."""
        if not self.is_promised(session) or self._claims[session].fps != fps:
            return False
        self._claims[session].suspended_at = math.inf
        return True

    @contextlib.contextmanager
    def set_aside(self, session: Session, replica: Replica, fps: float) -> Iterator[None]:
        """While the session moves there. That takes long, and others would follow it for the same time."""
        self._incoming[session] = replica, self.stream_load(session, replica, fps)
        try:
            yield
        finally:
            del self._incoming[session]

    def note_step(self, session: Session, seconds: float | None, frames: int) -> None:
        if seconds is not None:
            self.costs.note(session, seconds, frames)
        self.review(session)

    # Questions.

    def is_promised(self, session: Session) -> bool:
        claim = self._claims.get(session)
        return claim is not None and _is_promised(session, claim) and not claim.has_lapsed

    def load(self, session: Session) -> float:
        claim = self._claims.get(session)
        return 0 if claim is None or claim.has_lapsed else claim.load

    def committed(self, replica: Replica | None) -> float:
        return sum(claim.load for claim in self._promised_on(replica).values())

    def wanted(self, replica: Replica) -> float:
        """The load of all its streams and robots, promised or not."""
        return sum(claim.load for claim in self._claims_on(replica).values())

    def shares(self, replica: Replica) -> tuple[float, float]:
        """What it has promised and what is wanted of it, without the other workers of its slot."""
        own = {session: claim for session, claim in self._claims_on(replica).items() if session.replica is replica}
        committed = sum(claim.load for session, claim in own.items() if _is_promised(session, claim))
        return committed, sum(claim.load for claim in own.values())

    def spare(self, replica: Replica | None) -> float:
        incoming = sum(load for target, load in self._incoming.values() if _share_time(target, replica))
        return max(MOST_PROMISED - self.committed(replica) - incoming, 0)

    def chunk_seconds(self, session: Session, fps: float) -> float:
        return self.costs.frames(session) / fps

    def stream_load(self, session: Session, replica: Replica, fps: float) -> float:
        return min(self.costs.of_session(session, replica) / self.chunk_seconds(session, fps), _LARGEST_LOAD)

    # Promising and withdrawing.

    def review(self, session: Session) -> None:
        """Bring its load up to date, and with that the promises on its worker."""
        claim = self._claims.get(session)
        replica = session.replica
        if claim is None or replica is None or (load := self._present_load(session, claim, replica)) is None:
            return
        claim.load = load
        while self.committed(replica) > _MOST_KEPT:
            self._withdraw_one(replica)
        is_waiting = not _is_promised(session, claim) and time.monotonic() - claim.withdrawn_at > _WITHDRAWN_FOR_S
        if is_waiting and load <= self.spare(replica):
            self._admit(session, claim, replica)

    def _present_load(self, session: Session, claim: _Claim, replica: Replica) -> float | None:
        """None for a robot that has asked only once."""
        if claim.fps is not None:
            return self.stream_load(session, replica, claim.fps)
        if not claim.interval:
            return None
        return min(self.costs.of_session(session, replica) / claim.interval, _LARGEST_LOAD)

    def _admit(self, session: Session, claim: _Claim, replica: Replica) -> None:
        for other in self._promised_on(replica).values():  # The newcomer is let in beside these loads.
            other.promised_load = other.load
        claim.promise(replica)
        log.debug("session %r is promised %.0f%% of worker %d", session.id, 100 * claim.load, replica.number)

    def _withdraw_one(self, replica: Replica) -> None:
        """The newest promise goes, unless an older session has come to need far more than it was promised."""
        promised = self._promised_on(replica)

        def blame(session: Session) -> tuple[bool, float]:
            claim = promised[session]
            return claim.load > _OUTGROWN * claim.promised_load, claim.promised_at

        session = max(promised, key=blame)
        claim = promised[session]
        claim.promised_by = None
        claim.withdrawn_at = time.monotonic()
        log.warning("session %r no longer runs in real time: %s", session.id, self.shortage(session))

    def shortage(self, session: Session) -> str:
        spare = self.spare(session.replica)
        return f"it needs {self.load(session):.0%} of the device's time, and {spare:.0%} can still be promised"

    def _promised_on(self, replica: Replica | None) -> dict[Session, _Claim]:
        claims = self._claims_on(replica)
        return {session: claim for session, claim in claims.items() if _is_promised(session, claim)}

    def _claims_on(self, replica: Replica | None) -> dict[Session, _Claim]:
        for session in [session for session, claim in self._claims.items() if claim.has_lapsed]:
            self.release(session)
        return {session: claim for session, claim in self._claims.items() if _share_time(session.replica, replica)}


def _share_time(one: Replica | None, other: Replica | None) -> bool:
    """The workers of a slot take turns at one device."""
    return one is not None and other is not None and one.slot == other.slot


def _is_promised(session: Session, claim: _Claim) -> bool:
    return claim.promised_by is not None and claim.promised_by is session.replica
