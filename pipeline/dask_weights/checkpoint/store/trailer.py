"""What follows the chunks in an object: their digests, then zarr's shard index.

With its digests inside it, an object is all that a resumed convert needs to know that it is done.
"""

from __future__ import annotations

import math

import google_crc32c
import numpy as np

from dask_weights.boxes import Shape, selection, volume, whole
from dask_weights.checkpoint.index import DIGEST_BYTES, digest, grid_of
from dask_weights.checkpoint.store.tiling import Tiling


def trailer(tiling: Tiling, cell: Shape, digests: bytes) -> bytes:
    """`digests` are those of the object's chunks in stored order. A scalar's object has no trailer."""
    if not tiling.is_sharded:
        return b""
    positions = tiling.positions(cell)
    # All ones marks the chunks of a last object that lie wholly past the tensor's edge.
    index = np.full((*grid_of(tiling.object_shape, tiling.chunk_shape), 2), 2**64 - 1, "<u8")
    present = index[selection(whole(positions.shape))]
    present[..., 0] = positions * tiling.chunk_bytes
    present[..., 1] = tiling.chunk_bytes
    table = index.tobytes()
    return digests + digest(digests) + table + google_crc32c.value(table).to_bytes(4, "little")


def trailer_span(tiling: Tiling, cell: Shape) -> tuple[int, int]:
    """Where the trailer begins, and the object's size."""
    count = _chunk_count(tiling, cell)
    start = count * tiling.chunk_bytes
    if not tiling.is_sharded:
        return start, start
    slots = math.prod(grid_of(tiling.object_shape, tiling.chunk_shape))
    return start, start + (count + 1) * DIGEST_BYTES + slots * 16 + 4


def digests_in(tiling: Tiling, cell: Shape, found: bytes) -> bytes | None:
    """The digests in a trailer, or None if any of it is damaged."""
    digests = found[: _chunk_count(tiling, cell) * DIGEST_BYTES]
    return digests if found == trailer(tiling, cell, digests) else None


def _chunk_count(tiling: Tiling, cell: Shape) -> int:
    return volume(tiling.chunks_under(tiling.object_box(cell)))
