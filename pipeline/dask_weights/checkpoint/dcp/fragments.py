"""Joining the boxes that ranks saved into one tensor, which they must fill exactly once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_weights.boxes import Box, Shape, intersect, volume
from dask_weights.checkpoint.index import Fragment, StoredTensor
from dask_weights.errors import CheckpointError

# The edges of a mesh's boxes make one cell for each box. Only a damaged or hostile file makes far more.
_CELLS_PER_FRAGMENT = 256


def box_at(offsets: Shape, sizes: Shape) -> Box:
    return tuple([(at, at + size) for at, size in zip(offsets, sizes, strict=True)])


def joined(
    name: str, dtype: str, shape: Shape, fragments: Sequence[Fragment], files: Sequence[str], where: str
) -> StoredTensor:
    """`files` are the names of the checkpoint's objects, for messages."""
    fragments = sorted([each for each in fragments if volume(each.box)], key=lambda each: each.box)
    if fault := _fault(shape, fragments, files):
        raise CheckpointError(f"{where}: tensor {name!r} {fault}.")
    if len(fragments) == 1:
        return fragments[0].tensor
    return StoredTensor(name, dtype, shape, fragments=tuple(fragments))


def _fault(shape: Shape, fragments: Sequence[Fragment], files: Sequence[str]) -> str | None:
    for box, stored in fragments:
        if any(stop > size for (_, stop), size in zip(box, shape, strict=True)):
            return f"has the shape {list(shape)}, and {files[stored.object]} holds {_text(box)} of it"
    edges = [
        sorted({0, size, *[edge for box, _ in fragments for edge in box[dim]]})
        for dim, size in enumerate(shape)
    ]
    grid = [len(marks) - 1 for marks in edges]
    if math.prod(grid) > _CELLS_PER_FRAGMENT * max(1, len(fragments)):
        return f"is in {len(fragments):,} boxes that are too irregular to come from a mesh of ranks"

    filled = np.zeros(grid, bool)
    places = [{edge: place for place, edge in enumerate(marks)} for marks in edges]
    for box, stored in fragments:
        cells = tuple([slice(at[start], at[stop]) for at, (start, stop) in zip(places, box, strict=True)])
        if filled[cells].any():
            common, other = next((c, t) for b, t in fragments if (c := intersect(b, box)) is not None)
            return (
                f"has {_text(common)} in both {files[other.object]} and {files[stored.object]}. "
                "If they are of different saves, keep only the files of one"
            )
        filled[cells] = True
    if filled.all():
        return None
    cell = np.unravel_index(filled.argmin(), grid)
    hole = tuple((marks[place], marks[place + 1]) for marks, place in zip(edges, cell, strict=True))
    return f"is incomplete: no file holds {_text(hole)} of it. Copy the files of every rank"


def _text(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
