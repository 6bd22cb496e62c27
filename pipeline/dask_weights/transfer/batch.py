"""A task's reads as one packed value. Dask walks every object in a task; bytes cost it nothing."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dask_weights.boxes import Box, Shape, cells, selection
from dask_weights.checkpoint.index import CHUNK, Checkpoint, StoredTensor
from dask_weights.models.slices import Part, Slices, TensorSlice
from dask_weights.planning.reads import Read, Target
from dask_weights.progress import LAYER_BYTES, layer_label
from dask_weights.storage.base import StoredObject


class Order(NamedTuple):
    """A read as one rank carries it out. `tensor.chunks` lists the box's chunks only, in C order."""

    number: int
    tensor: StoredTensor
    box: Box
    targets: tuple[Target, ...]
    grid: Shape | None
    strided: bool
    kept: bool
    counter: str | None  # the context's key for its layer; None if the bytes are only passing through


class Batch(NamedTuple):
    orders: list[Order]
    objects: Mapping[int, StoredObject]


def pack(
    checkpoint: Checkpoint,
    reads: Iterable[tuple[int, Read]],
    rank: int,
    layers: Mapping[str, int | None],
    *,
    located: bool = True,
) -> bytes:
    """`rank`'s side of the numbered reads. Without `located`, not where the bytes are stored."""
    rows, tables, used = [], [], set()
    for number, read in reads:
        tensor, table = read.tensor, None
        if located and tensor.chunks is not None:
            table = tensor.chunks[selection(cells(read.box, tensor.chunk_shape))].tobytes()
            tables.append(table)
        elif located:
            used.add(tensor.object)
        stored = (tensor.name, tensor.dtype, tensor.shape, tensor.object, tensor.offset, tensor.chunk_shape)
        targets = [tuple(target) for target in read.targets if target.rank == rank]
        how = (read.grid, read.strided, read.kept)
        rows.append(
            (
                number,
                stored,
                table,
                tensor.has_digests,
                tensor.codec,
                read.box,
                targets,
                how,
                layers.get(tensor.name),
            )
        )
    used.update(np.frombuffer(b"".join(tables), CHUNK)["object"].tolist())
    return pickle.dumps((rows, {number: tuple(checkpoint.objects[number]) for number in used}), protocol=5)


def unpack(packed: bytes) -> Batch:
    rows, objects = pickle.loads(packed)
    orders = []
    for number, stored, table, has_digests, codec, box, targets, (grid, strided, kept), layer in rows:
        chunks = None if table is None else np.frombuffer(table, CHUNK)
        tensor = StoredTensor(*stored, chunks=chunks, has_digests=has_digests, codec=codec)  # type: ignore[misc]
        counter = LAYER_BYTES + layer_label(layer)
        orders.append(
            Order(number, tensor, box, tuple(map(Target._make, targets)), grid, strided, kept, counter)
        )
    return Batch(orders, {number: StoredObject(*fields) for number, fields in objects.items()})


def pack_slices(slices: Slices) -> bytes:
    rows = [
        (
            s.name,
            s.rank,
            s.dtype,
            s.stored_shape,
            s.shape,
            [tuple(part) for part in s.parts],
            s.add_after_reduce,
        )
        for s in slices
    ]
    return pickle.dumps(rows, protocol=5)


def unpack_slices(packed: bytes) -> Slices:
    return Slices(
        TensorSlice(name, rank, dtype, stored_shape, shape, tuple(map(Part._make, parts)), add_after_reduce)
        for name, rank, dtype, stored_shape, shape, parts, add_after_reduce in pickle.loads(packed)
    )
