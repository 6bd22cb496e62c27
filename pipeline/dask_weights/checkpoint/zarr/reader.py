"""Someone else's zarr store as a chunk index."""

from __future__ import annotations

import bisect
import itertools
import json
import math
import posixpath
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from dask_weights.boxes import Shape, selection, whole
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.codecs import ABSENT, absent_chunk, encoded_limit
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import CHUNK, Checkpoint, StoredTensor, digest
from dask_weights.checkpoint.side_files import listed_side_files, read_config
from dask_weights.checkpoint.store.tiling import grid_of
from dask_weights.checkpoint.zarr.arrays import Sharding, ZarrArray, parse_array
from dask_weights.checkpoint.zarr.hierarchy import find_arrays
from dask_weights.errors import CheckpointError, NotFoundError
from dask_weights.storage.base import AbsentOrDeniedError, StoredObject

_NO_CHUNK = 2**64 - 1


class ZarrObjects(Sequence[StoredObject]):
    """Every array's objects in C order, named on demand: an unsharded store has one for each chunk."""

    def __init__(self, arrays: dict[str, ZarrArray]) -> None:
        self._arrays = list(arrays.items())
        self.starts = [0, *itertools.accumulate(math.prod(_object_grid(each)) for each in arrays.values())]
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
        cell = np.unravel_index(position - self.starts[owner], _object_grid(self._arrays[owner][1]))
        return owner, tuple(map(int, cell))


def open_zarr(folder: Folder) -> Checkpoint | None:
    documents = find_arrays(folder)
    if documents is None:
        return None
    where, accept_fill = folder.label(), folder.loading.allow_missing_chunks
    lone = posixpath.basename(folder.location.label.rstrip("/")).removesuffix(".zarr")
    names = [limits.checked_name(path or lone, where) for path in documents]
    arrays = {
        path: parse_array(document, name, where, accept_fill)
        for name, (path, document) in zip(names, documents.items(), strict=True)
    }
    limits.check_count(sum(map(_slots, arrays.values())), limits.CHUNKS, "chunks", where)
    objects = ZarrObjects(arrays)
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


def _object_grid(array: ZarrArray) -> Shape:
    return grid_of(array.shape, array.sharding.shape if array.sharding else array.chunk_shape)


def _slots(array: ZarrArray) -> int:
    per_object = math.prod(grid_of(array.sharding.shape, array.chunk_shape)) if array.sharding else 1
    return math.prod(_object_grid(array)) * per_object


def _tensor(name: str, array: ZarrArray, first_object: int) -> StoredTensor:
    chunks = np.zeros(grid_of(array.shape, array.chunk_shape), CHUNK)
    if array.sharding is None:
        chunks["object"] = np.arange(first_object, first_object + chunks.size).reshape(chunks.shape)
    return StoredTensor(name, array.dtype, array.shape, 0, 0, array.chunk_shape, chunks, codec=array.codec)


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
        try:
            obj = objects.known[position] = folder.storage.stat(path)
        except AbsentOrDeniedError:
            raise
        except NotFoundError:
            index = np.full((*rows.shape, 2), _NO_CHUNK, np.uint64)
        else:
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
    limits.check_count(sum(map(len, shards)), limits.TENSORS, "shards", folder.label())
    # In batches, so that the first absent shard of a great many is reported at once.
    positions = itertools.chain(*shards)
    while batch := list(itertools.islice(positions, 1024)):
        folder.each(read, batch)


def _shard_index(
    folder: Folder, obj: StoredObject, array: ZarrArray, sharding: Sharding, name: str
) -> np.ndarray:
    counts, size = grid_of(sharding.shape, array.chunk_shape), obj.size or 0
    table_bytes = 16 * math.prod(counts)
    length = table_bytes + 4 * sharding.checksum
    damaged = CheckpointError(
        f"{folder.label(obj.path)}, a shard of tensor {name!r}, is truncated or has a damaged index. "
        "Copy the store again."
    )
    if size < length:
        raise damaged
    start = 0 if sharding.index_first else size - length
    data = folder.read_range(obj, start, start + length)
    table = data[:table_bytes]
    if sharding.checksum and google_crc32c.value(table).to_bytes(4, "little") != data[table_bytes:]:
        raise damaged
    index = np.frombuffer(table, sharding.index_dtype).reshape(*[counts[dim] for dim in sharding.order], 2)
    offsets, lengths = index.reshape(-1, 2)[(index != _NO_CHUNK).any(axis=-1).reshape(-1)].T
    too_long = lengths > min(size, encoded_limit(array.chunk_bytes))
    if ((offsets > size) | too_long | (lengths == 0) | (offsets + lengths > size)).any():
        raise damaged
    return index.transpose(*np.argsort(sharding.order), len(counts))
