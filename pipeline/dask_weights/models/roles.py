"""What a strategy knows of a tensor: where in the model it is needed, and how it may be cut."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from dask_weights.boxes import Shape, whole, with_dim
from dask_weights.dtypes import ITEMSIZE
from dask_weights.errors import PlanError
from dask_weights.models.cuts import Cut, Span
from dask_weights.models.slices import Part, TensorSlice


@dataclass(frozen=True, slots=True)
class Role:
    """One stored tensor, free of its family. With neither `cut` nor `refusal` it is kept whole."""

    name: str
    dtype: str  # in memory, after any cast
    shape: Shape
    layer: int | None = None  # numbered through all stacks; None outside the layers
    needed_by: tuple[int, ...] = (0,)  # a stage holds the tensor if it holds any of these layers
    cut: Cut | None = None
    add_after_reduce: bool = False
    refusal: str | None = None  # why the tensor cannot take part in a tensor cut
    experts: int = 0  # for a routed expert's tensor: how many experts its layer has
    understood: bool = True  # if not, it may belong to an expert, so experts cannot be spread either
    expert: int | None = None  # which one it is; None if all are stacked along dim 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def expert_dim(self) -> int | None:
        return 0 if self.experts and self.expert is None else None

    def obstacle(self, ways: int, pad_to: int | None = None) -> str | None:
        """Why the tensor cannot be cut `ways` ways, or None if it can."""
        if ways == 1:
            return None
        return self.refusal or (self.cut.obstacle(ways, pad_to) if self.cut else None)

    def slice(
        self,
        rank: int,
        index: int = 0,
        ways: int = 1,
        *,
        pad_to: int | None = None,
        experts: range | None = None,
    ) -> TensorSlice:
        """Part `index` of `ways`, for `rank`. By default, and for a tensor with no cut, all of it.

        `pad_to` pads a vocabulary to a multiple of it. `experts` picks from stacked experts.
        """
        stacked = None if experts is None or self.expert_dim is None else (experts.start, experts.stop)
        geometry = _geometry(self.shape, self.cut, index, ways, pad_to, stacked)
        if geometry is None or (self.refusal and ways > 1):
            raise PlanError(f"Cannot cut {self.name} {ways} ways: {self.obstacle(ways, pad_to)}.")
        shape, parts = geometry
        return TensorSlice(
            self.name, rank, self.dtype, self.shape, shape, parts, self.add_after_reduce and ways > 1
        )


# Layers repeat, so a model of any depth has only a few geometries.
@lru_cache(maxsize=4096)
def _geometry(
    shape: Shape, cut: Cut | None, index: int, ways: int, pad_to: int | None, experts: Span | None
) -> tuple[Shape, tuple[Part, ...]] | None:
    if not 0 <= index < ways:
        raise PlanError(f"There is no part {index} of {ways}.")
    box, origin = whole(shape), (0,) * len(shape)
    if experts:
        box, shape = with_dim(box, 0, *experts), (experts[1] - experts[0], *shape[1:])
    if cut is None:
        return shape, (Part(box, origin),)
    if cut.obstacle(ways, pad_to):
        return None
    parts, length = [], 0
    for start, stop in cut.spans(index, ways, pad_to):
        parts.append(Part(with_dim(box, cut.dim, start, stop), _with_size(origin, cut.dim, length)))
        length += stop - start
    return _with_size(shape, cut.dim, cut.padded_length(ways, pad_to) or length), tuple(parts)


def _with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
