"""Someone else's zarr store as a chunk index."""

from __future__ import annotations

import bisect
import itertools
import json
import math
import posixpath
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_weights.boxes import Shape, selection, whole
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import ABSENT, CHUNK, Checkpoint, StoredTensor, digest, grid_of
from dask_weights.checkpoint.side_files import listed_side_files, read_config
from dask_weights.checkpoint.zarr.arrays import Sharding, ZarrArray, parse_array
from dask_weights.checkpoint.zarr.decoding import decoder_of
from dask_weights.checkpoint.zarr.hierarchy import Documents, absent_chunk
from dask_weights.errors import CheckpointError, NotFoundError
from dask_weights.storage.base import AbsentOrDeniedError, StoredObject

_NO_CHUNK = 2**64 - 1
_SAMPLES = 64


class ZarrObjects(Sequence[StoredObject]):
    """Every array's objects in C order, named on demand: an unsharded store has one for each chunk."""

    def __init__(self, arrays: dict[str, ZarrArray]) -> None:
        self._arrays = list(arrays.items())
        self.starts = [0, *itertools.accumulate(math.prod(each.object_grid) for each in arrays.values())]
        self.known: dict[int, StoredObject] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        position = range(len(self))[position]
        if position in self.known:
            return self.known[position]
        owner, cell = self.place(position)
        path, array = self._arrays[owner]
        return StoredObject(posixpath.join(path, array.key(cell)))

    def place(self, position: int) -> tuple[int, Shape]:
        """Which array an object belongs to, and where in its grid."""
        owner = bisect.bisect_right(self.starts, position) - 1
        cell = np.unravel_index(position - self.starts[owner], self._arrays[owner][1].object_grid)
        return owner, tuple(map(int, cell))


def open_zarr(folder: Folder, documents: Documents) -> Checkpoint:
    where, accept_fill = folder.label(), folder.loading.allow_missing_chunks
    lone = posixpath.basename(folder.location.label.rstrip("/")).removesuffix(".zarr")
    names = [limits.checked_name(path or lone, where) for path in documents]
    arrays = {
        path: parse_array(document, name, where, accept_fill)
        for name, (path, document) in zip(names, documents.items(), strict=True)
    }
    objects = ZarrObjects(arrays)
    _check_declared_chunks(folder, names, list(arrays.values()), objects)
    tensors = [_tensor(*facts) for facts in zip(names, arrays.values(), objects.starts, strict=False)]
    _read_shard_indexes(folder, list(arrays.values()), tensors, objects)
    config = read_config(folder)
    outline = json.dumps([[t.name, t.dtype, t.shape, t.chunk_shape, t.codec] for t in tensors])
    return Checkpoint(
        folder.location,
        "zarr",
        dict(zip(names, tensors, strict=True)),
        objects,
        config,
        listed_side_files(folder, config),
        ("Absent chunks are read as their array's fill value.",) if accept_fill else (),
        digest(outline.encode()).hex(),
    )


def _check_declared_chunks(
    folder: Folder, names: list[str], arrays: list[ZarrArray], objects: ZarrObjects
) -> None:
    """Each chunk costs time and memory to plan, so a great many must first be seen to exist."""
    starts = [0, *itertools.accumulate(math.prod(a.object_grid) * a.chunks_per_object for a in arrays)]
    total = starts[-1]
    limits.check_count(total, limits.ZARR_CHUNKS, "chunks", folder.label())
    if total <= limits.UNSEEN_CHUNKS:
        return

    def exists(chunk: int) -> bool:
        owner = bisect.bisect_right(starts, chunk) - 1
        path = objects[
            objects.starts[owner] + (chunk - starts[owner]) // arrays[owner].chunks_per_object
        ].path
        found = _stat(folder, path) is not None
        if not found and arrays[owner].fill is None:
            raise absent_chunk(names[owner], folder.label(path))
        return found

    # Seeded, so that every rank comes to the same answer.
    present = sum(folder.each(exists, random.Random(0).sample(range(total), _SAMPLES)))
    if present < _SAMPLES // 4:
        raise CheckpointError(
            f"{folder.label()} declares {total:,} chunks, and only {present} of {_SAMPLES} that were looked "
            f"for exist. The limit for so empty a store is {limits.UNSEEN_CHUNKS:,}. Use larger chunks."
        )


def _stat(folder: Folder, path: str) -> StoredObject | None:
    try:
        return folder.storage.stat(path)
    except AbsentOrDeniedError:
        raise
    except NotFoundError:
        return None


def _tensor(name: str, array: ZarrArray, first_object: int) -> StoredTensor:
    chunks = np.zeros(grid_of(array.shape, array.chunk_shape), CHUNK)
    if array.sharding is None:
        chunks["object"] = np.arange(first_object, first_object + chunks.size).reshape(chunks.shape)
    codec = json.dumps(
        {"zarr": json.dumps(array.chunk, sort_keys=True), "fill": array.fill and array.fill.hex()}
    )
    return StoredTensor(name, array.dtype, array.shape, 0, 0, array.chunk_shape, chunks, codec=codec)


def _read_shard_indexes(
    folder: Folder, arrays: list[ZarrArray], tensors: list[StoredTensor], objects: ZarrObjects
) -> None:
    def read(position: int) -> None:
        owner, cell = objects.place(position)
        array, tensor, path = arrays[owner], tensors[owner], objects[position].path
        assert array.sharding is not None and tensor.chunks is not None
        counts = grid_of(array.sharding.shape, array.chunk_shape)
        rows = tensor.chunks[
            selection(tuple((at * n, (at + 1) * n) for at, n in zip(cell, counts, strict=True)))
        ]
        obj = _stat(folder, path)
        if obj is None:
            index = np.full((*rows.shape, 2), _NO_CHUNK, np.uint64)
        else:
            objects.known[position] = obj
            index = _shard_index(folder, obj, array, array.sharding, tensor.name)
            index = index[selection(whole(rows.shape))]
        absent = (index == _NO_CHUNK).all(axis=-1)
        if absent.any() and array.fill is None:
            raise absent_chunk(tensor.name, folder.label(path))
        rows["object"] = position
        rows["offset"] = np.where(absent, ABSENT, index[..., 0])
        rows["length"] = np.where(absent, 0, index[..., 1])

    spans = zip(arrays, itertools.pairwise(objects.starts), strict=True)
    shards = [range(*span) for array, span in spans if array.sharding]
    # In batches, so that the first absent shard of a great many is reported at once.
    positions = itertools.chain(*shards)
    while batch := list(itertools.islice(positions, 1024)):
        folder.each(read, batch)


def _shard_index(
    folder: Folder, obj: StoredObject, array: ZarrArray, sharding: Sharding, name: str
) -> np.ndarray:
    decoder, size = decoder_of(json.dumps(sharding.index)), obj.size or 0
    length = decoder.nbytes
    damaged = CheckpointError(
        f"{folder.label(obj.path)}, a shard of tensor {name!r}, is truncated or has a damaged index. "
        "Copy the store again."
    )
    if size < length:
        raise damaged
    start = 0 if sharding.index_first else size - length
    data = folder.read_range(obj, start, start + length)
    try:
        index = decoder.decode(data)
    except (ValueError, RuntimeError):  # as the checksums raise them
        raise damaged from None
    offsets, lengths = index.reshape(-1, 2)[(index != _NO_CHUNK).any(axis=-1).reshape(-1)].T
    too_long = lengths > min(size, limits.encoded_limit(array.chunk_bytes))
    if ((offsets > size) | too_long | (lengths == 0) | (offsets + lengths > size)).any():
        raise damaged
    return index.transpose(*np.argsort(sharding.order), len(sharding.order))
