"""Prometheus metrics. Events are counted as they happen, and levels are read from `/stats`."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from worldsvc.protocol.errors import Code

_BYTE_USES = ("weights", "offload", "session_state", "workspace", "borrowed", "unexplained", "budget")
_DISJOINT_USES = ("weights", "offload", "session_state", "in_flight", "workspace", "unexplained")
_ALERTED_CODES = (Code.INTERNAL, Code.SESSION_LOST, Code.SESSION_DAMAGED, Code.STORAGE)
_TIERS = ("device", "host", "disk")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        labels = ["kind", "model", "stage"]
        self._seconds = Histogram("worldsvc_seconds", "Time by stage.", labels, buckets=_SECONDS, registry=registry)
        self._request_seconds = Histogram(
            "worldsvc_request_seconds", "Time of whole steps and jobs.", labels[:2], buckets=_SECONDS, registry=registry
        )
        self._stage_seconds = Histogram(
            "worldsvc_stage_seconds", "Time of their parts.", labels, buckets=_SECONDS, registry=registry
        )
        self._moves = Counter("worldsvc_moves", "Sessions that moved to a tier.", ["tier"], registry=registry)
        self._out_of_memory = Counter(
            "worldsvc_out_of_memory_errors", "Tries of any work that ran out of memory.", registry=registry
        )
        self._restarts = Counter("worldsvc_worker_restarts", "Workers that were replaced.", registry=registry)
        self._counted: dict[tuple[int, Counter], tuple[int | None, int]] = {}  # By worker: its process, and its count.
        self.refusals = Counter("worldsvc_refusals", "Requests that got an error.", ["code"], registry=registry)
        for code in _ALERTED_CODES:  # Prometheus sees no increase in a series that begins at 1.
            self.refusals.labels(code)
        self.drops = Counter("worldsvc_drops", "Streamed inputs and chunks passed over.", ["what"], registry=registry)
        self.late_chunks = Counter(
            "worldsvc_late_chunks", "Chunks that missed a deadline.", ["model"], registry=registry
        )
        self.input_to_frame = Histogram(
            "worldsvc_input_to_frame_seconds",
            "From a streamed input's arrival until the first frame that shows it leaves.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )

    def observe(self, kind: str, record: Mapping[str, Any]) -> None:
        total = record["total_duration_ms"] / 1000
        self._seconds.labels(kind, record["tag"], "total").observe(total)
        self._request_seconds.labels(kind, record["tag"]).observe(total)
        for stage in record["stages"]:
            for family in (self._seconds, self._stage_seconds):
                family.labels(kind, record["tag"], stage["name"]).observe(stage["execution_time_ms"] / 1000)

    def count_workers_events(self, workers: list[dict[str, Any]]) -> None:
        """A worker's own counts start again with each process, and end with its model. Ours never fall."""
        for worker in workers:
            self._count_up(self._restarts, worker["id"], None, worker["restarts"])
            if not worker["stale"]:
                self._count_up(self._out_of_memory, worker["id"], worker["pid"], worker["out_of_memory_errors"])
                for tier in _TIERS:
                    self._count_up(self._moves.labels(tier), worker["id"], worker["pid"], worker["moves"].get(tier, 0))

    def render(self, stats: Mapping[str, Any]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Levels(stats))

    def _count_up(self, counter: Counter, worker: int, pid: int | None, count: int) -> None:
        last_pid, counted = self._counted.get((worker, counter), (pid, 0))
        counted = counted if pid == last_pid else 0
        counter.inc(max(count - counted, 0))
        self._counted[worker, counter] = pid, max(count, counted)


class _Levels(Collector):
    def __init__(self, stats: Mapping[str, Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        yield from self._bytes()
        yield self._sessions()
        yield from self._time()
        queued = GaugeMetricFamily("worldsvc_queued", "Work that is waiting or running.", labels=["queue"])
        queued.add_metric(["steps"], self._over_workers("queued"))
        queued.add_metric(["jobs"], len(self._stats["jobs"]))
        yield queued
        yield GaugeMetricFamily("worldsvc_workers_alive", "Workers that answer.", self._over_workers("alive"))
        yield GaugeMetricFamily("worldsvc_stale", "1 while some figures are not up to date.", self._stats["stale"])

    def _over_workers(self, key: str) -> int:
        return sum(worker[key] for worker in self._stats["workers"])

    def _bytes(self) -> Iterator[Metric]:
        labels = ["device", "use"]
        mixed = GaugeMetricFamily("worldsvc_bytes", "Bytes and budgets by device. They do not add up.", labels=labels)
        used = GaugeMetricFamily("worldsvc_used_bytes", "Bytes in use by device, or on disk.", labels=labels)
        budgets = GaugeMetricFamily("worldsvc_budget_bytes", "What session state may take.", labels=["device"])
        for name, place in {**self._stats["devices"], "disk": self._stats["disk"]}.items():
            for family, uses in ((mixed, _BYTE_USES), (used, _DISJOINT_USES)):
                for use in filter(place.__contains__, uses):
                    family.add_metric([name, use], place[use])
            if "budget" in place:
                budgets.add_metric([name], place["budget"])
        yield from (mixed, used, budgets)

    def _sessions(self) -> Metric:
        family = GaugeMetricFamily("worldsvc_sessions", "Sessions by tier.", labels=["tier"])
        by_tier = collections.Counter(device=0, host=0, disk=0)
        by_tier.update(session["tier"] for session in self._stats["sessions"])
        for tier, count in by_tier.items():
            family.add_metric([tier], count)
        return family

    def _time(self) -> Iterator[Metric]:
        shares = {"committed": "is promised to streams and robots", "wanted": "they need, promised or not"}
        for name, meaning in shares.items():
            family = GaugeMetricFamily(
                f"worldsvc_{name}_time", f"The share of a device's time that {meaning}.", labels=["device"]
            )
            for device, figures in self._stats["devices"].items():
                if f"{name}_time" in figures:
                    family.add_metric([device], figures[f"{name}_time"])
            yield family
        # Only sessions that have been late get a series, because there may be thousands.
        late = CounterMetricFamily(
            "worldsvc_session_late_chunks", "Late chunks by session.", labels=["owner", "session"]
        )
        for session in self._stats["sessions"]:
            if session.get("late_chunks"):
                late.add_metric([session["owner"], session["id"]], session["late_chunks"])
        yield late
