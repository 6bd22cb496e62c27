"""Bytes on their way from one rank to others, with a digest that each receiver checks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from dask_weights.boxes import extent, volume
from dask_weights.checkpoint.index import digest
from dask_weights.dtypes import DTYPES, ITEMSIZE
from dask_weights.errors import IntegrityError
from dask_weights.memory.borrowed import Borrowed
from dask_weights.memory.destination import Destination
from dask_weights.models.slices import Slices, TensorSlice
from dask_weights.planning.reads import Target
from dask_weights.progress import SECONDS, TaskContext
from dask_weights.transfer.batch import Batch, Order
from dask_weights.transfer.placing import count_placed, place
from dask_weights.transfer.readers import Observer, read_batch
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
    return sum(map(_padded_size, batch.orders))


def fetch_block(
    source: Source,
    batch: Batch,
    data: np.ndarray,
    rank: int,
    context: TaskContext,
    request_bytes: int,
    observer: Observer | None = None,
) -> Block:
    """Put the orders' boxes in `data`, verified as any read is, one after the other and as stored."""
    slices = Slices(
        TensorSlice.of_box(o.tensor.name, o.tensor.dtype, o.tensor.shape, o.box) for o in batch.orders
    )
    orders = [
        order._replace(targets=(Target(rank, position, order.box, (0,) * len(order.box)),), counter=None)
        for position, order in enumerate(batch.orders)
    ]
    destination = Borrowed(slices, list(_boxes_in(data, batch.orders)), source.tuning)
    read_batch(source, batch._replace(orders=orders), destination, context, request_bytes, observer)
    return seal_block(data, rank, context)


def place_block(
    data: np.ndarray,
    orders: Sequence[Order],
    numbers: Collection[int],
    destination: Destination,
    context: TaskContext,
) -> None:
    """Place those of a block's orders whose numbers are given."""
    with destination.writer(context) as writer:
        for order, values in zip(orders, _boxes_in(data, orders), strict=True):
            if order.number in numbers:
                place(writer, order.targets, order.box, values)
                count_placed([(order, order.targets)], destination.slices, context)


def _boxes_in(data: np.ndarray, orders: Sequence[Order]) -> Iterator[np.ndarray]:
    start = 0
    for order in orders:
        dtype = DTYPES[order.tensor.dtype]
        yield data[start : start + volume(order.box) * dtype.itemsize].view(dtype).reshape(extent(order.box))
        start += _padded_size(order)


def _padded_size(order: Order) -> int:
    size = volume(order.box) * ITEMSIZE[order.tensor.dtype]
    return size + -size % _ALIGNMENT


def _timed_digest(data: np.ndarray, context: TaskContext) -> bytes:
    began = perf_counter()
    result = digest(data.data)
    context.add(SECONDS + "verify", perf_counter() - began)
    return result
