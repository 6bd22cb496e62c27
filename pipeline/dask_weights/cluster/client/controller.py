"""The life of a model on a cluster: load, use, reload, repair, scale, release. Runs on the client's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from dask_weights import plugins
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.cluster import running
from dask_weights.cluster.client.calls import Calls
from dask_weights.cluster.client.connection import in_own_thread
from dask_weights.cluster.client.load_operation import Operation
from dask_weights.cluster.client.model_state import Lease, ModelState, Place, lost_ranks
from dask_weights.cluster.client.probe import frozen_after, survey_again
from dask_weights.cluster.client.recovery import find_seats
from dask_weights.cluster.client.runner import Progress, supervise
from dask_weights.cluster.revisions import reload_job, scaled
from dask_weights.cluster.seating import Seating
from dask_weights.cluster.worker import shard_store as holdings
from dask_weights.config import DistributedConfig, WeightLoadingConfig
from dask_weights.errors import ModelStateError, NodeLostError, WeightsError
from dask_weights.planning.plan import LoadDistributionPlan
from dask_weights.transfer.job import LoadJob


class ModelController:
    def __init__(
        self,
        client: Any,
        seating: Seating,
        distributed: DistributedConfig,
        name: str | None,
        planning_seconds: float,
    ) -> None:
        self.client, self.distributed = client, distributed
        self.lease = Lease(client, name, seating.job.loading.patience)
        self.residence = ModelState(seating.job, tuple(map(Place.new, seating.seats)))
        self.plan: LoadDistributionPlan = seating.job.plan(seating.seats, seating.notes)
        self.closed = False
        self._notes = seating.notes
        self._changing = asyncio.Lock()
        self._calls = Calls(self.lease)
        self.latest = self._operation("load", self.residence, range(len(seating.seats)), planning_seconds)
        self.whole = self.latest  # the latest that took in every rank

    @property
    def loading(self) -> WeightLoadingConfig:
        return self.residence.job.loading

    async def load(self, progress: Progress | None) -> None:
        try:
            await self.latest.begin()
            await supervise(self.latest, progress)
            await self._settle(self.latest.residence, "ready")
        except BaseException:
            await self.release()
            raise

    async def lost(self) -> dict[int, str]:
        self._check_open()
        return lost_ranks(await self.lease.poll(), self.residence, frozen_after(self.loading))

    async def submit(self, call: bytes) -> list[Any]:
        async with self._changing:
            await self._check_ready()
            return self._calls.submit(self.residence, call)

    def submit_now(self, call: bytes) -> list[Any]:
        """Without waiting: the scheduler cancels the future of a rank that is gone."""
        self._check_usable()
        if self._changing.locked():
            raise ModelStateError("The model is being reloaded, repaired or scaled. Wait for that first.")
        return self._calls.submit(self.residence, call)

    async def run(self, call: bytes, process_group: bool) -> list[Any]:
        async with self._changing:
            await self._check_ready()
            group = await self._calls.open_group(self.residence) if process_group else None
        # Nothing is awaited between the lock and the call, so no reload slips in.
        return await self._calls.run(self.residence, call, group)

    async def reload(self, loading: WeightLoadingConfig, full: bool, progress: Progress | None) -> None:
        async with self._changing:
            self._check_open()
            began, held = perf_counter(), self.residence
            full = full or held.state != "ready"

            def plan() -> LoadJob:
                return reload_job(
                    held.job, open_checkpoint(loading, plugins.formats), loading, self.distributed, full
                )

            await self._rewrite("reload", await in_own_thread(plan), progress, perf_counter() - began)

    async def repair(self, progress: Progress | None) -> list[int]:
        async with self._changing:
            held, lost = self.residence, await self.lost()
            checkpoint, assignment = held.job.checkpoint, held.job.assignment
            if held.state != "ready":
                job = await asyncio.to_thread(
                    LoadJob.of, checkpoint, self.loading, assignment, self.distributed.share
                )
                await self._rewrite("repair", job, progress)
                return list(range(len(held.places)))
            seconds = min(self.loading.tuning.restart_wait, 0.8 * self.loading.patience)
            per_device = self.distributed.ranks_per_device
            seats = await find_seats(self.lease, held, lost, per_device, seconds) if lost else {}
            if seats:
                job = await asyncio.to_thread(
                    LoadJob.of, checkpoint, self.loading, assignment, ranks=sorted(seats)
                )
                moved = replace(held.moved(seats), job=job)
                await self._extend(self._operation("repair", moved, sorted(seats)), progress)
            return sorted(seats)

    async def scale(self, dp: int, progress: Progress | None) -> None:
        async with self._changing:
            held, per_device = self.residence, self.distributed.ranks_per_device
            before, group = len(held.places), held.job.assignment.layout.group_size
            growing = dp > held.job.assignment.layout.dp
            self._check_usable()
            busy = held.slots_by_node() if per_device == 1 else ()
            nodes = (await survey_again(self.client, self.loading, busy)).nodes if growing else []
            wanted = await asyncio.to_thread(scaled, held, dp, nodes, per_device)
            if growing:
                added = range(before, len(wanted.places))
                donors = {rank: tuple(range(rank % group, before, group)) for rank in added}
                await self._extend(self._operation("scale", wanted, added, donors=donors), progress)
            else:
                await self._calls.drain(self.loading.patience)
                await self._settle(wanted, "ready")

    async def release(self) -> None:
        self.closed = True
        # If the scheduler cannot be reached, it frees the model itself when it sees this client gone.
        with suppress(WeightsError):
            await self.lease.release()

    async def _rewrite(
        self, kind: str, job: LoadJob, progress: Progress | None, planning_seconds: float = 0.0
    ) -> None:
        """Write over every rank in place. From the first byte until the last, the model is no version."""
        held = self.residence
        await self._calls.drain(self.loading.patience)
        await self._withdraw()
        wanted = replace(held, job=job, generation=held.generation + 1, state="loading")
        operation = self._operation(
            kind, wanted, range(len(held.places)), planning_seconds, base=held.generation
        )
        operation.orphaned = replace(wanted, state="unusable")
        self.latest = self.whole = operation
        try:
            await operation.begin()
            await supervise(operation, progress)
        except BaseException as error:
            error.add_note("The model is unusable until model.repair() or a reload succeeds.")
            with suppress(WeightsError):
                await self._settle(replace(operation.residence, job=held.job), "unusable")
            raise
        await self._settle(operation.residence, "ready")

    async def _extend(self, operation: Operation, progress: Progress | None) -> None:
        """Fill new places. The others are not touched, and stay the model if this fails."""
        self.latest, operation.orphaned = operation, self.residence
        try:
            await operation.begin()
            await supervise(operation, progress)
        except BaseException:
            with suppress(WeightsError):
                await self._settle(self.residence, "ready")
            raise
        await self._settle(operation.residence, "ready")

    async def _settle(self, residence: ModelState, state: str) -> None:
        held, self.residence = self.residence, replace(residence, state=state)
        if (held.job, held.places) != (residence.job, residence.places):
            self.plan = residence.job.plan(residence.seats, self._notes)
        await self.lease.hold(self.residence, self.residence)

    async def _withdraw(self) -> None:
        """Keep attachers out of every rank, or else of none."""
        if self.lease.name is None:
            return
        lost, seconds = await self.lost(), frozen_after(self.loading)
        gone = {self.residence.places[rank].seat.node for rank in lost}
        slots = {node: own for node, own in self.residence.slots_by_node().items() if node not in gone}
        try:
            answers: Mapping[str, str | None] = await running.on_nodes(
                self.client, slots, holdings.withdraw, seconds
            )
            for node in slots:
                if node not in answers:
                    raise NodeLostError(f"Worker {node} does not answer, so nothing was changed. Try again.")
                if answers[node] is not None:
                    raise ModelStateError(answers[node])
        except BaseException:
            await running.on_nodes(self.client, slots, holdings.publish, seconds)
            raise

    def _operation(
        self, kind: str, residence: ModelState, ranks: Any, seconds: float = 0.0, **fields: Any
    ) -> Operation:
        plan = self.plan if kind == "load" else residence.job.plan(residence.seats, self._notes)
        fields |= {"planning_seconds": seconds, "summary": plan.summary()}
        return Operation(kind, self.lease, self.distributed, residence, ranks, **fields)

    def _check_open(self) -> None:
        if self.closed:
            raise ModelStateError("The model is closed. Load it again.")

    def _check_usable(self) -> None:
        self._check_open()
        if self.residence.state != "ready":
            raise ModelStateError(
                "The model is unusable: a reload failed, and its ranks may hold parts of two versions. "
                "Call model.repair() to restore the last good version, or reload."
            )

    async def _check_ready(self) -> None:
        self._check_usable()
        await self._calls.check_alive(self.residence)
