"""Batching reads into tasks, and choosing whether ranks read alone or for each other."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dask_weights.checkpoint.index import Checkpoint
from dask_weights.collector import collector_paused
from dask_weights.config import Tuning
from dask_weights.models.slices import Slices
from dask_weights.planning.changes import mark_unchanged
from dask_weights.planning.reads import ReadCosts, ReadItem, reads_of
from dask_weights.planning.sharing import merge_overlaps, ranks_of

# Passing blocks around ties the ranks to each other's pace. That is not worth a few norms.
LEAST_SAVING = 0.02
LEAST_TASKS_PER_RANK = 8
# Small blocks put thousands in flight. A step for each would cut the first reads into a few bytes apiece.
MOST_RAMP_STEPS = 6
# A request for a small tensor takes about as long as this many bytes do, so batches count it as such.
READ_OVERHEAD_BYTES = 16 << 10


class SharedBlock(NamedTuple):
    """Reads that `owner` fetches for all of `ranks`, itself among them."""

    owner: int
    ranks: tuple[int, ...]
    numbers: list[int]


@dataclass(frozen=True, eq=False)
class Schedule:
    """A load's reads and who does them. A read's number, its place in `reads`, names it in the ledgers."""

    reads: Sequence[ReadItem]
    batches: Mapping[int, list[list[int]]]  # by rank: the tasks that it does for itself
    blocks: Sequence[SharedBlock]
    bytes_to_read: Mapping[int, int]  # by rank, from storage
    bytes_from_peers: Mapping[int, int]
    local: bool
    sharing: str  # the choice and its reason, for the summary; empty if there was none to make

    def alone(self, rank: int) -> list[list[int]]:
        """All of a rank's reads as tasks of its own: the way on when a peer is lost."""
        return self.batches[rank] + [block.numbers for block in self.blocks if rank in block.ranks]

    def task_counts(self) -> Counter[int]:
        counts = Counter({rank: len(batches) for rank, batches in self.batches.items()})
        for block in self.blocks:
            counts.update(block.ranks)
        return counts


@collector_paused()
def schedule_reads(
    checkpoint: Checkpoint,
    slices: Mapping[int, Slices],
    costs: ReadCosts,
    tuning: Tuning,
    *,
    local: bool,
    share: bool | None = False,
    previous: Checkpoint | None = None,
) -> Schedule:
    """Schedule the ranks in `slices`. `previous` is the version that they already hold, if any."""
    wanted = [read for rank, own in slices.items() for read in reads_of(checkpoint, rank, own, costs)]
    if previous is not None:
        wanted = mark_unchanged(wanted, previous)
    wanted, sharing = _choose_sharing(wanted, share, local) if len(slices) > 1 else (wanted, "")

    by_ranks: dict[tuple[int, ...], list[ReadItem]] = defaultdict(list)
    for read in wanted:
        by_ranks[(read.targets[0].rank,) if len(read.targets) == 1 else ranks_of(read)].append(read)

    reads: list[ReadItem] = []
    batches: dict[int, list[list[int]]] = {}
    to_read, from_peers = dict.fromkeys(slices, 0), dict.fromkeys(slices, 0)
    most_tasks = max(LEAST_TASKS_PER_RANK, tuning.max_tasks // max(1, len(slices)))
    for rank in slices:
        own = by_ranks.pop((rank,), [])
        to_read[rank] = _stored_bytes(own)
        batches[rank] = _number(reads, _even_batches(own, tuning.task_bytes, most_tasks))

    blocks: list[tuple[float, SharedBlock]] = []
    for ranks, common in by_ranks.items():
        # Small models get smaller blocks, so that every rank has a turn at fetching.
        limit = min(tuning.block_bytes, max(1 << 20, sum(read.size for read in common) // (4 * len(ranks))))
        filled = _bounded_batches(common, limit, min(tuning.blocks_in_flight, MOST_RAMP_STEPS))
        for turn, (batch, numbers) in enumerate(zip(filled, _number(reads, filled), strict=True)):
            owner = ranks[len(blocks) % len(ranks)]
            to_read[owner] += _stored_bytes(batch)
            size = sum(read.size for read in batch)
            for rank in ranks:
                from_peers[rank] += size if rank != owner else 0
            blocks.append((turn / len(filled), SharedBlock(owner, ranks, numbers)))
    # Groups take turns, so that a rank in several of them does not keep one waiting.
    blocks.sort(key=lambda entry: entry[0])
    return Schedule(reads, batches, [block for _, block in blocks], to_read, from_peers, local, sharing)


def _choose_sharing(reads: list[ReadItem], share: bool | None, local: bool) -> tuple[list[ReadItem], str]:
    if share is False:
        return reads, "off, as asked"
    if share is None and local:
        return reads, "off: local files, which the page cache shares"
    merged = merge_overlaps(reads)
    alone, once = _stored_bytes(reads), _stored_bytes(merged)
    if once >= alone:
        return reads, "off: no two ranks need the same bytes"
    saving = 1 - once / alone
    if share is None and saving < LEAST_SAVING:
        return reads, f"off: it would save only {saving:.1%} of the reading"
    return merged, f"on{', as asked' if share else ''}: it saves {saving:.0%} of the reading"


def _stored_bytes(reads: Iterable[ReadItem]) -> int:
    return sum([read.stored_size for read in reads])


def _even_batches(reads: list[ReadItem], task_bytes: int, most: int) -> list[list[ReadItem]]:
    """At most `most` batches of about equal work, each about `task_bytes` if that many suffice."""
    works = [_work(read) for read in reads]
    total = sum(works)
    count = min(most, -(-total // task_bytes))
    batches: list[list[ReadItem]] = [[] for _ in range(count)]
    done, limit = 0, max(1, total // max(1, count))
    for whole, work in zip(reads, works, strict=True):
        for read in (whole,) if work <= limit else whole.split(limit):
            work = work if read is whole else _work(read)
            batches[min(count - 1, (done + work // 2) * count // total)].append(read)
            done += work
    return [batch for batch in batches if batch]


def _work(read: ReadItem) -> int:
    return 1 if read.kept else read.size + READ_OVERHEAD_BYTES


def _bounded_batches(reads: list[ReadItem], limit: int, ramp: int) -> list[list[ReadItem]]:
    """Batches of at most `limit` bytes, unless one chunk is larger.

    The first `ramp` grow in steps. Equal ones that begin together would end together, and leave storage
    idle while they are all passed on.
    """
    batches: list[list[ReadItem]] = []
    room = 0
    for whole in reads:
        for read in whole.split(limit if len(batches) >= ramp else limit // ramp):
            if read.size > room:
                batches.append([])
                room = limit * min(len(batches), ramp) // ramp
            batches[-1].append(read)
            room -= read.size
    return batches


def _number(reads: list[ReadItem], batches: list[list[ReadItem]]) -> list[list[int]]:
    """Append the batches' reads to `reads`, and give the batches as numbers."""
    numbered = []
    for batch in batches:
        numbered.append(list(range(len(reads), len(reads) + len(batch))))
        reads += batch
    return numbered
