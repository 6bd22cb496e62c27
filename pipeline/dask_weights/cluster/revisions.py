"""Planning a change to a loaded model: other weights in the same places, or other replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dask_weights import plugins
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.cluster.client.model_state import ModelState, Place
from dask_weights.config import DistributedConfig, WeightLoadingConfig
from dask_weights.errors import ConfigError, PlanError
from dask_weights.models.slices import Slices, TensorSlice
from dask_weights.planning.assignment import Assignment, assign
from dask_weights.planning.fit import Need, check_fit
from dask_weights.planning.placement import Node, free_seats, seat_ranks
from dask_weights.transfer.job import LoadJob

_RELOAD_FIX = "A reload keeps every address, so the tensors must match. Load it as a new model instead."


def reload_job(
    held: LoadJob,
    checkpoint: Checkpoint,
    loading: WeightLoadingConfig,
    distributed: DistributedConfig,
    full: bool,
) -> LoadJob:
    """The job that puts `checkpoint` into the slices of `held`, or a refusal."""
    old, label = held.checkpoint.tensors, checkpoint.location.label
    for name in sorted(old.keys() ^ checkpoint.tensors.keys())[:1]:
        raise PlanError(
            f"Cannot reload from {label}: it {'lacks' if name in old else 'adds'} {name!r}. {_RELOAD_FIX}"
        )
    for name, tensor in checkpoint.tensors.items():
        if tensor.shape != old[name].shape:
            shapes = f"{name!r} has shape {list(tensor.shape)}, not {list(old[name].shape)}"
            raise PlanError(f"Cannot reload from {label}: {shapes}. {_RELOAD_FIX}")

    # Equal shapes do not make equal cuts: the config may count heads differently.
    before = held.assignment
    after = assign(checkpoint, distributed, before.strategy, before.layout, loading.dtype, plugins.catalog())
    for mine, theirs in zip(before.slices[: before.layout.group_size], after.slices, strict=False):
        for piece in mine:
            if piece.name not in theirs or piece != theirs[piece.name]:
                raise PlanError(f"Cannot reload from {label}: {_difference(piece, theirs)}. {_RELOAD_FIX}")
        if len(theirs) != len(mine):
            extra = next(piece for piece in theirs if piece.name not in mine)
            raise PlanError(
                f"Cannot reload from {label}: rank {extra.rank} would also need {extra.name!r}. {_RELOAD_FIX}"
            )
    return LoadJob.of(
        checkpoint, loading, before, distributed.share, previous=None if full else held.checkpoint
    )


def _difference(piece: TensorSlice, theirs: Slices) -> str:
    if piece.name in theirs and theirs[piece.name].dtype != piece.dtype:
        dtypes = f"{theirs[piece.name].dtype}, not {piece.dtype}"
        return f"{piece.name!r} would be {dtypes} (a model loaded with dtype= casts each version)"
    return f"its config cuts {piece.name!r} differently for rank {piece.rank}"


def with_replicas(assignment: Assignment, dp: int) -> Assignment:
    layout, group = assignment.layout, assignment.layout.group_size
    step = group // (layout.pp * layout.tp)
    if dp % step:
        raise ConfigError(
            f"Cannot scale to dp={dp}: the experts span {step} replicas, so dp must be a multiple of {step}."
        )
    world = dp * layout.pp * layout.tp
    more = [
        Slices(replace(piece, rank=rank) for piece in assignment.slices[rank % group])
        for rank in range(layout.world_size, world)
    ]
    capacities = layout.capacities
    if capacities is not None:
        # Stages were balanced against the least capacity among the replicas, and must stay as they are.
        stride = layout.pp * layout.tp
        capacities = tuple(min(capacities[rank % stride :: stride]) for rank in range(world))
    return replace(
        assignment,
        layout=replace(layout, dp=dp, capacities=capacities),
        slices=(*assignment.slices[:world], *more),
    )


def scaled(residence: ModelState, dp: int, nodes: Sequence[Node], per_device: int) -> ModelState:
    """The residence with `dp` replicas; those added have seats, and nothing in them yet."""
    held, before = residence.job, len(residence.places)
    assignment = with_replicas(held.assignment, dp)
    job = LoadJob.of(held.checkpoint, held.loading, assignment, ranks=())
    places = residence.places[: assignment.layout.world_size]
    if dp > held.assignment.layout.dp:
        added = replace(assignment.layout, dp=dp - held.assignment.layout.dp)
        tiers = free_seats(nodes, residence.seats[0].device, per_device, residence.seats)
        seats = dict(enumerate(seat_ranks(tiers, added, len(nodes)), before))
        sizes = {rank: assignment.slices[rank].nbytes for rank in seats}
        needs = {
            rank: Need(size, min(size, held.loading.tuning.staging_bytes)) for rank, size in sizes.items()
        }
        check_fit(seats, needs, nodes)
        places += tuple(map(Place.new, seats.values()))
    return replace(residence, job=job, places=places)
