"""What steps cost on the device, learnt from those that have run."""

import statistics
from collections import defaultdict, deque
from weakref import WeakKeyDictionary

from worldsvc.engine.session import Session
from worldsvc.engine.workers.replica import Replica
from worldsvc.ipc.messages import StepCost

_REMEMBERED_STEPS = 32
_NEWEST_STEPS = 8


class _RecentSteps:
    """The newest show a rise soon. The longer span shows a costly step that recurs, such as a window's first."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self.mean: float | None = None

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)
        steps = list(self._seconds)
        if len(steps) > 1:
            self.mean = max(_mean_without_a_mishap(steps), _mean_without_a_mishap(steps[-_NEWEST_STEPS:]))


def _mean_without_a_mishap(seconds: list[float]) -> float:
    return statistics.fmean(sorted(seconds)[:-1])


class StepCosts:
    """A session's own steps say most. Before it has made any, its mode's do, and before those the warm-up's."""

    def __init__(self) -> None:
        self._by_session: WeakKeyDictionary[Session, _RecentSteps] = WeakKeyDictionary()
        self._by_mode: dict[tuple[Replica, str, str], _RecentSteps] = defaultdict(_RecentSteps)
        self._frames: dict[tuple[str, str], int] = {}

    def note(self, session: Session, seconds: float, frames: int) -> None:
        """A step has been answered."""
        replica = session.replica
        assert replica is not None
        model = session.model.name
        mode = session.metadata.mode
        self._by_session.setdefault(session, _RecentSteps()).add(seconds)
        if _is_steady(session, replica):
            self._by_mode[replica, model, mode].add(seconds)
            self._frames[model, mode] = frames

    def of_mode(self, replica: Replica, model: str, mode: str) -> float:
        """The seconds of a step with full caches."""
        learnt = self._by_mode[replica, model, mode].mean
        return _from_warm_up(replica, model, mode).seconds if learnt is None else learnt

    def of_session(self, session: Session, replica: Replica) -> float:
        """A young session counts at what it will cost when its caches are full."""
        usual = self.of_mode(replica, session.model.name, session.metadata.mode)
        own = self._by_session[session].mean if session in self._by_session else None
        if own is None:
            return usual
        return own if _is_steady(session, replica) else max(own, usual)

    def frames(self, session: Session) -> int:
        """How many frames its chunks last. One without any counts as one."""
        model = session.model.name
        mode = session.metadata.mode
        frames = self._frames.get((model, mode))
        if frames is None and session.replica is not None:
            frames = _from_warm_up(session.replica, model, mode).frames
        return frames or 1


def _from_warm_up(replica: Replica, model: str, mode: str) -> StepCost:
    return replica.info.step_costs[model][mode]


def _is_steady(session: Session, replica: Replica) -> bool:
    return session.metadata.steps > _from_warm_up(replica, session.model.name, session.metadata.mode).steps_to_steady
