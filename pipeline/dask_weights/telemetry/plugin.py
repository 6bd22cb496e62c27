"""The scheduler's memory of loads and of the models that they left in place."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distributed.diagnostics.plugin import SchedulerPlugin

from dask_weights.telemetry import dashboard, metrics
from dask_weights.telemetry.record import TOPIC, LoadRecord, Snapshot

if TYPE_CHECKING:
    from distributed import Scheduler

logger = logging.getLogger(__name__)


class Telemetry(SchedulerPlugin):
    """Keeps every running load and the `history` that ended last."""

    name = "dask-weights-telemetry"
    idempotent = True

    def __init__(self, history: int = 50) -> None:
        self.history = history
        self.loads: dict[str, LoadRecord] = {}  # oldest first
        self.models: dict[str, Mapping[str, Any]] = {}
        self._ended: dict[str, None] = {}  # in the order of their ends
        self.ledger = metrics.Ledger()
        self._scheduler: Scheduler | None = None

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers["weights_stats"] = self.stats

        def current() -> Any:
            # Routes cannot be removed, so they must outlive this instance and serve its successor.
            return scheduler.plugins.get(Telemetry.name) or Telemetry()

        for view in (dashboard, metrics):
            try:
                view.install(scheduler, current)
            except Exception:  # they lean on Dask's private parts, and a load must not fail for a view
                logger.warning("Could not install %s; loads work without it.", view.__name__, exc_info=True)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC and isinstance(msg, dict):
            load = msg.get("load")
            if isinstance(load, str) and load in self.loads:
                self.loads[load].apply(msg)

    def begin(self, description: Mapping[str, Any]) -> LoadRecord:
        load = description["load"]
        if load not in self.loads:
            self.loads[load] = LoadRecord(description, self._worker_name)
        return self.loads[load]

    def _worker_name(self, node: str) -> str | None:
        worker = self._scheduler and self._scheduler.workers.get(node)
        return str(worker.name) if worker and worker.name not in (None, node) else None

    def end(self, load: str, error: str | None = None) -> Snapshot:
        record = self.loads[load]
        record.end(error)
        self._ended[load] = None
        while len(self._ended) > self.history:
            self._evict(next(iter(self._ended)))
        return record.snapshot()

    def _evict(self, load: str) -> None:
        del self._ended[load]
        self.ledger.retire(self.loads.pop(load))

    def hold(self, model: str, info: Mapping[str, Any]) -> None:
        self.models[model] = info

    def drop(self, model: str) -> None:
        self.models.pop(model, None)

    def stats(self, load: str | None = None) -> dict[str, list[Any]]:
        """The scheduler's `weights_stats` handler: every load that is remembered, or the one named."""
        records = [record for record in self.loads.values() if load in (None, record.load)]
        return {"loads": [record.snapshot() for record in records], "models": list(self.models.values())}
