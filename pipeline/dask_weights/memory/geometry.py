"""Where slices lie in an arena, and where a region lies in a slice. The same on every device."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dask_weights.boxes import Box, Shape, intersect, volume, whole, with_dim
from dask_weights.models.slices import TensorSlice

PAGE = 4096  # what direct I/O asks of a buffer
LINE = 256  # what CUDA kernels expect of a tensor
LARGE = 64 * 1024  # below this, page alignment would waste more than it could save


def slice_starts(slices: Iterable[TensorSlice]) -> tuple[list[int], int]:
    """Each slice's first byte, and the size of the arena."""
    starts, end = [], 0
    for piece in slices:
        size = piece.nbytes
        if size:
            end += -end % (PAGE if size >= LARGE else LINE)
        starts.append(end if size else 0)
        end += size
    return starts, end


def run_of(full: Shape, offset: Shape, shape: Shape) -> tuple[int, int] | None:
    """(start, stop) in elements, if that region of a C-ordered array is one run."""
    start, count, stride, single = 0, 1, 1, True
    for size, at, length in zip(full[::-1], offset[::-1], shape[::-1], strict=True):
        if at < 0 or at + length > size:
            raise _outside(full, offset, shape)
        if count != stride and length > 1:
            single = False
        start += at * stride
        count *= length
        stride *= size
    if not count:
        return 0, 0
    return (start, start + count) if single else None


def region(full: Shape, offset: Shape, shape: Shape) -> tuple:
    """The index that gives a view of that region. Slicing alone would clip a wrong one silently."""
    index = []
    for size, at, length in zip(full, offset, shape, strict=True):
        if at < 0 or at + length > size:
            raise _outside(full, offset, shape)
        index.append(slice(at, at + length))
    return (*index, ...)


def uncovered(piece: TensorSlice) -> list[Box]:
    """The boxes of a slice that no part covers: its padding."""
    if sum(volume(part.box) for part in piece.parts) == math.prod(piece.shape):
        return []
    gaps = [whole(piece.shape)]
    for box, offset in piece.parts:
        covered = tuple((at, at + stop - start) for at, (start, stop) in zip(offset, box, strict=True))
        gaps = [rest for gap in gaps for rest in _without(gap, covered)]
    return gaps


def _without(box: Box, hole: Box) -> list[Box]:
    common = intersect(box, hole)
    if common is None:
        return [box]
    rest = []
    for dim, (start, stop) in enumerate(common):
        for low, high in ((box[dim][0], start), (stop, box[dim][1])):
            if low < high:
                rest.append(with_dim(box, dim, low, high))
        box = with_dim(box, dim, start, stop)
    return rest


def _outside(full: Shape, offset: Shape, shape: Shape) -> IndexError:
    return IndexError(f"A region of shape {shape} at {offset} is outside a slice of shape {full}.")
