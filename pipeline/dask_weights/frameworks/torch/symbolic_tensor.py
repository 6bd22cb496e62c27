"""A tensor described as boxes of stored tensors, without any of its values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from dask_weights.boxes import Box, Shape, extent, whole, with_dim
from dask_weights.frameworks.torch.placements import Runs, length
from dask_weights.models.slices import TensorSlice


@dataclass(frozen=True, slots=True)
class Tile:
    """One box of a stored tensor, and where it lies in a mosaic."""

    name: str
    box: Box  # in the stored tensor
    place: Box  # in the mosaic
    dims: tuple[int | None, ...]  # the stored dim behind each of the mosaic's; None where it was stacked


@dataclass(frozen=True)
class Mosaic:
    """It answers the few torch calls that only move boxes about, so a library's own conversion code
    can be run on it to learn where each stored byte belongs. Any other call fails.
    """

    shape: Shape
    tiles: tuple[Tile, ...]

    @classmethod
    def of_tensor(cls, name: str, shape: Shape) -> Mosaic:
        box = whole(shape)
        return cls(shape, (Tile(name, box, box, tuple(range(len(shape)))),))

    @classmethod
    def of_slice(cls, piece: TensorSlice) -> Mosaic:
        dims = tuple(range(len(piece.shape)))
        tiles = []
        for box, offset in piece.parts:
            place = tuple((start, start + size) for start, size in zip(offset, extent(box), strict=True))
            tiles.append(Tile(piece.name, box, place, dims))
        nothing = whole((0,) * len(dims))  # a slice that is empty, or all padding, still has a source
        return cls(piece.shape, tuple(tiles) or (Tile(piece.name, nothing, nothing, dims),))

    def take(self, dim: int, runs: Runs) -> Mosaic:
        """The given ranges of one dim, laid end to end."""
        if runs == [(0, self.shape[dim])]:
            return self
        tiles, passed = [], 0
        for start, stop in runs:
            for tile in self.tiles:
                first, last = tile.place[dim]
                low, high = max(start, first), min(stop, last)
                if low >= high:
                    continue
                box, source = tile.box, tile.dims[dim]
                if source is not None:
                    shift = box[source][0] - first
                    box = with_dim(box, source, low + shift, high + shift)
                place = with_dim(tile.place, dim, passed + low - start, passed + high - start)
                tiles.append(Tile(tile.name, box, place, tile.dims))
            passed += stop - start
        return Mosaic(_put(self.shape, dim, length(runs)), tuple(tiles))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> Mosaic:
        return self

    def transpose(self, dim0: int, dim1: int) -> Mosaic:
        def swap(items: tuple) -> tuple:
            swapped = list(items)
            swapped[dim0], swapped[dim1] = items[dim1], items[dim0]
            return tuple(swapped)

        tiles = (replace(tile, place=swap(tile.place), dims=swap(tile.dims)) for tile in self.tiles)
        return Mosaic(swap(self.shape), tuple(tiles))

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list[Mosaic]:
        dim = range(self.ndim)[dim]
        total = self.shape[dim]
        edges = [*range(0, total, sizes), total] if isinstance(sizes, int) else [0, *accumulate(sizes)]
        if edges[-1] != total:
            raise ValueError(f"sizes {sizes} do not add up to the {total} that are stored")
        return [self.take(dim, [(edges[i], edges[i + 1])]) for i in range(len(edges) - 1)]

    def chunk(self, chunks: int, dim: int = 0) -> list[Mosaic]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unsqueeze(self, dim: int) -> Mosaic:
        dim = range(self.ndim + 1)[dim]
        tiles = (
            replace(tile, place=_insert(tile.place, dim, (0, 1)), dims=_insert(tile.dims, dim, None))
            for tile in self.tiles
        )
        return Mosaic(_insert(self.shape, dim, 1), tuple(tiles))

    @staticmethod
    def cat(mosaics: Sequence[Mosaic], dim: int = 0) -> Mosaic:
        dim = range(mosaics[0].ndim)[dim]
        if len({_put(mosaic.shape, dim, 0) for mosaic in mosaics}) > 1:
            raise ValueError(f"shapes {sorted({mosaic.shape for mosaic in mosaics})} cannot be joined")
        tiles, passed = [], 0
        for mosaic in mosaics:
            for tile in mosaic.tiles:
                start, stop = tile.place[dim]
                tiles.append(replace(tile, place=with_dim(tile.place, dim, passed + start, passed + stop)))
            passed += mosaic.shape[dim]
        return Mosaic(_put(mosaics[0].shape, dim, passed), tuple(tiles))

    @staticmethod
    def stack(mosaics: Sequence[Mosaic], dim: int = 0) -> Mosaic:
        return Mosaic.cat([mosaic.unsqueeze(dim) for mosaic in mosaics], dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("cat", "stack", "chunk", "split", "transpose", "unsqueeze"):
            return NotImplemented
        kwargs = dict(kwargs or {})
        if "split_size_or_sections" in kwargs:
            kwargs["sizes"] = kwargs.pop("split_size_or_sections")
        return getattr(cls, function.__name__)(*args, **kwargs)


def _put(items: tuple, position: int, item: Any) -> tuple:
    return (*items[:position], item, *items[position + 1 :])


def _insert(items: tuple, position: int, item: Any) -> tuple:
    return (*items[:position], item, *items[position:])
