"""One pass over some of a model's ranks: a load, reload, repair or scale-out. Builds its graphs."""

from __future__ import annotations

import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import span

from dask_weights.cluster.client.graph import Graph, LoadGraph
from dask_weights.cluster.client.model_state import Lease, ModelState
from dask_weights.cluster.worker.shard_state import ShardSpec
from dask_weights.config import DistributedConfig
from dask_weights.transfer.batch import pack_slices


@dataclass(eq=False, repr=False)
class Operation:
    kind: str
    lease: Lease
    distributed: DistributedConfig
    residence: ModelState  # changes when a rank moves
    ranks: Collection[int]
    orphaned: ModelState | None = None  # what a named model becomes if the client goes meanwhile
    base: int | None = None  # the generation that a reload keeps bytes of
    donors: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # new rank -> ranks to copy from
    planning_seconds: float = 0.0
    summary: str = ""
    load: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    snapshot: dict[str, Any] | None = None  # telemetry's, as last seen

    def __post_init__(self) -> None:
        seats = {rank: self.residence.places[rank].seat for rank in self.ranks}
        self.description: dict[str, Any] = self.residence.job.description(seats) | {
            "load": self.load,
            "model": self.lease.model,
            "name": self.lease.name,
            "kind": self.kind,
            "planning_seconds": self.planning_seconds,
        }
        self._ranks_by_host = Counter(seat.host for seat in seats.values())
        self._planned = {rank["rank"]: rank for rank in self.description["ranks"]}

    async def begin(self, supervised: bool = True) -> None:
        begin = self.description | {"summary": self.summary}
        await self.lease.hold(self.residence, self.orphaned, begin=begin, supervised=supervised)

    def graph(self, ranks: Collection[int], together: bool) -> LoadGraph:
        """Only a first attempt at all of the ranks is `together`: later, each fetches what it lacks."""
        job = self.residence.job
        refs = {rank: self.residence.ref(rank, self.load) for rank in ranks}
        graph = LoadGraph(refs, {rank: self._opening(rank) for rank in ranks}, job.loading.tuning)
        if not self.donors:
            return graph.read(job, self.residence.seats, together).seal()
        alike = defaultdict(list)
        for rank in ranks:
            alike[self.donors[rank]].append(rank)
        for donors, takers in alike.items():
            graph.clone(job, [self.residence.ref(donor) for donor in donors], takers)
        return graph.seal()

    def submit(self, graph: Graph) -> dict[int, Any]:
        with span(f"weights {self.kind} {self.load}"):
            return submit(self.lease.client, graph)

    def _opening(self, rank: int) -> ShardSpec:
        job, seat = self.residence.job, self.residence.places[rank].seat
        slices, layers = job.assignment.slices[rank], job.assignment.layers
        return ShardSpec(
            slices=pack_slices(slices),
            device=seat.device,
            gpu=seat.gpu.ordinal if seat.gpu else 0,
            shared=self.lease.name is not None,
            need=job.need(rank),
            source=replace(job.source, neighbours=self._ranks_by_host[seat.host] or 1),
            layout=job.assignment.layout,
            config=job.checkpoint.config,
            layers={piece.name: layers.get(piece.name) for piece in slices},
            description=self.description | {"ranks": [self._planned[rank] | {"node": seat.node}]},
            base=self.base,
        )


def submit(client: Any, graph: Graph) -> dict[int, Any]:
    """Futures by rank. `client.get` leaves a graph as it is, where optimising could drop the pins."""
    with warnings.catch_warnings():
        # A large model's chunk table makes a large graph, and Dask's advice does not apply to it.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.get(graph.high_level(), list(graph.outputs.values()), sync=False)
    return dict(zip(graph.outputs, futures, strict=True))
