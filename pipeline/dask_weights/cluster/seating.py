"""Planning for the nodes that there are: a whole model, or further ranks beside those seated."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from dask_weights import plugins
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.config import DistributedConfig, WeightLoadingConfig
from dask_weights.errors import CapacityError, ClusterError, WeightsError
from dask_weights.planning.assignment import assign, choose_layout
from dask_weights.planning.fit import check_fit
from dask_weights.planning.placement import (
    Node,
    Placement,
    balancing_capacities,
    choose_device,
    free_seats,
    seat_ranks,
    with_capacities,
)
from dask_weights.transfer.job import LoadJob


class Seating(NamedTuple):
    job: LoadJob
    seats: list[Placement]
    notes: list[str]


def seat_model(
    checkpoint: Checkpoint,
    loading: WeightLoadingConfig,
    distributed: DistributedConfig,
    nodes: Sequence[Node] | None,
    ranks: Collection[int] | None = None,
) -> Seating:
    """Cut and place the model, or refuse. Without a cluster, `nodes` is None. Only `ranks` are scheduled."""
    per_device = distributed.ranks_per_device
    catalog = plugins.catalog()
    notes: list[str] = []
    if nodes is None:
        strategy, layout = choose_layout(distributed, None, checkpoint, catalog)
        seats = [Placement(f"rank-{rank}", device=loading.device) for rank in range(layout.world_size)]
    else:
        if not nodes:
            raise ClusterError("The cluster has no running worker. Start some, or wait for them to join.")
        device, _ = choose_device(nodes, loading.device, None, per_device)
        places = sum(map(len, free_seats(nodes, device, per_device)))
        strategy, layout = choose_layout(distributed, places, checkpoint, catalog)
        device, notes = choose_device(nodes, loading.device, layout.world_size, per_device)
        seats = seat_ranks(free_seats(nodes, device, per_device), layout, len(nodes))
    seats = with_capacities(seats, distributed.capacities, nodes or ())
    layout = replace(layout, capacities=balancing_capacities(seats, measured=distributed.capacities is None))
    assignment = assign(checkpoint, distributed, strategy, layout, loading.dtype, catalog)
    job = LoadJob.of(checkpoint, loading, assignment, distributed.share, ranks=ranks)
    needs = {rank: job.need(rank) for rank in (range(len(seats)) if ranks is None else ranks)}
    check_fit(dict(enumerate(seats)), needs, nodes or ())
    return Seating(job, seats, notes)


def reseat(
    job: LoadJob, seats: Sequence[Placement], lost: Collection[int], nodes: Sequence[Node], per_device: int
) -> dict[int, Placement]:
    """New seats for the `lost` ranks, on the host of their tensor group where there is room."""
    tp = job.assignment.layout.tp
    taken = {rank: seat for rank, seat in enumerate(seats) if rank not in lost}
    found: dict[int, Placement] = {}
    for rank in sorted(lost, key=lambda rank: -job.assignment.slices[rank].nbytes):
        hosts = {seat.host for peer, seat in taken.items() if peer // tp == rank // tp}
        tiers = free_seats(nodes, seats[rank].device, per_device, taken.values())
        offers = [seat for tier in tiers for seat in sorted(tier, key=lambda seat: seat.host not in hosts)]
        refusal: WeightsError = ClusterError("There is no spare worker.")
        for seat in offers:
            trial = found | {rank: seat}
            try:
                check_fit(trial, {moved: job.need(moved) for moved in trial}, nodes)
            except CapacityError as error:
                refusal = error
                continue
            found[rank] = taken[rank] = seat
            break
        else:
            raise refusal
    return found
