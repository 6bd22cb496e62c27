"""A read chunk by chunk, each with its digest and the patches that lead up to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dask_weights.boxes import Box, cells, selection, tiles
from dask_weights.planning.reads import ReadItem, Target, clipped


class PatchRef(NamedTuple):
    """Where a patch is stored, and the digests of the chunk that it takes and the one that it makes."""

    object: int
    offset: int
    length: int
    before: bytes
    after: bytes


class ChunkRead(NamedTuple):
    item: ReadItem
    box: Box
    digest: bytes
    patches: list[PatchRef]  # since it was last stored whole, the oldest first
    foreseen: list[PatchRef]  # the last of them, which the plan expects the rank to lack

    @property
    def targets(self) -> list[Target]:
        return list(clipped(self.item.targets, self.box))

    @property
    def read(self) -> ReadItem:
        return self.item.within(self.box)

    @property
    def failure(self) -> str:
        """How an error about it begins."""
        return f"Rank {self.item.targets[0].rank} cannot load {self.item.tensor.name!r}"


def chunks_of(item: ReadItem) -> Iterator[ChunkRead]:
    """For a read of a tensor that has digests."""
    tensor = item.tensor
    assert tensor.chunks is not None
    touched = selection(cells(item.box, tensor.chunk_shape))
    digests = tensor.chunks[touched]["digest"].reshape(-1).tolist()
    histories: list[list[tuple]] = [[]] * len(digests)
    if tensor.patches is not None:
        histories = tensor.patches[touched].reshape(len(digests), -1).tolist()
    for box, digest, history in zip(tiles(item.box, tensor.chunk_shape), digests, histories, strict=True):
        rows = [row for row in history if row[2]]
        results = [*[row[3] for row in rows[1:]], digest]
        patches = [PatchRef._make((*row, after)) for row, after in zip(rows, results, strict=False)]
        had = sum([row[2] > 0 for row in history[: len(history) - item.behind]])
        yield ChunkRead(item, box, digest, patches, patches[had:])
