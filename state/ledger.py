"""A running account of who holds which storage, so that reading it never walks a session."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from worldsvc.state.accounting import Span, covered, spans
from worldsvc.state.session import MARKS, SessionState


@dataclass(frozen=True)
class Holding:
    """What a session held at one moment."""

    spans: set[Span] = field(default_factory=set)
    nbytes: dict[str, int] = field(default_factory=dict)  # By device.
    items: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, session: SessionState) -> "Holding":
        held: set[Span] = set()
        items: dict[str, int] = {}
        # What two items share is listed under the first, and marks are last.
        for name, value in sorted(session.items().items(), key=lambda item: item[0] == MARKS):
            new = spans(value) - held
            if new:
                items[name] = sum(covered(new).values())
                held |= new
        return cls(held, dict(covered(held)), items)


_NOTHING = Holding()


class Ledger:
    """Updated when an operation commits. `report` may be called from another thread while the next one runs.

    Sessions share whole storages or nothing, so between sessions equal spans are the only overlap.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holdings: dict[str, Holding] = {}
        self._exclusive: dict[str, Counter[str]] = {}
        self._holders: dict[Span, set[str]] = {}
        self._totals: Counter[str] = Counter()
        self._peaks: Counter[str] = Counter()

    def total(self, device: str) -> int:
        return self._totals[device]

    def peak(self, device: str) -> int:
        """The largest total since `reset_peak`. As a session changes, its old and its new state both count."""
        return self._peaks[device]

    def reset_peak(self, device: str) -> None:
        self._peaks[device] = self._totals[device]

    def nbytes(self, session_id: str, device: str) -> int:
        return self._holdings.get(session_id, _NOTHING).nbytes.get(device, 0)

    def nbytes_in_all(self, session_id: str) -> int:
        return sum(self._holdings.get(session_id, _NOTHING).nbytes.values())

    def exclusive(self, session_id: str, device: str) -> int:
        return self._exclusive[session_id][device] if session_id in self._exclusive else 0

    def growth(self, session_id: str, holding: Holding) -> Counter[str]:
        """By how much each device's total would change if this were recorded."""
        change = covered(span for span in holding.spans if span not in self._holders)
        change.subtract(covered(self.released(session_id, holding)))
        return change

    def released(self, session_id: str, holding: Holding) -> set[Span]:
        """The spans that no session would hold any more if this were recorded."""
        dropped = self._holdings.get(session_id, _NOTHING).spans - holding.spans
        return {span for span in dropped if len(self._holders[span]) == 1}

    def unheld(self, spans: set[Span]) -> list[Span]:
        return [span for span in spans if span not in self._holders]

    def record(self, session_id: str, holding: Holding) -> None:
        with self._lock:
            before = self._holdings.get(session_id, _NOTHING).spans
            self._exclusive.setdefault(session_id, Counter())
            for span in holding.spans - before:
                self._toggle(session_id, span)
            self._peaks |= self._totals
            for span in before - holding.spans:
                self._toggle(session_id, span)
            self._holdings[session_id] = holding

    def forget(self, session_id: str) -> None:
        self.record(session_id, _NOTHING)
        with self._lock:
            del self._holdings[session_id]
            del self._exclusive[session_id]

    def report(self) -> tuple[dict[str, int], dict[str, dict[str, Any]]]:
        """The total for each device, and each session's bytes."""
        with self._lock:  # A step waits for it, so only copies are made here.
            totals = dict(+self._totals)
            holdings = self._holdings.copy()
            exclusive = {session_id: dict(nbytes) for session_id, nbytes in self._exclusive.items()}
        return totals, {session_id: _account(each, exclusive[session_id]) for session_id, each in holdings.items()}

    def _toggle(self, session_id: str, span: Span) -> None:
        """Add a session to a span's holders, or take it from them."""
        holders = self._holders.setdefault(span, set())
        self._credit(holders, span, -1)
        holders ^= {session_id}
        self._credit(holders, span, +1)
        if not holders:
            del self._holders[span]

    def _credit(self, holders: set[str], span: Span, sign: int) -> None:
        """Add or take back what a span with these holders contributes."""
        if holders:
            self._totals[span.device] += sign * span.nbytes
        if len(holders) == 1:
            (only_holder,) = holders
            self._exclusive[only_holder][span.device] += sign * span.nbytes


def _account(holding: Holding, exclusive: dict[str, int]) -> dict[str, Any]:
    return {
        "nbytes": holding.nbytes,
        "exclusive_nbytes": {device: exclusive.get(device, 0) for device in holding.nbytes},
        "shared_nbytes": {device: nbytes - exclusive.get(device, 0) for device, nbytes in holding.nbytes.items()},
        "items": holding.items,
    }
