"""Chunks that are not plain bytes: those of other people's zarr stores, and strided views in PyTorch files.

A tensor's `codec` is a JSON recipe, so that it travels to the workers as text.
"""

from __future__ import annotations

import json
import math
import time
from functools import lru_cache
from typing import Any

import numpy as np

from dask_weights.checkpoint.folder import read_range
from dask_weights.checkpoint.index import ABSENT, StoredTensor
from dask_weights.checkpoint.limits import encoded_limit
from dask_weights.checkpoint.zarr.hierarchy import absent_chunk
from dask_weights.dtypes import DTYPES, ITEMSIZE
from dask_weights.errors import CheckpointError, NotFoundError
from dask_weights.progress import SECONDS, TaskContext
from dask_weights.storage.base import AbsentOrDeniedError, Storage, StoredObject


def read_encoded(
    storage: Storage, tensor: StoredTensor, obj: StoredObject, chunk: np.void, context: TaskContext
) -> np.ndarray:
    """One chunk's values, in the tensor's dtype and the full chunk shape. They may be a strided view."""
    recipe = _recipe(tensor.codec)
    where = f"{storage.location.label.rstrip('/')}/{obj.path}"
    data = _fetch(storage, tensor, obj, chunk, context)
    if data is None:
        if recipe.get("fill") is None:
            raise absent_chunk(tensor.name, where)
        fill = np.frombuffer(bytes.fromhex(recipe["fill"]), DTYPES[tensor.dtype])
        return np.broadcast_to(fill.reshape(()), tensor.chunk_shape)
    began = time.perf_counter()
    try:
        return (
            _strided(data, tensor, recipe) if "strides" in recipe else _decoded(data, tensor, recipe, where)
        )
    finally:
        context.add(SECONDS + "decode", time.perf_counter() - began)


@lru_cache(256)
def _recipe(codec: str) -> dict[str, Any]:
    return json.loads(codec)


def _fetch(
    storage: Storage, tensor: StoredTensor, obj: StoredObject, chunk: np.void, context: TaskContext
) -> bytes | bytearray | None:
    offset, length = int(chunk["offset"]), int(chunk["length"])
    if not length and offset == ABSENT:
        return None
    limit = encoded_limit(math.prod(tensor.chunk_shape) * ITEMSIZE[tensor.dtype])
    if length or (obj.size and obj.size <= limit):
        return read_range(storage, obj, offset, offset + (length or obj.size or 0), context)
    try:
        return storage.read(obj.path, limit, context)
    except AbsentOrDeniedError:
        raise
    except NotFoundError:
        return None


def _strided(data: bytes | bytearray, tensor: StoredTensor, recipe: dict[str, Any]) -> np.ndarray:
    dtype, strides = DTYPES[tensor.dtype], recipe["strides"]
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.chunk_shape, strides, strict=True))
    padded = bytes(data).ljust(span * dtype.itemsize, b"\0")
    return np.ndarray(tensor.chunk_shape, dtype, padded, 0, [stride * dtype.itemsize for stride in strides])


def _decoded(data: bytes | bytearray, tensor: StoredTensor, recipe: dict[str, Any], where: str) -> np.ndarray:
    from dask_weights.checkpoint.zarr.decoding import decoder_of  # zarr takes long to import

    decoder = decoder_of(recipe["zarr"])
    try:
        return decoder.decode(data).view(DTYPES[tensor.dtype])
    except Exception as error:  # each codec has errors of its own
        raise CheckpointError(
            f"A chunk of tensor {tensor.name!r} in {where} is damaged and cannot be decoded: {error}. "
            "Copy the store again."
        ) from None
