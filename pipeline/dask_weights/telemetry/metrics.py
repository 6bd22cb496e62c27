"""The `dask_weights_*` series on the scheduler's /metrics: the statistics, summed over all loads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dask_weights.telemetry import scheduler_http
from dask_weights.telemetry.record import LoadRecord
from dask_weights.telemetry.statistics import distributed_stats

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_weights.telemetry.plugin import Telemetry

PREFIX = "dask_weights_"
MAX_LABELS = 24  # values a series; later ones count as "other"

# A series takes the name of its field in DistributedStats: field -> (label if it is a dict, help).
_FIELDS: dict[str, tuple[str | None, str]] = {
    "successful_loads": (None, "Load tasks that succeeded"),
    "failed_loads": (None, "Load tasks that failed"),
    "bytes_transferred": (None, "Weight bytes read from the source and its mirrors"),
    "bytes_by_origin": ("origin", "Weight bytes read, by copy of the checkpoint"),
    "bytes_from_cache": (None, "Bytes read from a node's chunk cache"),
    "bytes_from_peers": (None, "Bytes received from other workers"),
    "bytes_reused": (None, "Bytes that a reload found unchanged"),
    "bytes_verified": (None, "Bytes checked against their digests"),
    "cache_hits": (None, "Chunks found in the cache"),
    "cache_misses": (None, "Chunks not found in the cache"),
    "requests": (None, "Requests to storage"),
    "retries_by_cause": ("cause", "Requests made again"),
    "moves": (None, "Times that a rank started again on another node"),
    "phase_seconds": ("phase", "Seconds in each phase, summed over reader threads"),
}
_COUNTERS = _FIELDS | {
    "load_time_seconds": (None, "Seconds of the load tasks that succeeded"),
    "loads_ended": ("state", "Loads, reloads, repairs and scalings that ended"),
}

Sample = tuple[str, str | None]  # a counter's name and its label's value


class Ledger:
    """Counters that only ever take increments, so that forgetting a load cannot lower them."""

    def __init__(self) -> None:
        self.values: dict[str, dict[str | None, float]] = {
            name: {} if label else {None: 0} for name, (label, _) in _COUNTERS.items()
        }
        self._entered: dict[str, dict[Sample, float]] = {}  # by load

    def enter(self, record: LoadRecord) -> None:
        """Add what the load has counted since it was last entered."""
        entered = self._entered.setdefault(record.load, {})
        for (name, label), amount in _samples(record):
            more = amount - entered.get((name, label), 0)
            if more > 0:
                entered[name, label] = amount
                series = self.values[name]
                key = label if label in series or len(series) < MAX_LABELS else "other"
                series[key] = series.get(key, 0) + more

    def retire(self, record: LoadRecord) -> None:
        self.enter(record)
        del self._entered[record.load]


def _samples(record: LoadRecord) -> Iterator[tuple[Sample, float]]:
    stats = distributed_stats(record.totals())
    for name, (label, _) in _FIELDS.items():
        value = getattr(stats, name)
        for key, amount in value.items() if label else [(None, value)]:
            yield (name, key), amount
    yield ("load_time_seconds", None), stats.total_load_time
    if record.state != "loading":
        yield ("loads_ended", record.state), 1


class _Collector:
    def __init__(self, telemetry: Telemetry) -> None:
        self.telemetry = telemetry

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily

        ledger = self.telemetry.ledger
        for record in self.telemetry.loads.values():
            ledger.enter(record)
        for name, (label, text) in _COUNTERS.items():
            yield _family(CounterMetricFamily, name, text, label, ledger.values[name].items())
        yield from self._gauges()

    def _gauges(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily as Gauge

        running = [record.totals() for record in self.telemetry.loads.values() if record.state == "loading"]
        pending = sum(load["bytes_kept"] - load["placed_bytes"] for load in running)
        states = Counter(dict.fromkeys(("loading", "ready", "degraded", "unusable"), 0))
        held = Counter(cpu=0, cuda=0)
        for model in self.telemetry.models.values():
            states[model["state"]] += 1
            for rank in model["ranks"]:
                if rank["alive"]:
                    held[rank["device"].partition(":")[0]] += rank["bytes_kept"]
        yield _family(Gauge, "loads_running", "Loads under way", None, [(None, len(running))])
        yield _family(Gauge, "bytes_pending", "Bytes that they have yet to place", None, [(None, pending)])
        yield _family(Gauge, "models", "Models in memory", "state", states.items())
        yield _family(Gauge, "resident_bytes", "Bytes that their live ranks hold", "device", held.items())


def _family(
    kind: type, name: str, text: str, label: str | None, samples: Iterable[tuple[str | None, float]]
) -> Any:
    family = kind(PREFIX + name, text, labels=[label] if label else [])
    for value, amount in samples:
        family.add_metric([value] if label else [], amount)
    return family


def exposition(telemetry: Telemetry) -> bytes:
    """Our series in Prometheus's text format."""
    from prometheus_client import CollectorRegistry, generate_latest

    registry = CollectorRegistry()
    collector: Any = _Collector(telemetry)
    registry.register(collector)
    return generate_latest(registry)


def install(scheduler: Scheduler, current: Callable[[], Telemetry]) -> None:
    scheduler_http.extend_metrics(scheduler, lambda: exposition(current()))
