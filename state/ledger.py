"""A running account of who holds which storage, so that reading it never walks a session."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from worldsvc.state.accounting import Span, covered, spans
from worldsvc.state.session import SessionState


@dataclass
class _Account:
    spans: set[Span] = field(default_factory=set)
    nbytes: dict[str, int] = field(default_factory=dict)
    items: dict[str, int] = field(default_factory=dict)
    exclusive: Counter[str] = field(default_factory=Counter)


class Ledger:
    """Updated when an operation commits, and readable from another thread while the next one runs.

    Sessions share whole storages or nothing, so between sessions equal spans are the only overlap.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accounts: dict[str, _Account] = {}
        self._holders: dict[Span, set[str]] = {}
        self._totals: Counter[str] = Counter()

    def record(self, session_id: str, session: SessionState) -> None:
        held: set[Span] = set()
        items: dict[str, int] = {}
        for name, value in session.items().items():
            if new := spans(value) - held:  # What two items share is listed under the first.
                items[name] = sum(covered(new).values())
                held |= new
        with self._lock:
            account = self._accounts.setdefault(session_id, _Account())
            for span in account.spans - held:
                self._release(session_id, span)
            for span in held - account.spans:
                self._hold(session_id, span)
            account.spans, account.items, account.nbytes = held, items, dict(covered(held))

    def forget(self, session_id: str) -> None:
        with self._lock:
            if session_id in self._accounts:
                for span in self._accounts[session_id].spans:
                    self._release(session_id, span)
                del self._accounts[session_id]

    def report(self) -> tuple[dict[str, int], dict[str, dict[str, Any]]]:
        """The total for each device, and each session's `nbytes`, `exclusive_nbytes` and `items`."""
        with self._lock:
            return dict(+self._totals), {
                session_id: {
                    "nbytes": account.nbytes,
                    "exclusive_nbytes": {device: account.exclusive[device] for device in account.nbytes},
                    "items": account.items,
                }
                for session_id, account in self._accounts.items()
            }

    def _hold(self, session_id: str, span: Span) -> None:
        holders = self._holders.setdefault(span, set())
        self._credit(holders, span, -1)
        holders.add(session_id)
        self._credit(holders, span, +1)

    def _release(self, session_id: str, span: Span) -> None:
        holders = self._holders[span]
        self._credit(holders, span, -1)
        holders.remove(session_id)
        self._credit(holders, span, +1)
        if not holders:
            del self._holders[span]

    def _credit(self, holders: set[str], span: Span, sign: int) -> None:
        """Add or take back what a span with these holders contributes."""
        if holders:
            self._totals[span.device] += sign * span.nbytes
        if len(holders) == 1:
            self._accounts[next(iter(holders))].exclusive[span.device] += sign * span.nbytes
