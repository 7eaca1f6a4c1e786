"""Each worker's time, shared out like its bytes: who is promised how much, and what a newcomer can have.

A load is a share of the device's time. A stream that needs 0.3 s for each chunk of 0.5 s has a load of 0.6.
"""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field

from worldsvc.engine.costs import StepCosts
from worldsvc.engine.session import Session
from worldsvc.engine.workers.replica import Replica

log = logging.getLogger(__name__)

MOST_PROMISED = 0.9
_MOST_KEPT = 0.95  # Beyond this, a promise is withdrawn. So all other work is left some time.
_OUTGROWN = 1.5  # Times the load that was promised.
_WITHDRAWN_FOR_S = 5
_LARGEST_LOAD = 1000.0
_ROBOT_ARRIVALS = 9
_ROBOT_SILENCE_S = 3  # After this, or after three of its intervals, a robot is taken to have stopped.


@dataclass(eq=False)
class _Claim:
    """A stream's rate is stated. A robot's is measured, from the times at which its steps arrive."""

    fps: float | None
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=_ROBOT_ARRIVALS))
    load: float = 0
    promised_load: float | None = None  # While it is promised.
    promised_at: float = 0
    withdrawn_at: float = -math.inf

    @property
    def interval(self) -> float | None:
        arrivals = self.arrivals
        return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1) if len(arrivals) > 1 else None

    @property
    def has_lapsed(self) -> bool:
        if self.fps is not None:
            return False
        return time.monotonic() - self.arrivals[-1] > max(_ROBOT_SILENCE_S, 3 * (self.interval or 0))

    def promise(self) -> None:
        self.promised_load = self.load
        self.promised_at = time.monotonic()


class TimeBudget:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._claims: dict[Session, _Claim] = {}

    # Claims.

    def claim_for_stream(self, session: Session, fps: float) -> None:
        self._claims[session] = _Claim(fps)
        self._review(session)

    def claim_for_robot(self, session: Session) -> None:
        """Call it as each of a controller's steps arrives."""
        claim = self._claims.get(session)
        if claim is None or claim.has_lapsed:
            claim = self._claims[session] = _Claim(fps=None)
        claim.arrivals.append(time.monotonic())
        self._review(session)

    def release(self, session: Session) -> None:
        self._claims.pop(session, None)

    def note_step(self, session: Session, seconds: float, frames: int) -> None:
        self.costs.note(session, seconds, frames)
        self._review(session)

    # Questions.

    def is_promised(self, session: Session) -> bool:
        claim = self._claims.get(session)
        return claim is not None and claim.promised_load is not None and not claim.has_lapsed

    def load(self, session: Session) -> float:
        claim = self._claims.get(session)
        return 0 if claim is None or claim.has_lapsed else claim.load

    def committed(self, replica: Replica | None) -> float:
        return sum(claim.load for claim in self._promised_on(replica).values())

    def wanted(self, replica: Replica) -> float:
        """The load of all its streams and robots, promised or not."""
        return sum(claim.load for claim in self._claims_on(replica).values())

    def spare(self, replica: Replica | None) -> float:
        return max(MOST_PROMISED - self.committed(replica), 0)

    def chunk_seconds(self, session: Session, fps: float) -> float:
        return self.costs.frames(session) / fps

    def stream_load(self, session: Session, replica: Replica, fps: float) -> float:
        return min(self.costs.of_session(session, replica) / self.chunk_seconds(session, fps), _LARGEST_LOAD)

    # Promising and withdrawing.

    def _review(self, session: Session) -> None:
        """Bring its load up to date, and with that the promises on its worker."""
        claim = self._claims.get(session)
        replica = session.replica
        if claim is None or replica is None:
            return
        if claim.fps is not None:
            claim.load = self.stream_load(session, replica, claim.fps)
        elif claim.interval:
            claim.load = min(self.costs.of_session(session, replica) / claim.interval, _LARGEST_LOAD)
        else:
            return
        while self.committed(replica) > _MOST_KEPT:
            self._withdraw_one(replica)
        may_be_promised = claim.promised_load is None and time.monotonic() - claim.withdrawn_at > _WITHDRAWN_FOR_S
        if may_be_promised and claim.load <= self.spare(replica):
            for other in self._promised_on(replica).values():  # The newcomer was let in beside these loads.
                other.promised_load = other.load
            claim.promise()
            log.debug("session %r is promised %.0f%% of worker %d", session.id, 100 * claim.load, replica.number)

    def _withdraw_one(self, replica: Replica) -> None:
        """The newest promise goes, unless an older session has come to need far more than it was promised."""
        promised = self._promised_on(replica)

        def blame(session: Session) -> tuple[bool, float]:
            claim = promised[session]
            return claim.load > _OUTGROWN * (claim.promised_load or 0), claim.promised_at

        session = max(promised, key=blame)
        claim = promised[session]
        claim.promised_load = None
        claim.withdrawn_at = time.monotonic()
        log.warning("session %r no longer runs in real time: %s", session.id, self.shortage(session))

    def shortage(self, session: Session) -> str:
        spare = self.spare(session.replica)
        return f"it needs {self.load(session):.0%} of the device's time, and {spare:.0%} can still be promised"

    def _promised_on(self, replica: Replica | None) -> dict[Session, _Claim]:
        claims = self._claims_on(replica)
        return {session: claim for session, claim in claims.items() if claim.promised_load is not None}

    def _claims_on(self, replica: Replica | None) -> dict[Session, _Claim]:
        for session in [session for session, claim in self._claims.items() if claim.has_lapsed]:
            self.release(session)
        return {session: claim for session, claim in self._claims.items() if session.replica is replica}
