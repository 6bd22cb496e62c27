"""What a reload can leave in place."""

from __future__ import annotations

import itertools

from dask_weights.boxes import cells, selection, tiles, with_dim
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.planning.reads import ReadItem


def mark_unchanged(reads: list[ReadItem], previous: Checkpoint) -> list[ReadItem]:
    """The same reads, cut so that each is wholly changed or wholly `kept`."""
    return [part for read in reads for part in _by_change(read, previous) if part.targets]


def _by_change(read: ReadItem, previous: Checkpoint) -> list[ReadItem]:
    new, old = read.tensor, previous.tensors[read.tensor.name]
    if new.chunks is None or old.chunks is None or not (new.has_digests and old.has_digests):
        return [read]
    if (new.dtype, new.shape, new.chunk_shape) != (old.dtype, old.shape, old.chunk_shape):
        return [read]
    touched = selection(cells(read.box, new.chunk_shape))
    same = new.chunks[touched]["digest"] == old.chunks[touched]["digest"]
    if same.all() or not same.any():
        return [read._replace(kept=bool(same.all()))]

    # Neighbours along dim 0 stay together, so that a stretch of changed rows is still one read.
    parts = []
    (top, bottom), step = read.box[0], new.chunk_shape[0]
    columns = tiles(read.box, (bottom - top, *new.chunk_shape[1:]))
    for column, flags in zip(columns, same.reshape(len(same), -1).T.tolist(), strict=True):
        start = top
        for kept, stretch in itertools.groupby(flags):
            stop = min(start + len(list(stretch)) * step, bottom)
            parts.append(read.within(with_dim(column, 0, start, stop))._replace(kept=kept))
            start = stop
    return parts
