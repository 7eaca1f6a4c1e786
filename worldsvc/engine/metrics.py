"""Prometheus metrics. Events are counted as they happen, and levels are read from `/stats`."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_BYTE_USES = ("weights", "offload", "session_state", "workspace", "borrowed", "unexplained", "budget")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        labels = ["kind", "model", "stage"]
        self._seconds = Histogram("worldsvc_seconds", "Time by stage.", labels, buckets=_SECONDS, registry=registry)
        self.refusals = Counter("worldsvc_refusals", "Requests that got an error.", ["code"], registry=registry)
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
        self._seconds.labels(kind, record["tag"], "total").observe(record["total_duration_ms"] / 1000)
        for stage in record["stages"]:
            self._seconds.labels(kind, record["tag"], stage["name"]).observe(stage["execution_time_ms"] / 1000)

    def render(self, stats: Mapping[str, Any]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Levels(stats))


class _Levels(Collector):
    def __init__(self, stats: Mapping[str, Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        yield self._bytes()
        yield self._sessions()
        yield from self._time()
        queued = GaugeMetricFamily("worldsvc_queued", "Work that is waiting or running.", labels=["queue"])
        queued.add_metric(["steps"], self._over_workers("queued"))
        queued.add_metric(["jobs"], len(self._stats["jobs"]))
        yield queued
        yield GaugeMetricFamily("worldsvc_workers_alive", "Workers that answer.", self._over_workers("alive"))
        yield GaugeMetricFamily("worldsvc_stale", "1 while some figures are not up to date.", self._stats["stale"])
        yield self._moves()
        yield CounterMetricFamily(
            "worldsvc_out_of_memory_errors",
            "Tries of any work that ran out of memory.",
            self._over_workers("out_of_memory_errors"),
        )
        restarts = self._over_workers("restarts")
        yield CounterMetricFamily("worldsvc_worker_restarts", "Workers that were replaced.", restarts)

    def _over_workers(self, key: str) -> int:
        return sum(worker[key] for worker in self._stats["workers"])

    def _bytes(self) -> Metric:
        family = GaugeMetricFamily("worldsvc_bytes", "Bytes by device, or on disk.", labels=["device", "use"])
        places = {**self._stats["devices"], "disk": self._stats["disk"]}
        for name, place in places.items():
            for use in _BYTE_USES:
                if use in place:
                    family.add_metric([name, use], place[use])
        return family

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

    def _moves(self) -> Metric:
        family = CounterMetricFamily("worldsvc_moves", "Sessions that moved to a tier.", labels=["tier"])
        by_tier: collections.Counter[str] = collections.Counter()
        for worker in self._stats["workers"]:
            by_tier.update(worker["moves"])
        for tier, count in by_tier.items():
            family.add_metric([tier], count)
        return family
