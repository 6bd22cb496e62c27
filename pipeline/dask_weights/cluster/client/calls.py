"""The calls under way on a model. None waits for ever on a rank that is gone, and none meets a reload."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Collection, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

from dask_weights.cluster import running
from dask_weights.cluster.client.connection import background
from dask_weights.cluster.client.model_state import POLL_SECONDS, Lease, ModelState, describe_loss, lost_ranks
from dask_weights.cluster.client.runner import settled
from dask_weights.cluster.dask_private import finished
from dask_weights.errors import CancelledError, ClusterError, ModelStateError, NodeLostError, WeightsError

_SUBMITTED_POLL_SECONDS = 1.0


class Calls:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._submitted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._runs: set[asyncio.Future[None]] = set()
        self._watchers: set[asyncio.Task[None]] = set()

    async def check_alive(self, residence: ModelState) -> None:
        await _Vigil(self._lease, residence).check(())

    async def open_group(self, residence: ModelState) -> running.Group:
        opening = running.open_group(self._lease.client, residence)
        return await _Vigil(self._lease, residence).over(opening, [])  # type: ignore[no-any-return]

    async def run(self, residence: ModelState, call: bytes, group: running.Group | None) -> list[Any]:
        """The results in rank order, or the first error as soon as there is one."""
        # A result may be a view of the weights, so a run is not over until it has been fetched.
        over, futures = asyncio.get_running_loop().create_future(), []
        self._runs.add(over)
        ended_well = False
        try:
            futures = running.submit_call(self._lease, residence, call, group)
            results = await _Vigil(self._lease, residence).over(self._collect(futures), futures)
            ended_well = True
            return list(results)
        finally:
            self._runs.remove(over)
            over.set_result(None)
            for future in futures:
                future.release()
            if group is not None:
                await running.close_group(self._lease.client, residence, group, ended_well)

    def submit(self, residence: ModelState, call: bytes) -> list[Any]:
        futures = running.submit_call(self._lease, residence, call)
        self._submitted.update(futures)
        watcher = asyncio.ensure_future(
            self._watch(residence, weakref.WeakValueDictionary(enumerate(futures)))
        )
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return futures

    async def drain(self, seconds: float) -> None:
        """Wait until no call is under way."""
        waits = [asyncio.ensure_future(finished(f)) for f in self._submitted if f.status == "pending"]
        try:
            if (waits or self._runs) and (await asyncio.wait([*waits, *self._runs], timeout=seconds))[1]:
                raise ModelStateError(
                    f"A function is still running on the model after {seconds:g} s, so nothing was changed. "
                    "Wait for it and try again."
                )
        finally:
            for wait in waits:
                wait.cancel()

    async def _collect(self, futures: list[Any]) -> Any:
        await settled(futures)
        errors = [await future.exception() for future in futures if future.status == "error"]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, CancelledError))
        if any(future.status != "finished" for future in futures):
            raise ClusterError("The call was cancelled.")
        return await self._lease.client.gather(futures)

    async def _watch(self, residence: ModelState, futures: weakref.WeakValueDictionary[int, Any]) -> None:
        """The scheduler cancels what a dead worker should have run, but it cannot judge a frozen one."""
        vigil = _Vigil(self._lease, residence)
        with suppress(WeightsError):
            while True:
                await asyncio.sleep(_SUBMITTED_POLL_SECONDS)
                keys = {rank: future.key for rank, future in futures.items() if future.status == "pending"}
                if not keys:
                    return
                for rank, why in (await vigil.hopeless(keys)).items():
                    if rank in keys:
                        message = describe_loss(residence, {rank: why})
                        await self._lease.ask("cancel", key=keys[rank], message=message)


class _Vigil:
    """A function may hold the GIL for long, so here only `timeout` of silence counts as a freeze."""

    def __init__(self, lease: Lease, residence: ModelState) -> None:
        self._lease, self._residence = lease, residence
        self._paused_since: dict[int, float] = {}

    async def over(self, work: Coroutine[Any, Any, Any], futures: list[Any]) -> Any:
        """The outcome of `work`, unless a rank is lost first. A loss also explains an error."""
        working = background(work)
        try:
            while True:
                await asyncio.wait([working], timeout=POLL_SECONDS)
                ended = working.done()
                if not ended or working.exception():
                    await self.check([rank for rank, f in enumerate(futures) if f.status == "pending"])
                if ended:
                    return working.result()
        finally:
            working.cancel()

    async def check(self, waited_for: Collection[int]) -> None:
        if lost := await self.hopeless(waited_for):
            fix = "Call model.repair() to restore what is gone."
            if lost.keys() <= self._paused_since.keys():
                fix = "Free some of its memory, or raise its --memory-limit."
            raise NodeLostError(f"{describe_loss(self._residence, lost)} {fix}")

    async def hopeless(self, waited_for: Collection[int]) -> dict[int, str]:
        answer, places = await self._lease.poll(), self._residence.places
        patience, now = self._residence.job.loading.patience, monotonic()
        lost = lost_ranks(answer, self._residence, patience)
        self._paused_since = {
            rank: self._paused_since.get(rank, now)
            for rank in waited_for
            if rank not in lost and answer["slots"][places[rank].slot][0] == "paused"
        }
        return lost | {
            rank: f"has been paused for lack of memory for {now - since:.0f} s"
            for rank, since in self._paused_since.items()
            if now - since > patience
        }
