"""Seeing an operation through: it ends with every rank sealed or with an error, never in a hang."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from dask_weights.cluster.client.load_operation import Operation
from dask_weights.cluster.client.model_state import POLL_SECONDS, describe_loss, lost_ranks
from dask_weights.cluster.client.probe import frozen_after
from dask_weights.cluster.client.recovery import find_seats
from dask_weights.cluster.dask_private import finished
from dask_weights.cluster.worker.shm_blocks import ShmBlockError
from dask_weights.errors import CancelledError, ClusterError, NodeLostError, WeightsError
from dask_weights.storage.secrets import redact

logger = logging.getLogger(__name__)

Progress = Callable[[dict[str, Any]], object]

MAX_MOVES = 3  # of one rank in one operation; more, and it is the rank that kills its workers


async def supervise(operation: Operation, progress: Progress | None = None) -> None:
    """Run an operation that has begun, and close its record on the scheduler either way."""
    supervisor = _Supervisor(operation, progress)
    try:
        await supervisor.run()
    except BaseException as error:
        with suppress(WeightsError):
            await _end(operation, redact(str(error) or "It was interrupted."))
        raise
    await _end(operation, None)
    if progress is not None and operation.snapshot is not None:
        progress(operation.snapshot)


async def _end(operation: Operation, error: str | None) -> None:
    answer = await operation.lease.change(
        "end", model=operation.lease.model, load=operation.load, error=error
    )
    operation.snapshot = answer["snapshot"] or operation.snapshot


async def settled(futures: Collection[Any]) -> None:
    """Wait until all of the futures have finished, or one has not ended well."""
    waits = [asyncio.ensure_future(_ended_well(future)) for future in futures]
    try:
        for next_one in asyncio.as_completed(waits):
            if not await next_one:
                return
    finally:
        for wait in waits:
            wait.cancel()


async def _ended_well(future: Any) -> bool:
    await finished(future)
    return bool(future.status == "finished")


class _Supervisor:
    def __init__(self, operation: Operation, progress: Progress | None) -> None:
        self.operation, self.progress = operation, progress
        self.lease, self.loading = operation.lease, operation.residence.job.loading
        self.pending = set(operation.ranks)
        self.watched = self.pending.union(*operation.donors.values())
        self.losses: Counter[int] = Counter()
        self.activity, self.progressed = 0, monotonic()
        self.silent: Collection[int] = ()

    async def run(self) -> None:
        together = True
        while self.pending:
            graph = await asyncio.to_thread(self.operation.graph, sorted(self.pending), together)
            futures, moved, together = self.operation.submit(graph), set(), False
            del graph
            try:
                if lost := await self._watch(futures):
                    moved = await self._move(lost)  # the other ranks load on meanwhile
                self.pending -= {rank for rank, future in futures.items() if future.status == "finished"}
                self.pending |= moved
            finally:
                # Tasks that are running go on, and the ledgers let their successors skip what they did.
                for future in futures.values():
                    future.release()

    async def _watch(self, futures: Mapping[int, Any]) -> dict[int, str]:
        """Until all are sealed, or some rank or parcel is lost."""
        waiting = asyncio.ensure_future(settled(futures.values()))
        self.progressed = monotonic()
        try:
            while True:
                await asyncio.wait([waiting], timeout=POLL_SECONDS)
                ended = waiting.done()
                # A dying worker's tasks fail too, so a loss is looked for before an error is believed.
                answer = await self.lease.poll(self.operation.load, snapshot=self.progress is not None)
                if lost := self._lost(answer):
                    return lost
                if ended:
                    await self._raise_failure(futures)
                    return {}
                self._check_progress(answer, futures)
        finally:
            waiting.cancel()

    def _lost(self, answer: Mapping[str, Any]) -> dict[int, str]:
        gone = lost_ranks(answer, self.operation.residence, float("inf"))
        suspects = lost_ranks(answer, self.operation.residence, frozen_after(self.loading))
        # After a stall of the scheduler's own, every worker looks silent until its heartbeat is read.
        lost = {rank: why for rank, why in suspects.items() if rank in gone or rank in self.silent}
        self.silent = suspects
        return {rank: why for rank, why in lost.items() if rank in self.watched}

    async def _raise_failure(self, futures: Mapping[int, Any]) -> None:
        errors = {rank: await f.exception() for rank, f in futures.items() if f.status == "error"}
        if errors and all(isinstance(error, ShmBlockError) for error in errors.values()):
            logger.warning("%s Each rank now reads what it lacks itself.", next(iter(errors.values())))
            return
        if errors:
            rank, error = min(errors.items(), key=lambda entry: isinstance(entry[1], CancelledError))
            if isinstance(error, WeightsError):
                raise error
            message = f"Rank {rank} failed: {type(error).__name__}: {error}"
            raise ClusterError(redact(message)) from (error if redact(message) == message else None)
        for rank, future in futures.items():
            if future.status != "finished" and future.status != "pending":
                raise ClusterError(
                    f"The tasks of rank {rank} were cancelled, or the scheduler was restarted."
                )

    def _check_progress(self, answer: Mapping[str, Any], futures: Mapping[int, Any]) -> None:
        if self.progress is not None and answer.get("snapshot"):
            self.operation.snapshot = answer["snapshot"]
            self.progress(answer["snapshot"])
        if answer.get("activity", 0) != self.activity:
            self.activity, self.progressed = answer.get("activity", 0), monotonic()
        elif monotonic() - self.progressed > self.loading.patience:
            source = self.operation.description["source"]
            places = self.operation.residence.places
            waiting = [
                f"rank {rank} on {places[rank].seat.node} ({answer['slots'][places[rank].slot][0]})"
                for rank, future in futures.items()
                if future.status != "finished"
            ]
            raise ClusterError(
                f"No progress for {self.loading.patience:g} s while reading {source}. Waiting for "
                f"{', '.join(waiting[:8])}{', ...' * (len(waiting) > 8)}. The storage may have stalled, or "
                "the workers be busy with other tasks or paused for memory. Mend that, or raise `timeout`."
            )

    async def _move(self, lost: Mapping[int, str]) -> set[int]:
        """Give lost ranks other workers. Those that are not in the result came back by themselves."""
        operation, loading = self.operation, self.loading
        loss = describe_loss(operation.residence, lost)
        self.losses.update(lost.keys())
        if not lost.keys() <= set(operation.ranks):
            raise NodeLostError(f"{loss} Call model.repair(), then try again.")
        if max(self.losses.values()) > MAX_MOVES:
            raise NodeLostError(
                f"{loss} That happened {MAX_MOVES + 1} times, so the load may be what kills them: look for "
                "out-of-memory errors in the workers' logs."
            )
        # Part of `timeout` went into noticing a freeze.
        share = 0.3 if any("froze" in why for why in lost.values()) else 0.8
        seconds = min(loading.tuning.restart_wait, loading.patience * share)
        per_device = operation.distributed.ranks_per_device
        seats = await find_seats(self.lease, operation.residence, lost, per_device, seconds)
        operation.residence = operation.residence.moved(seats)
        await self.lease.hold(operation.residence, operation.orphaned)
        for rank, seat in seats.items():
            fields = {"node": seat.node, "host": seat.host, "reason": f"its worker {lost[rank]}"}
            await self.lease.change("move", load=operation.load, rank=rank, **fields)
        self.silent = ()
        return set(seats)
