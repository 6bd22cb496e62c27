"""The functions that a load's tasks run on the workers. Each may run twice."""

from __future__ import annotations

import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker, secede
from distributed.metrics import context_meter

from dask_weights.cluster.dask_private import dependency_transfer_seconds
from dask_weights.cluster.worker.shard_state import ShardSpec, ShardState
from dask_weights.cluster.worker.shard_store import PLUGIN
from dask_weights.cluster.worker.shm_blocks import contents, new_shm_block
from dask_weights.errors import CancelledError, ModelStateError, WeightsError
from dask_weights.memory.shard import Shard
from dask_weights.progress import (
    LAYER_BYTES,
    PEER_BYTES,
    PHASES,
    PLACED_BYTES,
    SECONDS,
    SOURCE_BYTES,
    TaskContext,
    layer_label,
)
from dask_weights.storage.secrets import redact
from dask_weights.telemetry.record import TOPIC
from dask_weights.transfer.batch import unpack
from dask_weights.transfer.blocks import Block, block_size, fetch_block, open_block, place_block, seal_block
from dask_weights.transfer.ledger import ARENA, work_of
from dask_weights.transfer.readers import Observer, count_kept, read_batch

SEALED_TOPIC = "dask-weights-sealed"


class ShardRef(NamedTuple):
    """Names one version of a rank's shard. It is what a Delayed of `loader.graph()` computes to."""

    load: str
    rank: int
    node: str
    slot: str
    generation: int

    def shard(self) -> Shard:
        """The shard itself, in a task on `node`."""
        return holding_of(self).shard(self.generation)


class Report(Observer):
    """Tells the scheduler what a task has counted, while it runs and when it ends."""

    def __init__(self, ref: ShardRef, holding: ShardState, context: TaskContext) -> None:
        self.ref, self.holding, self.context = ref, holding, context
        self.worker = get_worker()
        self.start = time.time()
        self.idle = False  # the ledger had it all: an earlier run of this work has been reported
        self._totals: Counter[str] = Counter()

    def tick(self) -> None:
        self.send()

    def tail(self) -> None:
        # The next task can now keep the readers busy, even on a worker with one thread.
        secede()

    def send(self, **fields: Any) -> None:
        counts = self.context.drain()
        if counts or fields:
            self._totals.update(counts)
            event = {
                "load": self.ref.load,
                "rank": self.ref.rank,
                "node": self.ref.node,
                "counts": counts,
                **fields,
            }
            self.holding.note(event)
            self.worker.log_event(TOPIC, event)

    def end(self, error: BaseException | None) -> None:
        if self.idle or isinstance(error, CancelledError):
            return self.send()
        stop, message = time.time(), error and redact(str(error) or type(error).__name__)
        self.send(task={"ok": error is None, "start": self.start, "stop": stop, "error": message})
        # Dask's fine metrics divide up a task's own time, while ours add up over its readers.
        seconds = {phase: self._totals[SECONDS + phase] for phase in PHASES if self._totals[SECONDS + phase]}
        scale = min(1.0, (stop - self.start) / sum(seconds.values())) if seconds else 0.0
        for phase, spent in seconds.items():
            context_meter.digest_metric(phase, spent * scale, "seconds")
        context_meter.digest_metric("read", self._totals[SOURCE_BYTES], "bytes")


def allocate_shard(ref: ShardRef, opening: ShardSpec) -> None:
    _holdings(ref).open(ref.slot, ref.rank, ref.generation, opening)


def load_slices(ref: ShardRef, packed: bytes, request_bytes: int, *_after: object) -> None:
    """Fetch, verify, cast and place a batch of the rank's own reads."""
    with _writing(ref) as (holding, report):
        batch = unpack(packed)
        with holding.ledger.claim(work_of(batch.orders)) as numbers:
            report.idle = not numbers
            orders = [order for order in batch.orders if order.number in numbers]
            if holding.keeps_base:
                count_kept([order for order in orders if order.kept], holding.arena, report.context)
                orders = [order for order in orders if not order.kept]
            source, batch = holding.opening.source, batch._replace(orders=orders)
            read_batch(source, batch, holding.arena, report.context, request_bytes, report)


def fetch_shared(ref: ShardRef, packed: bytes, request_bytes: int, near: bool, *_after: object) -> Block:
    """Fetch reads that several ranks need, and place this rank's part. `near` ranks share its memory."""
    with _writing(ref) as (holding, report):
        batch, source, context = unpack(packed), holding.opening.source, report.context
        carrier = new_shm_block(block_size(batch)) if near else np.zeros(block_size(batch), np.uint8)
        data, digest, _ = fetch_block(
            source, batch, contents(carrier), ref.rank, context, request_bytes, report
        )
        with holding.ledger.claim(work_of(batch.orders)) as numbers:
            place_block(data, batch.orders, numbers, holding.arena, context)
        return carrier, digest, ref.rank


def place_shared(ref: ShardRef, packed: bytes, block: Block, *_after: object) -> None:
    with _writing(ref) as (holding, report):
        orders, data = unpack(packed).orders, _received(ref, block, report.context)
        with holding.ledger.claim(work_of(orders)) as numbers:
            report.idle = not numbers
            place_block(data, orders, numbers, holding.arena, report.context)


def lend_bytes(ref: ShardRef, start: int, stop: int, *_after: object) -> Block:
    """Copy part of a sealed arena for a new replica."""
    holding = holding_of(ref)
    with holding.reading(ref.generation):
        return seal_block(holding.arena.read_bytes(start, stop), ref.rank, TaskContext())


def copy_bytes(ref: ShardRef, start: int, layers: dict[str, int], block: Block, *_after: object) -> None:
    """Put a peer's `lend_bytes` in the same place here. `layers` are the bytes of each that it holds."""
    with _writing(ref) as (holding, report):
        data = _received(ref, block, report.context)
        with holding.ledger.claim({start: [(ARENA, len(data))]}) as numbers:
            report.idle = not numbers
            if numbers:
                began = time.perf_counter()
                holding.arena.write_bytes(start, data)
                phase = "upload" if holding.arena.device == "cuda" else "place"
                report.context.add(SECONDS + phase, time.perf_counter() - began)
                for layer, nbytes in layers.items():
                    _count_layer(report.context, layer, nbytes)


def seal_shard(ref: ShardRef, *_after: object) -> ShardRef:
    """Make the shard visible, if its ledger says that it is whole."""
    holding = holding_of(ref)
    report = Report(ref, holding, TaskContext())
    for name, nbytes in holding.padding():
        _count_layer(report.context, layer_label(holding.opening.layers.get(name)), nbytes)
    report.send()
    holding.seal(ref.generation)
    report.worker.log_event(SEALED_TOPIC, {"load": ref.load, "rank": ref.rank})
    return ref


def holding_of(ref: ShardRef) -> ShardState:
    return _holdings(ref).get(ref.slot)


def _holdings(ref: ShardRef) -> Any:
    try:
        worker = get_worker()
    except ValueError:
        worker = None
    if worker is None or worker.address != ref.node or PLUGIN not in worker.plugins:
        raise ModelStateError(
            f"Rank {ref.rank} belongs to worker {ref.node}, and this code is running elsewhere."
        )
    return worker.plugins[PLUGIN]


def _received(ref: ShardRef, block: Block, context: TaskContext) -> Any:
    data = open_block((contents(block[0]), *block[1:]), ref.rank, context)
    if block[2] != ref.rank:
        context.add(PEER_BYTES, len(data))
        context.add(SECONDS + "peer", dependency_transfer_seconds(get_worker()))
    return data


def _count_layer(context: TaskContext, layer: str, nbytes: int) -> None:
    context.add(PLACED_BYTES, nbytes)
    context.add(LAYER_BYTES + layer, nbytes)


@contextmanager
def _writing(ref: ShardRef) -> Iterator[tuple[ShardState, Report]]:
    holding = holding_of(ref)
    with holding.writing(ref.generation) as context:
        report = Report(ref, holding, context)
        try:
            yield holding, report
        except BaseException as error:
            report.end(error)
            if isinstance(error, WeightsError):
                _drop_frames(error)
            raise
        report.end(None)


def _drop_frames(error: BaseException | None) -> None:
    """Dask keeps a task's error for a while, and its frames would keep views of the arena."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
