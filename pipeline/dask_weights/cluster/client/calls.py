"""The calls under way on a model. None waits for ever on a rank that is gone, and none meets a reload."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from time import monotonic
from typing import Any

import cloudpickle
from dask.task_spec import DataNode

from dask_weights.cluster.client.connection import background
from dask_weights.cluster.client.graph import Graph, first_failure
from dask_weights.cluster.client.model_state import ModelState, RegistryClient
from dask_weights.cluster.client.supervisor import Losses, Operation, Status, supervise
from dask_weights.cluster.dask_private import finished
from dask_weights.cluster.worker.call_task import GroupSpec, call_on_shard, close_group, open_group
from dask_weights.errors import CancelledError, ClusterError, ConfigError, ModelStateError, NodeLostError

_CLOSE_GROUP_SECONDS = 5.0
_REPAIR = "Call model.repair() to restore what is gone."


def pack_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """As bytes, so that the scheduler never imports what the function needs."""
    if not callable(function):
        raise ConfigError(f"Expected a function of the shard, not a {type(function).__name__}.")
    return bytes(cloudpickle.dumps((function, args, kwargs)))


class Calls:
    def __init__(self, registry: RegistryClient) -> None:
        self._registry = registry
        self._under_way: set[asyncio.Future[Any]] = set()

    async def check_alive(self, state: ModelState) -> None:
        if lost := state.lost_ranks(await self._registry.poll(), state.job.loading.patience):
            raise NodeLostError(f"{state.describe_loss(lost)} {_REPAIR}")

    async def run(self, state: ModelState, call: bytes, process_group: bool) -> list[Any]:
        """The results in rank order, or the first error as soon as there is one."""
        # A result may be a view of the weights, so a run is not over until it has been fetched.
        over = self._track(asyncio.get_running_loop().create_future())
        try:
            return list(await supervise(_RunOperation(self._registry, state, call, process_group)))
        finally:
            over.set_result(None)

    def submit(self, state: ModelState, call: bytes) -> list[Any]:
        futures = _submit(self._registry, state, call, None)
        self._track(background(supervise(_SubmitOperation(self._registry, state, futures))))
        return futures

    async def drain(self, seconds: float) -> None:
        """Wait until no call is under way."""
        if self._under_way and (await asyncio.wait(self._under_way, timeout=seconds))[1]:
            raise ModelStateError(
                f"A function is still running on the model after {seconds:g} s, so nothing was changed. "
                "Wait for it and try again."
            )

    def _track(self, call: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self._under_way.add(call)
        call.add_done_callback(self._under_way.discard)
        return call


def _submit(registry: RegistryClient, state: ModelState, call: bytes, group: GroupSpec | None) -> list[Any]:
    graph, layout = Graph(), state.job.assignment.layout
    for rank, placement in enumerate(state.placements):
        values = (call, layout, placement.gpu and placement.gpu.ordinal, group)
        graph.outputs[rank] = graph.pin(
            "run", call_on_shard, state.ref(rank), *[DataNode(None, v) for v in values]
        )
    return list(graph.submit(registry.scheduler).values())


class _CallOperation(Operation):
    """A function may take any time and hold the GIL, so only `timeout` of silence or pause ends it."""

    def __init__(self, registry: RegistryClient, state: ModelState) -> None:
        super().__init__(state.job.loading)
        self.frozen_after = self.loading.patience
        self.registry, self.state = registry, state
        self.futures: Mapping[int, Any] = {}
        self.paused_since: dict[int, float] = {}

    def pending(self) -> Collection[int]:
        return [rank for rank, future in self.futures.items() if future.status == "pending"]

    async def status(self, snapshot: bool) -> Status:
        status = await self.registry.poll()
        slots = {rank: status["slots"].get(self.state.slots[rank], ("",)) for rank in self.pending()}
        paused = [rank for rank, (condition, *_) in slots.items() if condition == "paused"]
        self.paused_since = {rank: self.paused_since.get(rank, monotonic()) for rank in paused}
        return status

    def lost(self, status: Status, frozen_after: float) -> Losses:
        paused = {
            rank: f"has been paused for lack of memory for {seconds:.0f} s"
            for rank, since in self.paused_since.items()
            if (seconds := monotonic() - since) > frozen_after
        }
        return paused | self.state.lost_ranks(status, frozen_after)


class _RunOperation(_CallOperation):
    def __init__(self, registry: RegistryClient, state: ModelState, call: bytes, process_group: bool) -> None:
        super().__init__(registry, state)
        self._call, self._process_group = call, process_group
        self._group: GroupSpec | None = None

    async def attempt(self) -> Any:
        if self._process_group:
            self._group = await self._open_group()
        futures = _submit(self.registry, self.state, self._call, self._group)
        self.futures = dict(enumerate(futures))
        if await first_failure(futures):
            errors = [await future.exception() for future in futures if future.status == "error"]
            if not errors:
                raise ClusterError("The call was cancelled.")
            raise min(errors, key=lambda error: isinstance(error, CancelledError))
        return await self.registry.scheduler.client.gather(futures)

    async def recover(self, lost: Losses, waited: float) -> bool:
        paused = all("paused" in why for why in lost.values())
        fix = "Free some of its memory, or raise its --memory-limit." if paused else _REPAIR
        raise NodeLostError(f"{self.state.describe_loss(lost)} {fix}")

    async def end(self, error: str | None) -> None:
        for future in self.futures.values():
            future.release()
        if self._group is not None:
            # After a failure some worker may never answer. The others get the message all the same.
            tokens = dict.fromkeys(self.state.slots_by_node(), self._group.rendezvous[0])
            seconds = _CLOSE_GROUP_SECONDS if error is None else 1.0
            await self.registry.scheduler.on_workers(tokens, close_group, seconds)

    async def _open_group(self) -> GroupSpec:
        placements, seconds = self.state.placements, max(self.loading.patience, 60)
        if len({placement.node for placement in placements}) < len(placements):
            raise ClusterError("process_group=True needs a worker for each rank, but some ranks share one.")
        opening = self.registry.scheduler.on_worker(placements[0].node, open_group, len(placements))
        try:
            rendezvous = await asyncio.wait_for(opening, seconds)
        except OSError:
            raise NodeLostError(self.state.describe_loss({0: "does not answer"})) from None
        gpus = {(placement.host, placement.gpu.uuid) for placement in placements if placement.gpu}
        return GroupSpec(rendezvous, len(gpus) == len(placements), seconds)


class _SubmitOperation(_CallOperation):
    """The scheduler gives up what a dead worker should have run, but it cannot judge a frozen one."""

    poll_seconds = 1.0

    def __init__(self, registry: RegistryClient, state: ModelState, futures: Sequence[Any]) -> None:
        super().__init__(registry, state)
        self.futures = weakref.WeakValueDictionary(enumerate(futures))  # the caller may drop them

    async def attempt(self) -> None:
        await asyncio.gather(*map(finished, list(self.futures.values())))

    async def recover(self, lost: Losses, waited: float) -> bool:
        keys = {rank: future.key for rank, future in self.futures.items() if future.status == "pending"}
        for rank in keys.keys() & lost.keys():
            message = self.state.describe_loss({rank: lost[rank]})
            await self.registry.scheduler.request("cancel", key=keys[rank], message=message)
        return False
