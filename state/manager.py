"""The sessions of one process, the bytes that they hold, and the bytes that they may hold."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from worldsvc.state.accounting import Span, covered, device_bytes
from worldsvc.state.flights import Flight
from worldsvc.state.ledger import Holding, Ledger
from worldsvc.state.session import SessionState


@dataclass(eq=False, kw_only=True)
class SessionRecord:
    """The manager's entry for one session. A worker adds what else it knows in a subclass."""

    key: str
    state: SessionState = field(default_factory=SessionState)


Record = TypeVar("Record", bound=SessionRecord)


class SessionStateManager:
    """Owns the sessions, the ledger of their bytes, each device's budget, and the reservations against it.

    It counts, and never evicts: a session ends only through `drop_session`. That method, `get_or_create_session` and
    `stats` are public. The others are for the worker, whose operations run on `device`.
    """

    def __init__(self, device: str = "cpu", budgets: Mapping[str, int] | None = None) -> None:
        self.device = device
        self.budgets = dict(budgets or {})
        self._records: dict[str, SessionRecord] = {}
        self._ledger = Ledger()
        self._reservations: dict[str, dict[str, int]] = {}  # For each running operation, by device.
        self.flights: set[Flight] = set()

    # Sessions.

    def get_or_create_session(self, session_id: str) -> SessionState:
        if session_id not in self._records:
            self.add(SessionRecord(key=session_id))
        return self._records[session_id].state

    def drop_session(self, session_id: str) -> bool:
        """Free a session's state, even if someone still holds its `SessionState`. Says whether there was one."""
        if session_id not in self._records:
            return False
        self._records[session_id].state.clear()
        # An adapter may drop the session that it is stepping, to start it afresh. The worker still needs the record.
        if not self.is_reserved(session_id):
            self._ledger.forget(session_id)
            del self._records[session_id]
        return True

    def stats(self) -> dict[str, int]:
        """`sessions`, `total_nbytes`, and `nbytes:<device>` for each device in use. Shared storage counts once."""
        by_device = device_bytes([record.state for record in self._records.values()])
        return {
            "sessions": len(self._records),
            "total_nbytes": sum(by_device.values()),
            **{f"nbytes:{device}": nbytes for device, nbytes in by_device.items()},
        }

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._records

    def add(self, record: SessionRecord) -> None:
        self._records[record.key] = record

    def find(self, key: str, kind: type[Record]) -> Record | None:
        record = self._records.get(key)
        return record if isinstance(record, kind) else None

    def records(self, kind: type[Record]) -> list[Record]:
        """Any thread may ask."""
        return [record for record in self._records.copy().values() if isinstance(record, kind)]

    def unload(self, key: str) -> None:
        """Free a session's state, and keep its record."""
        record = self._records[key]
        record.state.clear()
        record.state = SessionState()  # A model may keep things for as long as the old object lives.
        self._ledger.forget(key)

    # The ledger. It has what each session held at its last `commit`, so reading it never walks a session.

    def measure(self, key: str) -> Holding:
        """What a session holds now."""
        return Holding.of(self._records[key].state)

    def growth(self, key: str, holding: Holding) -> Counter[str]:
        """By how many bytes each device's total would change if `holding` were committed."""
        return self._ledger.growth(key, holding)

    def released(self, key: str, holding: Holding) -> set[Span]:
        """What no session would hold any more if `holding` were committed."""
        return self._ledger.released(key, holding)

    def commit(self, key: str, holding: Holding | None = None) -> None:
        """Enter what a session holds in the ledger. Give `holding` if it has just been measured."""
        self._ledger.record(key, holding or self.measure(key))

    def held_by(self, key: str, device: str) -> int:
        return self._ledger.nbytes(key, device)

    def held_in_all(self, key: str) -> int:
        return self._ledger.nbytes_in_all(key)

    def held_only_by(self, key: str, device: str) -> int:
        return self._ledger.exclusive(key, device)

    def below_peak(self, device: str) -> int:
        """How many bytes the total lies below its highest since `reset_peak`."""
        return self._ledger.peak(device) - self._ledger.total(device)

    def reset_peak(self, device: str) -> None:
        self._ledger.reset_peak(device)

    def report(self) -> tuple[dict[str, int], dict[str, dict[str, Any]]]:
        """The total for each device, and each session's bytes. Any thread may ask."""
        return self._ledger.report()

    # Flights. A session may let go of a tensor that another thread has yet to store.

    def in_flight(self, device: str) -> int:
        """The bytes that only flights keep alive. Any thread may ask."""
        return covered(self._ledger.unheld(self._spans_in_flight()))[device] if self.flights else 0

    def kept_by_flights(self, key: str, device: str, holding: Holding | None = None) -> int:
        """The bytes that flights would keep alive if the session held only `holding`, or nothing."""
        if not self.flights:
            return 0
        return covered(self._ledger.released(key, holding or Holding()) & self._spans_in_flight())[device]

    def _spans_in_flight(self) -> set[Span]:
        return set().union(*(flight.spans() for flight in self.flights.copy()))

    # Budgets and reservations.

    def reserve(self, key: str, nbytes: int, device: str | None = None) -> None:
        """Set bytes aside for a running operation, by default on `device`. That also pins its session."""
        self._reservations.setdefault(key, {})[device or self.device] = nbytes

    def pin(self, key: str) -> None:
        """Keep a session from being moved, until its reservation is ended."""
        self._reservations.setdefault(key, {})

    def reserved(self, device: str, key: str | None = None) -> int:
        """For one operation, or for all. Any thread may ask."""
        reservations = self._reservations.copy().values() if key is None else [self._reservations.get(key, {})]
        return sum(each.get(device, 0) for each in reservations)

    def end_reservation(self, key: str) -> None:
        self._reservations.pop(key, None)

    def is_reserved(self, key: str) -> bool:
        return key in self._reservations

    @property
    def reservations(self) -> set[str]:
        return set(self._reservations)

    def claimed(self, device: str) -> int:
        """The bytes that sessions hold there, those in flight, and those that are reserved."""
        return self._ledger.total(device) + self.in_flight(device) + self.reserved(device)

    def free(self, device: str) -> int:
        """What is left of the budget. It is negative while more is claimed."""
        return self.budgets[device] - self.claimed(device)
