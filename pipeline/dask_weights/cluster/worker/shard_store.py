"""The worker plugin that keeps shards. They are never task results, which Dask spills, copies and drops."""

from __future__ import annotations

import asyncio
import gc
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import psutil
from distributed.diagnostics.plugin import WorkerPlugin

from dask_weights.cluster.dask_private import flatten_logged_errors, forget_span_metrics, worker_threshold
from dask_weights.cluster.worker.handshake import PLUGIN
from dask_weights.cluster.worker.shard_state import ShardSpec, ShardState
from dask_weights.cluster.worker.shm_blocks import any_parcel_mapped
from dask_weights.errors import CancelledError, ModelStateError
from dask_weights.memory.arena import allocate
from dask_weights.planning.fit import check_room
from dask_weights.planning.placement import Node
from dask_weights.transfer.batch import unpack_slices
from dask_weights.transfer.this_node import this_node

EQUIPPED_TOPIC = "dask-weights-equipped"
_RELEASE_WAIT_SECONDS = 2.5


class ShardStore(WorkerPlugin):
    """ShardStore by slot. A slot names one rank of one model on one worker, and is never used again."""

    name = PLUGIN
    idempotent = True

    def __init__(self) -> None:
        self.slots: dict[str, ShardState] = {}
        self._lock = threading.Lock()
        # A release may overtake the task that allocates, which must then not bring the slot back.
        self._released: deque[str] = deque(maxlen=1024)
        self._background: set[asyncio.Task[None]] = set()

    def setup(self, worker: Any) -> None:
        self.worker = worker
        worker.handlers["weights_release"] = self.release_and_wait
        worker.handlers["weights_handle"] = self.handle
        worker.stream_handlers["weights-release"] = self.release_unheard
        worker.stream_handlers["weights-stop"] = self.stop
        worker.stream_handlers["weights-publish"] = self.publish
        worker.stream_handlers["weights-forget"] = partial(forget_span_metrics, worker)
        worker.log_event(EQUIPPED_TOPIC, {"node": worker.address})

    async def teardown(self, worker: Any) -> None:
        # A worker whose scheduler died may take half a minute more to exit.
        await self.release_and_wait(list(self.slots))

    def describe(self, gpus: bool) -> Node:
        worker = self.worker
        untouched = sum(holding.arena.untouched for holding in list(self.slots.values()))
        limit = room = None
        if threshold := worker_threshold(worker):
            limit, fraction = threshold
            room = int(limit * fraction) - psutil.Process().memory_info().rss - untouched
        fields = {
            "name": str(worker.name),
            "host": worker.ip,
            "room": room,
            "limit": limit,
            "held": len(self.slots),
        }
        return this_node(worker.address, gpus=gpus, reserved=untouched, **fields)

    def open(self, slot: str, rank: int, generation: int, opening: ShardSpec) -> None:
        """Allocate once, however often Dask runs the task."""
        with self._lock:
            if slot in self._released:
                raise CancelledError(f"The load of rank {rank} was stopped.")
            if slot not in self.slots:
                # Another load may have taken the room since this one was planned.
                in_host = opening.need.staging + (opening.need.shard if opening.device == "cpu" else 0)
                if worker_threshold(self.worker):
                    check_room({rank: in_host}, self.describe(gpus=False))
                slices, tuning = unpack_slices(opening.slices), opening.source.tuning
                arena = allocate(slices, opening.device, tuning, gpu=opening.gpu, shared=opening.shared)
                self.slots[slot] = ShardState(arena, rank)
            holding = self.slots[slot]
        holding.begin(generation, opening)

    def get(self, slot: str) -> ShardState:
        holding = self.slots.get(slot)
        if holding is None:
            raise ModelStateError(
                f"Worker {self.worker.address} does not hold this shard: its model was closed or unloaded."
            )
        return holding

    def handle(self, slot: str) -> dict[str, Any] | None:
        holding = self.slots.get(slot)
        return holding.handle if holding else None

    def stop(self, slots: Sequence[str]) -> None:
        for slot in slots:
            if holding := self.slots.get(slot):
                holding.stop()

    def publish(self, slots: Sequence[str]) -> None:
        for slot in slots:
            if holding := self.slots.get(slot):
                holding.publish()

    def release(self, slots: Sequence[str]) -> list[ShardState]:
        with self._lock:
            self._released.extend(slots)
            holdings = [holding for slot in slots if (holding := self.slots.pop(slot, None))]
        for holding in holdings:
            holding.release()
        return holdings

    async def release_and_wait(self, slots: Sequence[str]) -> bool:
        await _let_go(self.worker, self.release(slots))
        return True

    def release_unheard(self, slots: Sequence[str]) -> None:
        task = asyncio.ensure_future(_let_go(self.worker, self.release(slots)))
        self._background.add(task)
        task.add_done_callback(self._background.discard)


async def _let_go(worker: Any, holdings: Sequence[ShardState]) -> None:
    """Wait a little for released holdings' writers, and see to it that their memory goes."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _RELEASE_WAIT_SECONDS
    while any(holding.busy for holding in holdings) and loop.time() < deadline:
        await asyncio.sleep(0.01)
    freed = [holding.arena.freed for holding in holdings]
    failed = any(holding.saw_error for holding in holdings)

    def sweep(due: bool) -> None:
        """An idle worker would keep for ever what errors' frames, or a user's views, hold in cycles."""
        if flatten_logged_errors(worker) or due or not all(event.is_set() for event in freed):
            gc.collect()

    sweep(failed)
    # By then Dask has dropped the errors and blocks that it still had in hand.
    loop.call_later(_RELEASE_WAIT_SECONDS, lambda: sweep(failed or any_parcel_mapped()))


def withdraw(slots: Sequence[str], dask_worker: Any) -> str | None:
    """Keep attachers out ahead of a reload. Gives the reason if one is attached already."""
    try:
        for slot in slots:
            dask_worker.plugins[PLUGIN].get(slot).withdraw()
    except ModelStateError as error:
        return str(error)
    return None


def publish(slots: Sequence[str], dask_worker: Any) -> None:
    dask_worker.plugins[PLUGIN].publish(slots)
