"""The scheduler plugin that knows which worker holds which rank, and frees what nobody owns any more."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin

from dask_weights import __version__
from dask_weights.cluster.names import INSTALLED_KEY, SEALED_TOPIC
from dask_weights.cluster.scheduler.operation_registry import CLIENT_LEFT, OperationRegistry
from dask_weights.cluster.scheduler.worker_monitor import WorkerMonitor
from dask_weights.telemetry.plugin import Telemetry

logger = logging.getLogger(__name__)

Info = dict[str, Any]  # a model as `ModelState.describe` gives it, or one of its ranks

_UNLOADED = {"error": "The model was unloaded, or freed when its client lost the scheduler. Load it again."}


@dataclass
class _Model:
    info: Info
    frozen_after: float
    owner: str | None = None  # a client's id
    orphaned: Info | None = None  # what the model becomes if its owner goes; None frees it
    load: str | None = None  # the one under way
    supervised: bool = True  # whether a client will end that load
    sealed: set[str] = field(default_factory=set)  # the slots that it has filled
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # `load` or `sealed` has
    # Slots that were lost or freed. Their address proves nothing: a worker may return to it, empty.
    gone: set[str] = field(default_factory=set)


class ModelRegistry(SchedulerPlugin):
    """Handlers answer with `{"error": ...}` rather than raise, which would log a traceback here."""

    name = "dask-weights-models"
    idempotent = True

    def __init__(self) -> None:
        self.models: dict[str, _Model] = {}
        self._background: set[asyncio.Task[Any]] = set()

    def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.telemetry: Telemetry = scheduler.plugins[Telemetry.name]
        self.monitor: WorkerMonitor = scheduler.plugins[WorkerMonitor.name]
        self.operations: OperationRegistry = scheduler.plugins[OperationRegistry.name]
        changes = (self.hold, self.end, self.release)
        for handler in (*changes, self.poll, self.wait_sealed, self.resident, self.locate):
            scheduler.handlers[f"weights_{handler.__name__}"] = handler
        self.restart(scheduler)

    def restart(self, scheduler: Any) -> None:
        """Tell any client that the handlers exist; again after `Client.restart`, which clears metadata."""
        scheduler.set_metadata([INSTALLED_KEY], __version__)

    async def hold(
        self,
        info: Info,
        owner: str,
        orphaned: Info | None,
        new: bool,
        frozen_after: float,
        begin: Info | None = None,
        supervised: bool = True,
        end: str | None = None,
    ) -> Info:
        """Record a model's present ranks and state. It may `begin` a load, or `end` one that went well."""
        model = self.models.get(info["model"])
        if (model is None and not new) or owner not in self.scheduler.clients:
            return _UNLOADED
        if model is None and self._named(info["name"]):
            return {"error": f"A model named {info['name']!r} exists. Unload it or choose another name."}
        model = self.models.setdefault(info["model"], _Model(info, frozen_after))
        model.owner, model.orphaned, model.frozen_after = owner, orphaned, frozen_after
        if begin is not None:
            self.operations.begin(begin, owner)
            model.load, model.supervised, model.sealed = begin["load"], supervised, set()
        answer = {} if end is None else self.end(info["model"], end, None)
        await self._become(model, info)
        return answer

    def poll(self, model: str, load: str | None = None, snapshot: bool = False) -> Info:
        """By slot, its worker's condition and seconds of silence; and the load's progress."""
        held = self.models.get(model)
        if held is None:
            return _UNLOADED
        slots = {rank["slot"]: self._condition(held, rank) for rank in held.info["ranks"]}
        return {"slots": slots} | self.operations.progress(load, snapshot)

    async def wait_sealed(self, model: str, load: str, slots: list[str]) -> Info:
        """Answers the moment that `load` has sealed all of the slots, unless one of them is lost by then."""
        held = self.models.get(model)
        while held is not None and held.load == load:
            if held.sealed.issuperset(slots) and held.gone.isdisjoint(slots):
                return {}
            held.changed.clear()
            await held.changed.wait()
        return _UNLOADED

    def end(self, model: str, load: str, error: str | None) -> Info:
        if held := self.models.get(model):
            held.load = None
            held.changed.set()
            if error is not None:
                self._tell(held, "stop")
        return self.operations.finish(load, error)

    async def release(self, model: str | None = None, name: str | None = None) -> Info:
        held = self.models.get(model) if model else self._named(name)
        if held is None:
            return {} if model else self._unknown(name)
        await self._abandon(held, None, "The model was closed.")
        return {}

    def resident(self) -> list[Info]:
        return [self._shown(model) for model in self.models.values() if model.info["name"] is not None]

    async def locate(self, name: str, rank: int) -> Info:
        """The handle by which a process on the same host maps a rank's shard."""
        model = self._named(name)
        if model is None:
            return self._unknown(name)
        info = model.info
        if not 0 <= rank < len(info["ranks"]):
            return {"error": f"Model {name!r} has ranks 0 to {len(info['ranks']) - 1}, not {rank}."}
        node, slot = info["ranks"][rank]["node"], info["ranks"][rank]["slot"]
        if self._condition(model, info["ranks"][rank])[0] == "dead":
            return {"error": f"Rank {rank} of {name!r} was lost with {node}. Repair or load it again."}
        ready = info["state"] == "ready"
        handle = ready and await self.monitor.ask(node, "handle", model.frozen_after, slot=slot)
        if not handle:
            state = "not answering or about to be reloaded" if ready else info["state"]
            return {"error": f"Rank {rank} of {name!r} cannot be attached now: it is {state}."}
        return {"handle": handle, "layout": info["layout"]}

    def remove_client(self, scheduler: Any, client: str) -> None:
        for model in [model for model in self.models.values() if model.owner == client]:
            model.owner = None
            if model.orphaned is not None and model.orphaned["state"] == "ready":
                self._tell(model, "publish")  # it may have been withdrawn for a reload that never began
            self._later(self._abandon(model, model.orphaned, CLIENT_LEFT))

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        for model in self.models.values():
            lost = [rank for rank in _kept(model) if rank["node"] == worker]
            model.gone.update(rank["slot"] for rank in lost)
            if lost:
                self.telemetry.hold(model.info["model"], self._shown(model))
            if lost and scheduler.status == Status.running:
                logger.warning(
                    "Worker %s left with rank %s of %r; model.repair() restores it.",
                    worker,
                    ", ".join(str(rank["rank"]) for rank in lost),
                    model.info["name"] or model.info["source"],
                )

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """A worker with a shard looks idle to Dask, but adaptive scaling must not take it."""
        held = {rank["node"] for model in self.models.values() for rank in _kept(model)}
        return [ws for ws in workers if ws.address not in held]

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != SEALED_TOPIC:
            return
        for model in self.models.values():
            if model.load == msg["load"]:
                model.sealed.add(msg["slot"])
                model.changed.set()
                if not model.supervised and len(model.sealed) == len(model.info["ranks"]):
                    self.end(model.info["model"], msg["load"], None)
                    self._later(self._become(model, model.info | {"state": "ready"}))

    async def _abandon(self, model: _Model, becomes: Info | None, reason: str) -> None:
        if model.load is not None:
            self.end(model.info["model"], model.load, reason)
        await self._become(model, becomes)

    async def _become(self, model: _Model, info: Info | None) -> None:
        """Change the record at once, and then free the slots that it no longer lists."""
        identity = model.info["model"]
        info = info if identity in self.models else None
        listed = {rank["slot"] for rank in info["ranks"]} if info else set()
        dropped = [rank for rank in _kept(model) if rank["slot"] not in listed]
        model.gone.update(rank["slot"] for rank in dropped)
        if info is None:
            self.models.pop(identity, None)
            self.telemetry.drop(identity)
        else:
            model.info = info
            model.gone.update(r["slot"] for r in info["ranks"] if r["node"] not in self.scheduler.workers)
            self.telemetry.hold(identity, self._shown(model))
        await asyncio.gather(*[self._free(model, node, slots) for node, slots in _by_node(dropped).items()])

    async def _free(self, model: _Model, node: str, slots: list[str]) -> None:
        if not await self.monitor.ask(node, "release", model.frozen_after, slots=slots):
            self.monitor.tell(node, "release", slots=slots)

    def _tell(self, model: _Model, op: str) -> None:
        for node, slots in _by_node(_kept(model)).items():
            self.monitor.tell(node, op, slots=slots)

    def _condition(self, model: _Model, rank: Info) -> tuple[str, float]:
        return ("dead", 0.0) if rank["slot"] in model.gone else self.monitor.condition(rank["node"])

    def _shown(self, model: _Model) -> Info:
        info = model.info
        ranks = [rank | {"alive": self._condition(model, rank)[0] != "dead"} for rank in info["ranks"]]
        degraded = info["state"] == "ready" and not all(rank["alive"] for rank in ranks)
        return info | {"ranks": ranks, "state": "degraded" if degraded else info["state"]}

    def _named(self, name: str | None) -> _Model | None:
        return next((model for model in self.models.values() if name and model.info["name"] == name), None)

    def _unknown(self, name: str | None) -> Info:
        names = ", ".join(repr(info["name"]) for info in self.resident()) or "none"
        return {"error": f"No model named {name!r} is resident. Resident models: {names}."}

    def _later(self, work: Any) -> None:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _kept(model: _Model) -> list[Info]:
    return [rank for rank in model.info["ranks"] if rank["slot"] not in model.gone]


def _by_node(ranks: Iterable[Info]) -> dict[str, list[str]]:
    slots = defaultdict(list)
    for rank in ranks:
        slots[rank["node"]].append(rank["slot"])
    return slots
