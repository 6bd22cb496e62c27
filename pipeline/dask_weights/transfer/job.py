"""A load that is planned to the last read, and can be run here or on a cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask_weights.checkpoint.index import CHUNK_BYTES, Checkpoint
from dask_weights.config import WeightLoadingConfig
from dask_weights.models.slices import Slices
from dask_weights.planning.assignment import Assignment
from dask_weights.planning.fit import Need
from dask_weights.planning.placement import Placement
from dask_weights.planning.plan import LoadDistributionPlan, RankPlan
from dask_weights.planning.schedule import Schedule, schedule_reads
from dask_weights.progress import layer_label
from dask_weights.transfer.batch import pack
from dask_weights.transfer.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class LoadJob:
    checkpoint: Checkpoint
    loading: WeightLoadingConfig
    assignment: Assignment
    source: Source
    schedule: Schedule

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        loading: WeightLoadingConfig,
        assignment: Assignment,
        share: bool | None = False,
        *,
        ranks: Iterable[int] | None = None,
        previous: Checkpoint | None = None,
    ) -> LoadJob:
        """Load `ranks`, by default all. `previous` is the version that they hold already, if any."""
        source, costs = Source.of(checkpoint, loading, checkpoint.tensors.values())
        slices = {
            rank: assignment.slices[rank]
            for rank in (range(len(assignment.slices)) if ranks is None else ranks)
        }
        schedule = schedule_reads(
            checkpoint, slices, costs, loading.tuning, local=source.local, share=share, previous=previous
        )
        return cls(checkpoint, loading, assignment, source, schedule)

    @property
    def verified(self) -> bool:
        return self.loading.verify and self.checkpoint.has_digests

    def packed(self, rank: int, numbers: Iterable[int], located: bool = True) -> bytes:
        reads = [(number, self.schedule.reads[number]) for number in numbers]
        return pack(self.checkpoint, reads, rank, self.assignment.layers, located=located)

    def need(self, rank: int) -> Need:
        tuning, kept = self.loading.tuning, self.assignment.slices[rank].nbytes
        if self.schedule.blocks:
            return Need(kept, min(tuning.staging_bytes, self.checkpoint.nbytes))
        each = max(2 * CHUNK_BYTES, self.source.piece_bytes)
        return Need(kept, min(tuning.staging_bytes, kept, each * self.source.readers))

    def plan(self, seats: Sequence[Placement], notes: Sequence[str] = ()) -> LoadDistributionPlan:
        assignment, schedule, tasks = self.assignment, self.schedule, self.schedule.task_counts()
        ranks = [
            RankPlan(
                rank,
                seat.node,
                len(slices),
                slices.nbytes,
                schedule.bytes_to_read.get(rank, 0),
                schedule.bytes_from_peers.get(rank, 0),
                tuple(
                    sorted(
                        {
                            layer
                            for piece in slices
                            if (layer := assignment.layers.get(piece.name)) is not None
                        }
                    )
                ),
                seat.device,
                seat.gpu.uuid if seat.gpu else None,
                seat.capacity,
                tasks[rank],
            )
            for rank, (seat, slices) in enumerate(zip(seats, assignment.slices, strict=True))
        ]
        return LoadDistributionPlan(
            [(seat.node, slices) for seat, slices in zip(seats, assignment.slices, strict=True)],
            assignment.total_layers,
            ranks=tuple(ranks),
            source=self.checkpoint.location.label,
            format=self.checkpoint.format,
            family=assignment.family,
            strategy=assignment.strategy,
            layout=assignment.layout,
            verified=self.verified,
            sharing=schedule.sharing,
            notes=(*self.checkpoint.notes, *assignment.notes, *notes),
        )

    def description(self, seats: Mapping[int, Placement]) -> dict[str, Any]:
        """What telemetry needs to know about the loading of these ranks."""
        assignment, tasks = self.assignment, self.schedule.task_counts()
        mirrors = {
            f"mirror-{n}": mirror.location.label for n, mirror in enumerate(self.checkpoint.mirrors, 1)
        }
        return {
            "source": self.checkpoint.location.label,
            "origins": {"source": self.checkpoint.location.label, **mirrors},
            "format": self.checkpoint.format,
            "strategy": assignment.strategy,
            "layout": assignment.layout.sizes,
            "verified": self.verified,
            "total_layers": assignment.total_layers,
            "ranks": [
                describe_rank(rank, seat, assignment.slices[rank], assignment.layers)
                | {"bytes_to_read": self.schedule.bytes_to_read.get(rank, 0), "tasks": tasks[rank]}
                for rank, seat in seats.items()
            ],
        }


def describe_rank(
    rank: int, seat: Placement, slices: Slices, layers: Mapping[str, int | None]
) -> dict[str, Any]:
    by_layer: Counter[int | None] = Counter()
    for piece in slices:
        by_layer[layers.get(piece.name)] += piece.nbytes
    return {
        "rank": rank,
        "node": seat.node,
        "worker": seat.worker,
        "host": seat.host,
        "device": seat.device,
        "capacity": seat.capacity,
        "bytes_kept": slices.nbytes,
        "partitions": sum(piece.is_cut for piece in slices),
        "layers": {layer_label(layer): size for layer, size in by_layer.items()},
    }
