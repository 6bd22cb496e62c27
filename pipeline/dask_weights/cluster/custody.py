"""The scheduler plugin that knows which worker holds which rank, and frees what nobody owns any more."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.metrics import time

from dask_weights import __version__
from dask_weights.cluster.dask_private import cancel_on_scheduler
from dask_weights.cluster.graph import KEY_PREFIX
from dask_weights.cluster.tasks import SEALED_TOPIC
from dask_weights.telemetry.plugin import Telemetry
from dask_weights.telemetry.scheduler_http import dashboard_prefix

logger = logging.getLogger(__name__)

Info = dict[str, Any]  # a model as `Lease.info` describes it
_ANSWER_SECONDS = 3.0  # for a worker that seems alive
_QUIET_SECONDS = 10.0  # without a heartbeat, after which it is not waited for


@dataclass
class _Model:
    info: Info
    owner: str | None  # a client's id
    orphaned: Info | None  # what the model becomes if its owner goes; None frees it
    load: str | None = None  # the one under way
    unsealed: set[int] | None = None  # of a load that no client supervises


class Custody(SchedulerPlugin):
    """Handlers answer with `{"error": ...}` rather than raise, which would log a traceback here."""

    name = "dask-weights-custody"
    idempotent = True

    def __init__(self) -> None:
        self.models: dict[str, _Model] = {}
        self._background: set[asyncio.Task[Any]] = set()

    def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.telemetry: Telemetry = scheduler.plugins[Telemetry.name]
        for handler in (
            self.workers,
            self.hold,
            self.poll,
            self.move,
            self.end,
            self.release,
            self.resident,
            self.locate,
        ):
            scheduler.handlers[f"weights_{handler.__name__}"] = handler
        scheduler.set_metadata(["dask-weights"], __version__)  # tells any client that those exist

    def workers(self) -> dict[str, float]:
        """Running workers, with the seconds since each was heard from."""
        return {ws.address: time() - ws.last_seen for ws in self.scheduler.running}

    async def hold(
        self,
        info: Info,
        owner: str,
        orphaned: Info | None,
        new: bool,
        begin: Info | None = None,
        supervised: bool = True,
    ) -> Info:
        """Record a model's present ranks and state, and the load that `begin` describes."""
        model = self.models.get(info["model"])
        if model is None and not new:
            return {"error": "The model was unloaded."}
        if model is None and info["name"] is not None and self._named(info["name"]):
            return {"error": f"A model named {info['name']!r} exists. Unload it or choose another name."}
        model = self.models.setdefault(info["model"], _Model(info, owner, orphaned))
        model.orphaned = orphaned
        if begin is not None:
            self.telemetry.begin(begin)
            model.load = begin["load"]
        model.unsealed = None if supervised else {rank["rank"] for rank in info["ranks"]}
        await self._become(model, info)
        return {}

    def poll(self, model: str, load: str | None = None, snapshot: bool = False) -> Info:
        """Each rank's node as [rank, condition, seconds since it was heard from], and the load's progress."""
        if model not in self.models:
            return {"error": "The model was unloaded."}
        ranks = self.models[model].info["ranks"]
        answer: Info = {"nodes": [[rank["rank"], *self._condition(rank["node"])] for rank in ranks]}
        if record := self.telemetry.loads.get(load or ""):
            answer |= {"activity": record.activity, "snapshot": record.snapshot() if snapshot else None}
        return answer

    def move(self, load: str, rank: int, node: str, host: str, reason: str) -> Info:
        if record := self.telemetry.loads.get(load):
            record.move(rank, node, host, reason)
        return {}

    def end(self, model: str, load: str, error: str | None) -> Info:
        if held := self.models.get(model):
            held.load = None
            if error is not None:
                for node, slots in _by_node(held.info["ranks"]).items():
                    self._tell(node, "weights-stop", slots)
        return {"snapshot": self.telemetry.end(load, error) if load in self.telemetry.loads else None}

    async def release(self, model: str | None = None, name: str | None = None) -> Info:
        held = self.models.get(model) if model else self._named(name)
        if held is None:
            return {} if model else self._unknown(name)
        await self._abandon(held, None, "The model was closed.")
        return {}

    def resident(self) -> list[Info]:
        return [self._shown(model.info) for model in self.models.values() if model.info["name"] is not None]

    async def locate(self, name: str, rank: int) -> Info:
        """The handle by which a process on the same host maps a rank's shard."""
        model = self._named(name)
        if model is None:
            return self._unknown(name)
        info = model.info
        if not 0 <= rank < len(info["ranks"]):
            return {"error": f"Model {name!r} has ranks 0 to {len(info['ranks']) - 1}, not {rank}."}
        place = info["ranks"][rank]
        if self._condition(place["node"])[0] == "dead":
            return {
                "error": f"Rank {rank} of {name!r} was lost with {place['node']}. Repair or load it again."
            }
        handle = info["state"] == "ready" and await self._ask(
            place["node"], "weights_handle", slot=place["slot"]
        )
        if not handle:
            state = "not answering or about to be reloaded" if info["state"] == "ready" else info["state"]
            return {"error": f"Rank {rank} of {name!r} cannot be attached now: it is {state}."}
        return {"handle": handle, "layout": info["layout"]}

    def remove_client(self, scheduler: Any, client: str) -> None:
        for model in [model for model in self.models.values() if model.owner == client]:
            model.owner = None
            self._later(self._abandon(model, model.orphaned, "Its client went away."))

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        for model in self.models.values():
            lost = [rank["rank"] for rank in model.info["ranks"] if rank["node"] == worker]
            if lost:
                self.telemetry.hold(model.info["model"], self._shown(model.info))
            if lost and scheduler.status == Status.running:
                label = model.info["name"] or model.info["source"]
                logger.warning(
                    "Worker %s left with rank %s of %r; model.repair() restores it.", worker, lost, label
                )

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """A worker with a shard looks idle to Dask, but adaptive scaling must not take it."""
        held = {rank["node"] for model in self.models.values() for rank in model.info["ranks"]}
        return [ws for ws in workers if ws.address not in held]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """A task pinned to a dead worker would wait for ever."""
        if finish == "no-worker" and isinstance(key, tuple) and str(key[0]).startswith(KEY_PREFIX):
            nodes = self.scheduler.tasks[key].worker_restrictions or ()
            if nodes and not any(node in self.scheduler.workers for node in nodes):
                message = f"Rank {key[1]} was lost with worker {', '.join(nodes)}."
                asyncio.get_running_loop().call_soon(cancel_on_scheduler, self.scheduler, key, message)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == SEALED_TOPIC:
            for model in self.models.values():
                if model.unsealed and model.load == msg["load"]:
                    model.unsealed.discard(msg["rank"])
                    if not model.unsealed:
                        self.end(model.info["model"], msg["load"], None)
                        self._later(self._become(model, model.info | {"state": "ready"}))

    async def _abandon(self, model: _Model, becomes: Info | None, reason: str) -> None:
        if model.load is not None:
            self.end(model.info["model"], model.load, reason)
        await self._become(model, becomes)

    async def _become(self, model: _Model, info: Info | None) -> None:
        """Change the record at once, and then free the slots that it no longer lists."""
        before, identity = model.info["ranks"], model.info["model"]
        if info is None or identity not in self.models:
            info = None
            self.models.pop(identity, None)
            self.telemetry.drop(identity)
        else:
            model.info = info
            self.telemetry.hold(identity, self._shown(info))
        kept = {rank["slot"] for rank in info["ranks"]} if info else set()
        dropped = _by_node(rank for rank in before if rank["slot"] not in kept)
        await asyncio.gather(*[self._free(node, slots) for node, slots in dropped.items()])

    async def _free(self, node: str, slots: list[str]) -> None:
        if not await self._ask(node, "weights_release", slots=slots):
            # The worker's stream keeps this for as long as the worker is frozen.
            self._tell(node, "weights-release", slots)

    async def _ask(self, node: str, op: str, **fields: Any) -> Any:
        condition, quiet = self._condition(node)
        if condition != "dead" and quiet < _QUIET_SECONDS:
            with suppress(OSError, TimeoutError):
                return await asyncio.wait_for(
                    getattr(self.scheduler.rpc(node), op)(**fields), _ANSWER_SECONDS
                )
        return None

    def _tell(self, node: str, op: str, slots: list[str]) -> None:
        if node in self.scheduler.workers:
            self.scheduler.worker_send(node, {"op": op, "slots": slots})

    def _condition(self, node: str) -> tuple[str, float]:
        ws = self.scheduler.workers.get(node)
        if ws is None or ws.status in (Status.closing, Status.closed):
            return "dead", 0.0
        return {Status.closing_gracefully: "retiring", Status.paused: "paused"}.get(
            ws.status, "running"
        ), time() - ws.last_seen

    def _shown(self, info: Info) -> Info:
        ranks = [{**rank, "alive": self._condition(rank["node"])[0] != "dead"} for rank in info["ranks"]]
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


def _by_node(ranks: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    slots = defaultdict(list)
    for rank in ranks:
        slots[rank["node"]].append(rank["slot"])
    return slots


async def install(history: int, dask_scheduler: Any) -> tuple[str, dict[str, float], str | None]:
    """Run on the scheduler. Gives its version of the package, its workers and its dashboard's prefix."""
    for plugin in (Telemetry(history), Custody()):
        await dask_scheduler.register_scheduler_plugin(plugin, plugin.name, idempotent=True)
    return __version__, dask_scheduler.plugins[Custody.name].workers(), dashboard_prefix(dask_scheduler)
