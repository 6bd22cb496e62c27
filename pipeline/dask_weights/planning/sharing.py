"""Finding the bytes that several ranks need, so that one of them fetches each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from dask_weights.boxes import Box
from dask_weights.checkpoint.index import StoredTensor
from dask_weights.planning.reads import ReadItem, Target, clipped


def merge_overlaps(reads: Iterable[ReadItem]) -> list[ReadItem]:
    """The same targets, served by reads that do not overlap. A read may then serve several ranks."""
    merged: list[ReadItem] = []
    by_tensor: dict[StoredTensor, list[ReadItem]] = defaultdict(list)
    for read in reads:
        (merged if read.kept else by_tensor[read.tensor]).append(read)
    for group in by_tensor.values():
        merged += group if len(group) == 1 else _disjoint(group)
    return merged


def ranks_of(read: ReadItem) -> tuple[int, ...]:
    return tuple(sorted({target.rank for target in read.targets}))


def _disjoint(reads: list[ReadItem]) -> list[ReadItem]:
    """Cut one tensor's reads at every edge that any of them has."""
    by_box: dict[Box, list[Target]] = defaultdict(list)
    for read in reads:
        by_box[read.box] += read.targets
    edges = [sorted({edge for span in spans for edge in span}) for spans in zip(*by_box, strict=True)]

    by_cell: dict[Box, list[Target]] = defaultdict(list)
    for box, targets in by_box.items():
        inside = [
            itertools.pairwise(marks[marks.index(start) : marks.index(stop) + 1])
            for marks, (start, stop) in zip(edges, box, strict=True)
        ]
        for cell in itertools.product(*inside):
            by_cell[cell] += targets if cell == box else clipped(targets, cell)
    return [
        reads[0]._replace(box=cell, targets=tuple(targets)) for cell, targets in by_cell.items() if targets
    ]
