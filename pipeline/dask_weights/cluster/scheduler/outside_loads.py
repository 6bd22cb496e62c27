"""The scheduler plugin for loads whose ranks are not its workers, and that it only hears about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from dask_weights.telemetry.plugin import Telemetry
from dask_weights.telemetry.record import TOPIC

JOIN_SECONDS = 120.0  # from when a rank is done until every other one must have been heard of


@dataclass
class _Attendance:
    absent: set[int]
    present: dict[int, str] = field(default_factory=dict)  # rank -> its client


class OutsideLoads(SchedulerPlugin):
    """The first rank to join opens the record. It ends when the last has left, or with the first failure."""

    name = "dask-weights-outside-loads"
    idempotent = True

    def __init__(self) -> None:
        self._loads: dict[str, _Attendance] = {}

    def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.telemetry: Telemetry = scheduler.plugins[Telemetry.name]
        for handler in (self.join, self.report, self.leave):
            scheduler.handlers[f"weights_{handler.__name__}"] = handler

    def join(self, description: dict[str, Any], planned: dict[str, Any], owner: str) -> dict[str, Any]:
        load, rank = description["load"], planned["rank"]
        if load not in self.telemetry.loads:
            self._loads[load] = _Attendance({each["rank"] for each in description["ranks"]})
        self.telemetry.begin(description).replan(planned)
        if attendance := self._loads.get(load):
            attendance.absent.discard(rank)
            attendance.present[rank] = owner
        return {}

    def report(self, events: list[dict[str, Any]]) -> dict[str, Any]:
        for event in events:
            self.telemetry.log_event(TOPIC, event)
        return {}

    def leave(self, load: str, rank: int, error: str | None) -> dict[str, Any]:
        if attendance := self._loads.get(load):
            attendance.present.pop(rank, None)
            if error is None:
                self.telemetry.loads[load].settle(rank)
            if error is not None or not (attendance.present or attendance.absent):
                self._end(load, error and f"Rank {rank}: {error}")
            elif attendance.absent:
                self.scheduler.loop.call_later(JOIN_SECONDS, self._give_up, load)
        return {}

    def remove_client(self, scheduler: Any, client: str) -> None:
        for load, attendance in list(self._loads.items()):
            for rank in [rank for rank, owner in attendance.present.items() if owner == client]:
                self.leave(load, rank, "Its process went away.")

    def _give_up(self, load: str) -> None:
        if (attendance := self._loads.get(load)) and attendance.absent:
            self._end(load, f"These ranks never reported: {', '.join(map(str, sorted(attendance.absent)))}.")

    def _end(self, load: str, error: str | None) -> None:
        del self._loads[load]
        self.telemetry.end(load, error)
