"""From boxes to byte ranges: pieces of a few MiB, and the requests that fetch neighbours together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from dask_weights.boxes import Box, Shape, extent, tiles, with_dim
from dask_weights.checkpoint.index import CHUNK_BYTES, block_shape
from dask_weights.dtypes import ITEMSIZE
from dask_weights.transfer.batch import Order


class Piece(NamedTuple):
    """Chunks, or a block of a flat tensor: small enough to be hashed and copied while in CPU cache."""

    object: int
    start: int
    length: int
    order: Order
    box: Box
    shape: Shape  # as stored: larger than the box for a padded chunk
    row: int = 0  # in `order.tensor.chunks`
    digest: bytes | None = None  # of each of its chunks in turn, which are equally long
    gather: tuple[int, int] | None = None  # (run, stride) in bytes, if it is not one range


def pieces_of(order: Order, limit: int) -> Iterator[Piece]:
    """Of at most `limit` bytes, or one chunk."""
    if order.tensor.chunks is None:
        return _blocks(order, max(limit, CHUNK_BYTES))
    return _chunks(order) if order.tensor.codec else _stacks(_chunks(order), limit)


def _chunks(order: Order) -> Iterator[Piece]:
    tensor = order.tensor
    assert tensor.chunks is not None
    rows = zip(tiles(order.box, tensor.chunk_shape), tensor.chunks.tolist(), strict=True)
    for row, (box, (number, start, length, digest)) in enumerate(rows):
        yield Piece(
            number, start, length, order, box, tensor.chunk_shape, row, digest if tensor.has_digests else None
        )


def _stacks(chunks: Iterable[Piece], limit: int) -> Iterator[Piece]:
    """Chunks that follow each other in storage and in the first dim are one array, unless they are padded."""
    stack: list[Piece] = []
    for chunk in sorted(chunks, key=itemgetter(0, 1)):
        if stack and not ((len(stack) + 1) * chunk.length <= limit and _continues(stack[-1], chunk)):
            yield _joined(stack)
            stack = []
        stack.append(chunk)
    if stack:
        yield _joined(stack)


def _continues(earlier: Piece, later: Piece) -> bool:
    return (
        later[:2] == (earlier.object, earlier.start + earlier.length)
        and later.box[0][0] == earlier.box[0][1]
        and later.box[1:] == earlier.box[1:]
        and extent(later.box) == later.shape
    )


def _joined(stack: list[Piece]) -> Piece:
    first, last = stack[0], stack[-1]
    if first is last:
        return first
    box = with_dim(first.box, 0, first.box[0][0], last.box[0][1])
    digests = first.digest and b"".join([chunk.digest or b"" for chunk in stack])
    return first._replace(length=len(stack) * first.length, box=box, shape=extent(box), digest=digests)


def _blocks(order: Order, limit: int) -> Iterator[Piece]:
    tensor, wanted = order.tensor, extent(order.box)
    itemsize = ITEMSIZE[tensor.dtype]
    strides = [math.prod(tensor.shape[dim + 1 :]) * itemsize for dim in range(len(wanted))]
    # Runs of bytes end at the last dim that is cut. A piece is one run, or one evenly spaced set of them.
    cut = max((dim for dim, size in enumerate(wanted) if size < tensor.shape[dim]), default=0)
    single = max(0, cut - 1 if order.strided else cut)
    tile = order.grid or (1,) * single + block_shape(wanted[single:], itemsize, limit)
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
