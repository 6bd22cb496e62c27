"""The functions that a load's tasks run on the workers. Each may run twice."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from distributed import get_worker

from dask_weights.cluster.dask_private import dependency_transfer_seconds
from dask_weights.cluster.names import SEALED_TOPIC
from dask_weights.cluster.worker.reporter import TaskReporter
from dask_weights.cluster.worker.shard_state import ShardSpec, ShardState
from dask_weights.cluster.worker.shard_store import ShardRef, state_of, store_of
from dask_weights.cluster.worker.shm_blocks import contents, new_shm_block
from dask_weights.progress import (
    LAYER_BYTES,
    PEER_BYTES,
    PLACED_BYTES,
    SECONDS,
    TaskContext,
    layer_label,
)
from dask_weights.transfer.batch import unpack
from dask_weights.transfer.blocks import Block, block_size, fetch_block, open_block, place_block, seal_block
from dask_weights.transfer.ledger import ARENA, work_of
from dask_weights.transfer.patches.in_place import remember_parts, update_held
from dask_weights.transfer.readers import read_batch


def allocate_shard(ref: ShardRef, spec: ShardSpec) -> None:
    store_of(ref).open(ref.slot, ref.rank, ref.generation, spec)


def allocate_and_load(ref: ShardRef, spec: ShardSpec, *args: Any) -> None:
    """For a rank's first batches, which waiting for `allocate_shard` would cost a trip to the scheduler."""
    allocate_shard(ref, spec)
    load_slices(ref, *args)


def load_slices(ref: ShardRef, packed: bytes, request_bytes: int, *_after: object) -> None:
    """Fetch, verify, cast and place a batch of the rank's own reads."""
    with _writing(ref) as (state, reporter):
        batch = unpack(packed)
        with state.claim(work_of(batch.items)) as numbers:
            reporter.idle = not numbers
            items = [item for item in batch.items if item.number in numbers]
            source, arena, context = state.spec.source, state.arena, reporter.context
            if state.keeps_base:
                kept = batch._replace(items=[item for item in items if item.kept])
                items = [item for item in items if not item.kept]
                items += update_held(source, kept, arena, context, reporter)
            read_batch(source, batch._replace(items=items), arena, context, request_bytes, reporter)
            remember_parts(source, items, arena, context, reporter)


def fetch_shared(ref: ShardRef, packed: bytes, request_bytes: int, near: bool, *_after: object) -> Block:
    """Fetch reads that several ranks need, and place this rank's part. `near` ranks share its memory."""
    with _writing(ref) as (state, reporter):
        batch, source, context = unpack(packed), state.spec.source, reporter.context
        carrier = (
            new_shm_block(block_size(batch), ref.load) if near else np.zeros(block_size(batch), np.uint8)
        )
        data, digest, _ = fetch_block(
            source, batch, contents(carrier), ref.rank, context, request_bytes, reporter
        )
        with state.claim(work_of(batch.items)) as numbers:
            place_block(state.spec.source, data, batch.items, numbers, state.arena, context)
        return carrier, digest, ref.rank


def place_shared(ref: ShardRef, packed: bytes, block: Block, *_after: object) -> None:
    with _writing(ref) as (state, reporter):
        items, data = unpack(packed).items, _received(ref, block, reporter.context)
        with state.claim(work_of(items)) as numbers:
            reporter.idle = not numbers
            place_block(state.spec.source, data, items, numbers, state.arena, reporter.context)


def lend_bytes(ref: ShardRef, start: int, stop: int, *_after: object) -> Block:
    """Copy part of a sealed arena for a new replica."""
    state = state_of(ref)
    with state.reading(ref.generation):
        return seal_block(state.arena.read_bytes(start, stop), ref.rank, TaskContext())


def copy_bytes(ref: ShardRef, start: int, layers: dict[str, int], block: Block, *_after: object) -> None:
    """Put a peer's `lend_bytes` in the same place here. `layers` are the bytes of each that it holds."""
    with _writing(ref) as (state, reporter):
        data = _received(ref, block, reporter.context)
        with state.claim({start: [(ARENA, len(data))]}) as numbers:
            reporter.idle = not numbers
            if numbers:
                began = time.perf_counter()
                state.arena.write_bytes(start, data)
                phase = "upload" if state.arena.device == "cuda" else "place"
                reporter.context.add(SECONDS + phase, time.perf_counter() - began)
                for layer, nbytes in layers.items():
                    _count_layer(reporter.context, layer, nbytes)


def seal_shard(ref: ShardRef, *_after: object) -> ShardRef:
    """Make the shard visible, if its ledger says that it is whole."""
    if store_of(ref).is_past(ref):  # its last task sealed it, and the caller has moved on already
        return ref
    state = state_of(ref)
    reporter = TaskReporter(ref.load, ref.rank, TaskContext(), state.note)
    for name, nbytes in () if state.sealed else state.padding():
        _count_layer(reporter.context, layer_label(state.spec.layers.get(name)), nbytes)
    reporter.send()
    state.seal(ref.generation)
    reporter.worker.log_event(SEALED_TOPIC, {"load": ref.load, "slot": ref.slot})
    return ref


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
def _writing(ref: ShardRef) -> Iterator[tuple[ShardState, TaskReporter]]:
    state = state_of(ref)
    with state.writing(ref.generation) as context:
        reporter = TaskReporter(ref.load, ref.rank, context, state.note)
        try:
            yield state, reporter
        except BaseException as error:
            reporter.end(error)
            _drop_frames(error)
            raise
        reporter.end(None)
    if state.filled:  # a round trip sooner than the graph's own task would
        seal_shard(ref)


def _drop_frames(error: BaseException | None) -> None:
    """Dask keeps a task's error for a while, and its frames would keep views of the arena."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
