"""Putting a box of stored values where its targets want them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dask_weights.boxes import Box, extent, relative, selection, volume
from dask_weights.dtypes import ITEMSIZE
from dask_weights.memory.destination import Writer
from dask_weights.models.slices import Slices
from dask_weights.planning.reads import Target
from dask_weights.progress import PLACED_BYTES, TaskContext
from dask_weights.transfer.batch import Order


def place(writer: Writer, targets: Iterable[Target], box: Box, values: np.ndarray) -> None:
    """`values` begin at the first element of `box`, which holds every target."""
    for target in targets:
        exact = target.box == box and values.shape == extent(box)
        writer.place(
            target.position, target.offset, values if exact else values[selection(relative(target.box, box))]
        )


def count_placed(
    placed: Iterable[tuple[Order, Iterable[Target]]], slices: Slices, context: TaskContext
) -> int:
    by_layer: dict[str, int] = defaultdict(int)
    for order, targets in placed:
        if order.counter is None:
            continue
        for target in targets:
            by_layer[order.counter] += volume(target.box) * ITEMSIZE[slices[target.position].dtype]
    for counter, nbytes in by_layer.items():
        context.add(counter, nbytes)
    total = sum(by_layer.values())
    context.add(PLACED_BYTES, total)
    return total
