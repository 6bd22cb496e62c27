"""The check of any strategy's result: nothing dropped, nothing out of bounds, nothing written twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dask_weights.boxes import Box, Shape, volume
from dask_weights.models.roles import Role
from dask_weights.models.slices import Layout, Part, TensorSlice


class InvalidSlices(Exception):
    """Says what a strategy got wrong. The caller adds which strategy."""


def checked_slices(
    slices: Iterable[TensorSlice], roles: Mapping[str, Role], layout: Layout, ranks: range
) -> dict[int, list[TensorSlice]]:
    """The slices of `ranks`, which are of one group, each rank's in the checkpoint's order.

    Each slice is checked. That nothing is dropped can be told only of a replica whose ranks are all here.
    """
    held: dict[str, dict[int, TensorSlice]] = defaultdict(dict)
    for piece in slices:
        if not isinstance(piece, TensorSlice):
            raise InvalidSlices(f"returned a {type(piece).__name__} where a TensorSlice belongs")
        if piece.name not in roles:
            raise InvalidSlices(f"returned a slice of {piece.name!r}, which the checkpoint does not have")
        if type(piece.rank) is not int or piece.rank not in ranks:
            raise InvalidSlices(
                f"gave {piece.name} to rank {piece.rank!r}, but the ranks are {ranks[0]} to {ranks[-1]}"
            )
        pieces = held[piece.name]
        if piece.rank in pieces:
            raise InvalidSlices(f"gave rank {piece.rank} two slices of {piece.name}; use one with two parts")
        pieces[piece.rank] = piece

    by_rank: dict[int, list[TensorSlice]] = {rank: [] for rank in ranks}
    sound: set[object] = set()
    group, replica = layout.group_size, layout.tp * layout.pp
    for name, role in roles.items():
        # Routed experts are spread over the whole group; all else is in each replica.
        span = group if role.experts else replica
        if name not in held and len(ranks) < span:
            continue
        pieces = held[name]
        geometry: list[object] = [role.shape, span]
        for rank, piece in pieces.items():
            if piece.dtype != role.dtype or piece.stored_shape != role.shape:
                raise InvalidSlices(f"changed the dtype or stored shape of {name} on rank {rank}")
            by_rank[rank].append(piece)
            geometry += (rank // span, piece.shape, piece.parts)
        # Layers repeat, so each way to share out a shape is checked once.
        if (key := tuple(geometry)) not in sound:
            _check_tensor(role, pieces, ranks, span)
            sound.add(key)
    return by_rank


def _check_tensor(role: Role, pieces: Mapping[int, TensorSlice], ranks: range, span: int) -> None:
    for piece in pieces.values():
        _check_slice(piece)
    for first in range(-(-ranks.start // span) * span, ranks.stop - span + 1, span):
        group = [pieces[rank] for rank in range(first, first + span) if rank in pieces]
        _check_covered(role, group, f"ranks {first} to {first + span - 1}")


def _check_covered(role: Role, pieces: Sequence[TensorSlice], ranks: str) -> None:
    if not pieces:
        raise InvalidSlices(f"dropped {role.name}: none of {ranks} holds it")
    total = math.prod(role.shape)
    missing = total - _union_volume({part.box for piece in pieces for part in piece.parts})
    if missing:
        raise InvalidSlices(
            f"dropped {missing} of the {total} elements of {role.name}: none of {ranks} holds them"
        )


def _check_slice(piece: TensorSlice) -> None:
    where = f"{piece.name} on rank {piece.rank}"
    if len(piece.shape) != len(piece.stored_shape) or not all(type(n) is int and n >= 0 for n in piece.shape):
        raise InvalidSlices(f"gave {where} the shape {piece.shape}; it is stored as {piece.stored_shape}")
    for part in piece.parts:
        if not isinstance(part, Part) or not _inside(part.box, piece.stored_shape):
            raise InvalidSlices(
                f"overran {where}: {part} is not inside the stored shape {piece.stored_shape}"
            )
        if len(part.offset) != len(piece.shape) or not _inside(_target(part), piece.shape):
            raise InvalidSlices(f"overran {where}: {part} does not fit the slice's shape {piece.shape}")
    kept = sum(volume(part.box) for part in piece.parts)
    for boxes in ({_target(part) for part in piece.parts}, {part.box for part in piece.parts}):
        if _union_volume(boxes) != kept:
            raise InvalidSlices(f"gave {where} parts that overlap")


def _target(part: Part) -> Box:
    return tuple((at, at + stop - start) for at, (start, stop) in zip(part.offset, part.box, strict=True))


def _inside(box: Box, shape: Shape) -> bool:
    return len(box) == len(shape) and all(
        type(start) is type(stop) is int and 0 <= start <= stop <= size
        for (start, stop), size in zip(box, shape, strict=True)
    )


def _union_volume(boxes: set[Box]) -> int:
    """Marks the cells between the boxes' edges, so the cost does not grow with the tensor."""
    if len(boxes) <= 1:
        return sum(map(volume, boxes))
    edges = [sorted({edge for span in spans for edge in span}) for spans in zip(*boxes, strict=True)]
    index = [{edge: position for position, edge in enumerate(dim)} for dim in edges]
    covered = np.zeros([len(dim) - 1 for dim in edges], dtype=np.int64)
    for box in boxes:
        covered[tuple(slice(at[start], at[stop]) for at, (start, stop) in zip(index, box, strict=True))] = 1
    for dim in reversed(edges):
        covered = covered @ np.diff(dim).astype(np.int64)
    return int(covered)
