"""The life of a model on a cluster: load, use, reload, repair, scale, release. Runs on the client's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from time import monotonic, perf_counter
from typing import Any

from dask_weights import plugins
from dask_weights.batch import Progress
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.cluster.client.calls import Calls
from dask_weights.cluster.client.connection import in_own_thread
from dask_weights.cluster.client.load_operation import LoadOperation
from dask_weights.cluster.client.model_state import ModelState, RegistryClient
from dask_weights.cluster.client.probe import probe_cluster
from dask_weights.cluster.client.scheduler_client import POLL_SECONDS, SchedulerClient
from dask_weights.cluster.client.spares import SpareSearch
from dask_weights.cluster.client.supervisor import frozen_after, supervise
from dask_weights.cluster.worker import shard_store
from dask_weights.cluster.worker.call_task import Call
from dask_weights.config import DistributedConfig, WeightLoadingConfig
from dask_weights.errors import ModelStateError, NodeLostError, WeightsError
from dask_weights.planning.fit import Need
from dask_weights.planning.place import Placer
from dask_weights.planning.placement import Node, Placement
from dask_weights.planning.plan import LoadDistributionPlan
from dask_weights.planning.revisions import check_reloadable, with_replicas
from dask_weights.storage.scoped_options import ScopedOptions
from dask_weights.transfer.job import LoadJob, PlannedLoad


class ModelController:
    def __init__(
        self,
        scheduler: SchedulerClient,
        planned: PlannedLoad,
        distributed: DistributedConfig,
        name: str | None,
        planning_seconds: float,
    ) -> None:
        self.scheduler, self.distributed = scheduler, distributed
        self.registry = RegistryClient(scheduler, name)
        self.state = ModelState(planned.job).placed(dict(enumerate(planned.placements)))
        self.plan: LoadDistributionPlan = planned.plan()
        self.closed = False
        self._notes = planned.notes
        self._options = ScopedOptions().with_those_of(self.loading)
        self._changing = asyncio.Lock()
        self._calls = Calls(self.registry)
        self.latest = self._operation("load", self.state, range(len(self.state.slots)), planning_seconds)
        self.whole = self.latest  # the latest that took in every rank

    @property
    def loading(self) -> WeightLoadingConfig:
        return self.state.job.loading

    async def load(self, progress: Progress | None) -> None:
        try:
            await supervise(self.latest, progress)
        except BaseException:
            await self.release()
            raise
        self._adopt(self.latest.state)

    async def lost(self) -> dict[int, str]:
        self._check_open()
        return self.state.lost_ranks(await self.registry.poll(), frozen_after(self.loading))

    async def submit(self, call: Call) -> list[Any]:
        await self._calls.check_inputs(call)
        async with self._changing:
            await self._check_ready()
            return self._calls.submit(self.state, call)

    def submit_now(self, call: Call) -> list[Any]:
        """Without waiting: the scheduler cancels the future of a rank that is gone."""
        self._check_usable()
        if self._changing.locked():
            raise ModelStateError("The model is being reloaded, repaired or scaled. Wait for that first.")
        return self._calls.submit(self.state, call)

    async def run(self, call: Call) -> list[Any]:
        await self._calls.check_inputs(call)
        async with self._changing:
            await self._check_ready()
        # Nothing is awaited between the lock and the call, so no reload slips in.
        return await self._calls.run(self.state, call)

    def reload_options(self, source: Any, options: Mapping[str, Any]) -> WeightLoadingConfig:
        """The model's options for another source. Credentials carry over only to where they were for."""
        loading = replace(self.loading, **{"source": source, "mirrors": (), **options})
        return loading if "storage_options" in options else self._options.applied_to(loading)

    async def reload(self, loading: WeightLoadingConfig, full: bool, progress: Progress | None) -> None:
        async with self._changing:
            self._check_open()
            began, held = perf_counter(), self.state.job
            previous = None if full or self.state.state != "ready" else held.checkpoint

            def plan() -> LoadJob:
                checkpoint, distributed = open_checkpoint(loading, plugins.formats), self.distributed
                old = held.checkpoint, held.assignment
                check_reloadable(*old, checkpoint, distributed, loading.dtype, plugins.catalog())
                return LoadJob.of(checkpoint, loading, held.assignment, distributed.share, previous=previous)

            await self._rewrite("reload", await in_own_thread(plan), progress, perf_counter() - began)
            self._options = self._options.with_those_of(loading)

    async def repair(self, progress: Progress | None) -> list[int]:
        async with self._changing:
            held, lost = self.state, await self.lost()
            same = held.job.checkpoint, self.loading, held.job.assignment
            if held.state != "ready":
                job = await asyncio.to_thread(LoadJob.of, *same, self.distributed.share)
                await self._rewrite("repair", job, progress)
                return list(range(len(held.slots)))
            placements = await self._find_spares(lost)
            if ranks := sorted(placements):
                job = await asyncio.to_thread(LoadJob.of, *same, ranks=ranks)
                wanted = replace(held, job=job).placed(placements)
                await self._extend(self._operation("repair", wanted, ranks), progress)
            return ranks

    async def scale(self, dp: int, progress: Progress | None) -> None:
        async with self._changing:
            self._check_usable()
            before, layout = len(self.state.slots), self.state.job.assignment.layout
            if dp <= layout.dp:
                wanted = await asyncio.to_thread(self._scaled, dp, [])
                await self._calls.drain(self.loading.patience)
                return await self._settle(wanted)
            busy = self.state.slots_by_node() if self.distributed.ranks_per_device == 1 else ()
            found = await probe_cluster(self.scheduler, self.loading.device != "cpu", skip=busy)
            wanted = await asyncio.to_thread(self._scaled, dp, found.nodes)
            operation, group = (
                self._operation("scale", wanted, range(before, len(wanted.slots))),
                layout.group_size,
            )
            operation.donors = {rank: tuple(range(rank % group, before, group)) for rank in operation.ranks}
            await self._extend(operation, progress)

    async def release(self) -> None:
        self.closed = True
        # If the scheduler cannot be reached, it frees the model itself when it sees this client gone.
        with suppress(WeightsError):
            await self.registry.release()

    def _scaled(self, dp: int, nodes: list[Node]) -> ModelState:
        """The model with `dp` replicas; those added have places, and nothing in them yet."""
        held = self.state
        assignment = with_replicas(held.job.assignment, dp)
        sizes = {rank: own.nbytes for rank, own in enumerate(assignment.slices) if rank >= len(held.slots)}
        needs = {
            rank: Need(size, min(size, self.loading.tuning.staging_bytes)) for rank, size in sizes.items()
        }
        added = (
            Placer(self.distributed, nodes).replicas(assignment.layout, held.placements, needs)
            if needs
            else {}
        )
        job = LoadJob.of(held.job.checkpoint, self.loading, assignment, ranks=())
        return replace(held, job=job).placed(added)

    async def _find_spares(self, lost: Mapping[int, str]) -> dict[int, Placement]:
        """A rank whose worker thaws meanwhile keeps its place and its bytes, and is not in the result."""
        search, began = SpareSearch(self.scheduler, self.distributed), monotonic()
        try:
            while lost:
                if found := await search.place(
                    self.state, lost, monotonic() - began, 0.8 * self.loading.patience
                ):
                    return found
                await asyncio.sleep(POLL_SECONDS)
                lost = {rank: why for rank, why in (await self.lost()).items() if rank in lost}
            return {}
        finally:
            search.reset()

    async def _rewrite(
        self, kind: str, job: LoadJob, progress: Progress | None, planning_seconds: float = 0.0
    ) -> None:
        """Write over every rank in place. From the first byte until the last, the model is no version."""
        held = self.state
        await self._calls.drain(self.loading.patience)
        await self._withdraw()
        wanted = replace(held, job=job, generation=held.generation + 1, state="loading")
        operation = self._operation(kind, wanted, range(len(held.slots)), planning_seconds)
        operation.base, operation.orphaned = held.generation, replace(wanted, state="unusable")
        self.latest = self.whole = operation
        try:
            await supervise(operation, progress)
        except BaseException as error:
            error.add_note("The model is unusable until model.repair() or a reload succeeds.")
            with suppress(WeightsError):
                await self._settle(replace(operation.state, job=held.job, state="unusable"))
            raise
        self._adopt(operation.state)

    async def _extend(self, operation: LoadOperation, progress: Progress | None) -> None:
        """Fill new places. The others are not touched, and stay the model if this fails."""
        self.latest, operation.orphaned = operation, self.state
        try:
            await supervise(operation, progress)
        except BaseException:
            with suppress(WeightsError):
                await self._settle(self.state)
            raise
        self._adopt(operation.state)

    async def _settle(self, state: ModelState) -> None:
        self._adopt(state)
        await self.registry.hold(state, state)

    def _adopt(self, state: ModelState) -> None:
        if (state.job, state.slots) != (self.state.job, self.state.slots):
            self.plan = state.job.plan(state.placements, self._notes)
        self.state = state

    async def _withdraw(self) -> None:
        """Keep attachers out of every rank, or else of none."""
        if self.registry.name is None:
            return
        lost, seconds = await self.lost(), frozen_after(self.loading)
        gone = {self.state.placements[rank].node for rank in lost}
        slots = {node: own for node, own in self.state.slots_by_node().items() if node not in gone}
        try:
            refusals = await self.scheduler.on_workers(slots, shard_store.withdraw, seconds)
            for node in slots:
                if node not in refusals:
                    raise NodeLostError(f"Worker {node} does not answer, so nothing was changed. Try again.")
                if refusals[node] is not None:
                    raise ModelStateError(refusals[node])
        except BaseException:
            await self.scheduler.on_workers(slots, shard_store.publish, seconds)
            raise

    def _operation(
        self, kind: str, state: ModelState, ranks: Collection[int], planning_seconds: float = 0.0
    ) -> LoadOperation:
        plan = self.plan if kind == "load" else state.job.plan(state.placements, self._notes)
        facts = {"kind": kind, "planning_seconds": planning_seconds, "summary": plan.summary()}
        return LoadOperation(self.registry, self.distributed, state, ranks, facts)

    def _check_open(self) -> None:
        if self.closed:
            raise ModelStateError("The model is closed. Load it again.")

    def _check_usable(self) -> None:
        self._check_open()
        if self.state.state != "ready":
            raise ModelStateError(
                "The model is unusable: a reload failed, and its ranks may hold parts of two versions. "
                "Call model.repair() to restore the last good version, or reload."
            )

    async def _check_ready(self) -> None:
        self._check_usable()
        await self._calls.check_alive(self.state)
