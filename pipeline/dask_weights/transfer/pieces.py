"""From boxes to byte ranges: pieces of about 1 MiB, and the requests that fetch neighbours together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from dask_weights.boxes import Box, Shape, extent, tiles
from dask_weights.checkpoint.index import block_shape
from dask_weights.dtypes import ITEMSIZE
from dask_weights.transfer.batch import Order


class Piece(NamedTuple):
    """A chunk, or a block of a flat tensor: small enough to be hashed and copied while in CPU cache."""

    object: int
    start: int
    length: int
    order: Order
    box: Box
    shape: Shape  # as stored: larger than the box for a padded chunk
    row: int = 0  # in `order.tensor.chunks`
    digest: bytes | None = None
    gather: tuple[int, int] | None = None  # (run, stride) in bytes, if it is not one range


def pieces_of(order: Order) -> Iterator[Piece]:
    tensor = order.tensor
    if tensor.chunks is None:
        yield from _blocks(order)
        return
    rows = zip(tiles(order.box, tensor.chunk_shape), tensor.chunks.tolist(), strict=True)
    for row, (box, (number, start, length, digest)) in enumerate(rows):
        yield Piece(
            number, start, length, order, box, tensor.chunk_shape, row, digest if tensor.has_digests else None
        )


def _blocks(order: Order) -> Iterator[Piece]:
    tensor, wanted = order.tensor, extent(order.box)
    itemsize = ITEMSIZE[tensor.dtype]
    strides = [math.prod(tensor.shape[dim + 1 :]) * itemsize for dim in range(len(wanted))]
    # Runs of bytes end at the last dim that is cut. A piece is one run, or one evenly spaced set of them.
    cut = max((dim for dim, size in enumerate(wanted) if size < tensor.shape[dim]), default=0)
    single = max(0, cut - 1 if order.strided else cut)
    tile = order.grid or (1,) * single + block_shape(wanted[single:], itemsize)
    for box in tiles(order.box, tile):
        shape = extent(box)
        start = tensor.offset + sum([at * stride for (at, _), stride in zip(box, strides, strict=True)])
        length = math.prod(shape) * itemsize
        runs = shape[cut - 1] if cut else 1
        gather = (length // runs, strides[cut - 1]) if runs > 1 else None
        yield Piece(tensor.object, start, length, order, box, shape, gather=gather)


def requests_of(pieces: Iterable[Piece], limit: int) -> list[list[Piece]]:
    """Pieces in stored order, grouped into byte ranges of at most `limit` or of one piece."""
    requests: list[list[Piece]] = []
    joins, room = None, 0
    for piece in sorted(pieces, key=itemgetter(0, 1)):
        plain = piece.gather is None and piece.order.tensor.codec is None
        if not plain or piece[:2] != joins or piece.length > room:
            requests.append([])
            room = limit
        requests[-1].append(piece)
        room -= piece.length
        joins = (piece.object, piece.start + piece.length) if plain else None
    return requests
