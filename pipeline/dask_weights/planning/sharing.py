"""Finding the bytes that several ranks need, choosing who fetches each, and how the others get them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_weights.boxes import Box
from dask_weights.checkpoint.index import StoredTensor
from dask_weights.planning.reads import ReadItem, Target, clipped


class SharedBlock(NamedTuple):
    """Reads that are fetched once for several ranks. Its key is its place among a schedule's blocks."""

    numbers: list[int]
    parts: Mapping[int, int]  # by lead: the bytes that it and each of its twins keep
    stored_bytes: int


@dataclass
class Route:
    """How a rank comes by its parts of the blocks. Both lists are in the order of the keys."""

    fetches: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)  # a key; whom it serves besides
    receives: list[tuple[int, int]] = field(default_factory=list)  # a key; the rank that fetches it
    follows: int | None = None  # the twin from which it copies all the other blocks
    blocks: int = 0  # how many it has a part in
    bytes_to_read: int = 0
    bytes_from_peers: int = 0

    @property
    def peers(self) -> set[int]:
        ranks = {owner for _, owner in self.receives}.union(*[takers for _, takers in self.fetches])
        return ranks if self.follows is None else ranks | {self.follows}


def is_private(read: ReadItem) -> bool:
    """Whether the read depends on what a rank holds, so that no other rank can do it."""
    return read.kept


def route_blocks(
    blocks: Sequence[SharedBlock],
    twins: Mapping[int, Sequence[int]],
    kept: Mapping[int, int],
    between_leads: bool,
) -> dict[int, Route]:
    """Twins take turns at bringing a block in, and it then goes round their ring.

    If twins of several leads need it, one fetches it and hands the others their parts, unless
    `between_leads` is off. No rank sends more than twice what it keeps: a ring takes up to half of that, and
    a block that nobody can afford to hand out is fetched for each lead.
    """
    routes = {rank: Route() for ranks in twins.values() for rank in ranks}
    allowed = {rank: kept[lead] * (2 - (len(ranks) > 1)) for lead, ranks in twins.items() for rank in ranks}
    sent = dict.fromkeys(routes, 0)
    counts, totals = dict.fromkeys(twins, 0), dict.fromkeys(twins, 0)
    turns: dict[tuple[int, ...], int] = {}
    for key, block in enumerate(blocks):
        leads = tuple([lead for lead in block.parts if lead in twins])
        # The same turn for every lead keeps a block's first hop inside a replica, which often is one host.
        turn = turns[leads] = turns.get(leads, len(turns) - 1) + 1
        parts = {twins[lead][turn % len(twins[lead])]: block.parts[lead] for lead in leads}
        for lead in leads:
            counts[lead] += 1
            totals[lead] += block.parts[lead]

        owners = dict.fromkeys(parts, tuple[int, ...]())
        if between_leads and len(parts) > 1:
            whole = sum(parts.values())
            used, owner = min([((sent[it] + whole - own) / allowed[it], it) for it, own in parts.items()])
            if used <= 1:
                sent[owner] += whole - parts[owner]
                owners = {owner: tuple([rank for rank in parts if rank != owner])}
        for owner, takers in owners.items():
            routes[owner].fetches.append((key, takers))
            routes[owner].bytes_to_read += block.stored_bytes
            routes[owner].bytes_from_peers -= parts[owner]
            for taker in takers:
                routes[taker].receives.append((key, owner))

    for lead, ranks in twins.items():
        for place, rank in enumerate(ranks):
            routes[rank].follows = ranks[place - 1] if len(ranks) > 1 else None
            routes[rank].blocks = counts[lead]
            routes[rank].bytes_from_peers += totals[lead]
    return {rank: route for rank, route in routes.items() if route.blocks}


def merge_overlaps(reads: Iterable[ReadItem]) -> list[ReadItem]:
    """The same targets, served by reads that do not overlap. A read may then serve several ranks."""
    merged: list[ReadItem] = []
    by_tensor: dict[StoredTensor, list[ReadItem]] = defaultdict(list)
    for read in reads:
        (merged if is_private(read) else by_tensor[read.tensor]).append(read)
    for group in by_tensor.values():
        merged += group if len(group) == 1 else _disjoint(group)
    return merged


def ranks_of(read: ReadItem) -> tuple[int, ...]:
    if len(read.targets) == 1:
        return (read.targets[0].rank,)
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
