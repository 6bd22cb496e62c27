"""Which indices of a DTensor a rank holds, going by its placements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_weights.errors import PlanError

# Half-open ranges of one dim, in the order in which the rank holds them.
Runs = list[tuple[int, int]]


class Cut(NamedTuple):
    """One mesh axis's cut of a dim: each of `blocks` blocks is cut `ways` ways, and we hold one."""

    ways: int
    position: int
    blocks: int = 1


def local_runs(name: str, tensor: Any) -> list[Runs] | None:
    """Per dim, what this rank holds of a DTensor. None if the rank is outside the tensor's mesh."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    runs = []
    for size, cuts in zip(tensor.shape, _cuts_by_dim(name, tensor, coordinate), strict=True):
        _refuse_nested_packing(name, cuts)
        runs.append(apply_cuts(size, cuts))
    return runs


def apply_cuts(size: int, cuts: Sequence[Cut]) -> Runs:
    """Cuts apply one after another, each with the uneven sizes of `torch.chunk`."""
    runs = _within([(0, size)], 0, size)
    for cut in cuts:
        blocks = [_chunk(runs, cut.blocks, block) for block in range(cut.blocks)]
        runs = [run for block in blocks for run in _chunk(block, cut.ways, cut.position)]
    return runs


def length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _chunk(runs: Runs, ways: int, position: int) -> Runs:
    step = -(-length(runs) // ways)
    return _within(runs, position * step, (position + 1) * step)


def _within(runs: Runs, first: int, last: int) -> Runs:
    """Elements `first` to `last` of the runs laid end to end."""
    kept, passed = [], 0
    for start, stop in runs:
        low, high = max(start, start + first - passed), min(stop, start + last - passed)
        if low < high:
            kept.append((low, high))
        passed += stop - start
    return kept


def _cuts_by_dim(name: str, tensor: Any, coordinate: Sequence[int]) -> list[list[Cut]]:
    from torch.distributed.tensor import placement_types as kinds

    by_dim: list[list[Cut]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        # Exact types, since a subclass may lay its elements out in any way.
        if type(placement) is kinds.Replicate:
            continue
        if type(placement) not in (kinds.Shard, kinds._StridedShard):
            raise PlanError(
                f"Cannot fill {name}: its placement {placement!r} is not a part of the stored tensor. "
                "Redistribute it to Shard or Replicate first."
            )
        ways = tensor.device_mesh.size(axis)
        if ways > 1:
            blocks = int(getattr(placement, "split_factor", 1))
            by_dim[placement.dim].append(Cut(ways, coordinate[axis], blocks))
    if not any(cut.blocks > 1 for cuts in by_dim for cut in cuts):
        for entry in getattr(tensor._spec, "shard_order", None) or ():
            if list(entry.mesh_dims) != sorted(entry.mesh_dims):
                raise PlanError(
                    f"Cannot fill {name}: its dim {entry.tensor_dim} has a custom shard order. "
                    "Redistribute it so that mesh axes cut it from left to right."
                )
    return by_dim


def _refuse_nested_packing(name: str, cuts: Sequence[Cut]) -> None:
    # When FSDP2 cuts the same dim as a packed cut (gate and up in one tensor), it computes with other
    # elements than its placements describe, and the tensor does not tell which reading its owner uses.
    for place, cut in enumerate(cuts[1:], 1):
        if cut.blocks not in (1, math.prod(later.ways for later in cuts[place + 1 :])):
            raise PlanError(
                f"Cannot fill {name}: one dim is cut both in packed blocks and by an outer mesh axis, which "
                "PyTorch reads in two ways. Let FSDP cut another dim of it (shard_placement_fn)."
            )
