"""Bytes on their way from one rank to others, with a digest that each receiver checks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from dask_weights.boxes import extent, relative, whole
from dask_weights.checkpoint.index import StoredTensor, digest
from dask_weights.dtypes import OPAQUE
from dask_weights.errors import IntegrityError
from dask_weights.memory.borrowed import Borrowed
from dask_weights.memory.destination import Destination
from dask_weights.models.slices import Slices, TensorSlice
from dask_weights.planning.reads import ReadItem, Target
from dask_weights.progress import SECONDS, TaskContext
from dask_weights.transfer.batch import Batch
from dask_weights.transfer.pieces import tabulated
from dask_weights.transfer.placing import PieceWriter
from dask_weights.transfer.readers import Observer, read_batch
from dask_weights.transfer.requests import steps
from dask_weights.transfer.source import Source

# A plain tuple, which Dask sends without copying the bytes: they, their digest, the sender's rank.
Block = tuple[Any, bytes, int]

_ALIGNMENT = 16


def seal_block(data: np.ndarray, rank: int, context: TaskContext) -> Block:
    return data, _timed_digest(data, context), rank


def open_block(block: Block, rank: int, context: TaskContext) -> np.ndarray:
    data, expected, sender = block
    if sender != rank and _timed_digest(data, context) != expected:
        raise IntegrityError(f"A block from rank {sender} was damaged on its way to rank {rank}.")
    return data


def block_size(batch: Batch) -> int:
    return sum(map(_padded_size, batch.items))


def fetch_block(
    source: Source,
    batch: Batch,
    data: np.ndarray,
    rank: int,
    context: TaskContext,
    request_bytes: int,
    observer: Observer | None = None,
) -> Block:
    """Put the items' boxes in `data`, verified as any read is, one after the other and as stored."""
    slices, arrays, items = [], [], []
    for position, (item, start) in enumerate(_laid_out(batch.items)):
        tensor = item.tensor
        slices.append(TensorSlice.of_box(tensor.name, tensor.dtype, tensor.shape, item.box))
        arrays.append(np.ndarray(extent(item.box), OPAQUE[tensor.dtype], data, start))
        items.append(
            item._replace(targets=(Target(rank, position, item.box, (0,) * len(item.box)),), layer=None)
        )
    destination = Borrowed(Slices(slices), arrays, source.tuning)
    try:
        read_batch(source, batch._replace(items=items), destination, context, request_bytes, observer)
    finally:
        destination.release()
    return seal_block(data, rank, context)


def place_block(
    source: Source,
    data: np.ndarray,
    items: Sequence[ReadItem],
    numbers: Collection[int],
    destination: Destination,
    context: TaskContext,
) -> None:
    """Place those of a block's items whose numbers are given."""
    wanted = [_in_block(item, start) for item, start in _laid_out(items) if item.number in numbers]
    with tabulated(wanted, destination, source.piece_bytes) as pieces, destination.writer(context) as writer:
        if len(pieces):
            placer, every = (
                PieceWriter(pieces, destination, writer, context, source.policy.fast_paths),
                range(len(pieces)),
            )
            for step in steps(pieces, every, source.piece_bytes, buffered=False):
                placer.write(step, [data[pieces.reads[step.start, 1] :]])
            placer.count(every)


def _in_block(item: ReadItem, start: int) -> ReadItem:
    """The item as a read of the block, where its box is a flat tensor."""
    tensor = StoredTensor(item.tensor.name, item.tensor.dtype, extent(item.box), offset=start)
    targets = tuple([target._replace(box=relative(target.box, item.box)) for target in item.targets])
    return item._replace(tensor=tensor, box=whole(tensor.shape), targets=targets, grid=None)


def _laid_out(items: Sequence[ReadItem]) -> Iterator[tuple[ReadItem, int]]:
    return zip(items, itertools.accumulate(map(_padded_size, items), initial=0), strict=False)


def _padded_size(item: ReadItem) -> int:
    return item.size + -item.size % _ALIGNMENT


def _timed_digest(data: np.ndarray, context: TaskContext) -> bytes:
    began = perf_counter()
    result = digest(data.data)
    context.add(SECONDS + "verify", perf_counter() - began)
    return result
