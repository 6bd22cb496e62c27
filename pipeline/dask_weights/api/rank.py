"""Loading one rank in this process, with no cluster."""

from __future__ import annotations

import functools
import logging
import os
import time
import uuid
from dataclasses import replace
from typing import Any

from dask_weights import plugins
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.cluster.seating import seat_model
from dask_weights.config import DistributedConfig, WeightLoadingConfig, split_options
from dask_weights.errors import ConfigError
from dask_weights.memory.arena import allocate
from dask_weights.memory.cuda.driver import has_context
from dask_weights.memory.destination import Destination
from dask_weights.memory.devices import current_gpu
from dask_weights.memory.shard import Shard
from dask_weights.models.slices import Layout, Slices
from dask_weights.planning.assignment import Assignment
from dask_weights.planning.fit import Need, check_fit
from dask_weights.planning.placement import Node, NodeGpu, Placement, choose_device
from dask_weights.progress import TaskContext
from dask_weights.telemetry.record import LoadRecord
from dask_weights.telemetry.statistics import DistributedStats, distributed_stats
from dask_weights.transfer.arrays import fill
from dask_weights.transfer.job import describe_rank
from dask_weights.transfer.this_node import this_node

logger = logging.getLogger(__name__)


def load_rank(
    source: Any, rank: int | None = None, *, into: Any = None, strict: bool = True, **options: Any
) -> Shard:
    """One rank's shard. `rank` defaults to torchrun's, and else to 0 where there is only one.

    `into` is a mapping of stored names to tensors, or a `torch.nn.Module`, to fill in place of new
    memory. Unless `strict` is false, each of its tensors must be in the checkpoint.
    """
    loading, distributed = split_options(source, options)
    if distributed.scheduler is not None:
        raise ConfigError(
            "load_rank reads in this process and takes no scheduler. Use dw.load for a cluster."
        )
    checkpoint = open_checkpoint(loading, plugins.formats)
    own = own_rank(rank)

    @functools.cache
    def assigned() -> tuple[Assignment, int]:
        assignment = seat_model(checkpoint, loading, distributed, None, ranks=()).job.assignment
        return assignment, _rank_in(assignment.layout, own, given=rank is not None)

    def planned() -> Slices:
        assignment, number = assigned()
        return assignment.slices[number]

    if into is None:
        assignment, number = assigned()
        seat = _seat_here(assignment, number, loading, distributed)
        arena = allocate(planned(), seat.device, loading.tuning, gpu=seat.gpu.ordinal if seat.gpu else 0)
        try:
            stats = _fill(checkpoint, arena, loading, number)
        except BaseException:
            arena.release()
            raise
        return Shard(arena, number, assignment.layout, checkpoint.config, stats)

    from dask_weights.binding.bind import bind

    binding = bind(into, checkpoint, planned, own or 0, loading, strict)
    if assigned.cache_info().currsize:
        layout, number = assigned()[0].layout, assigned()[1]
    elif any((distributed.tp, distributed.pp, distributed.ep, distributed.strategy)):
        raise ConfigError("DTensors say themselves how they are cut. Leave out strategy, tp, pp and ep.")
    else:
        layout, number = Layout(dp=max((own or 0) + 1, _environment("WORLD_SIZE") or 1)), own or 0
    stats = _fill(checkpoint, binding.destination, loading, number)
    binding.finish()
    shard = Shard(binding.destination, number, layout, checkpoint.config, stats)
    shard.missing, shard.unexpected = binding.missing, binding.unexpected
    return shard


def own_rank(rank: int | None) -> int | None:
    if rank is not None and (isinstance(rank, bool) or not hasattr(rank, "__index__")):
        raise ConfigError(f"rank must be a whole number, not {rank!r}.")
    return _environment("RANK") if rank is None else int(rank)


def _rank_in(layout: Layout, rank: int | None, given: bool) -> int:
    world = layout.world_size
    if world == 1 and not given:  # under torchrun too: every process gets the whole model
        return 0
    if rank is None:
        raise ConfigError(f"This layout has {world} ranks. Pass rank=, or run under torchrun.")
    if not 0 <= rank < world:
        origin = "" if given else " (the RANK variable; for replicas, pass dp=)"
        raise ConfigError(f"This layout has ranks 0 to {world - 1}, not {rank}{origin}.")
    return rank


def _seat_here(
    assignment: Assignment, rank: int, loading: WeightLoadingConfig, distributed: DistributedConfig
) -> Placement:
    """This process's place, checked for room. Under torchrun the local rank picks the GPU."""
    node = this_node(f"rank-{rank}", gpus=loading.device != "cpu")
    per_device, local_rank = distributed.ranks_per_device, _environment("LOCAL_RANK")
    neighbours = _neighbours()
    peers = [replace(node, address=str(number)) for number in range(neighbours)]
    device, notes = choose_device(peers, loading.device, neighbours, per_device)
    for note in notes:
        logger.warning(note)
    seat = Placement(
        node.address, host=node.host, device=device, gpu=_gpu(node, local_rank) if device == "cuda" else None
    )
    if assignment.layout.capacities is not None:
        seat = replace(seat, capacity=assignment.layout.capacities[rank])
    check_fit({rank: seat}, {rank: Need(assignment.slices[rank].nbytes, 0)}, [node])
    return seat


def _gpu(node: Node, local_rank: int | None) -> NodeGpu:
    """The process's current GPU if it has chosen one, and else its local rank's."""
    current = current_gpu()
    return node.gpus[current if current or has_context(0) else (local_rank or 0) % len(node.gpus)]


def _fill(
    checkpoint: Checkpoint, destination: Destination, loading: WeightLoadingConfig, rank: int
) -> DistributedStats:
    seat, load, context = (
        Placement(f"rank-{rank}", device=destination.device),
        uuid.uuid4().hex[:12],
        TaskContext(),
    )
    verified = loading.verify and checkpoint.has_digests
    record = LoadRecord(
        {"load": load, "verified": verified, "ranks": [describe_rank(rank, seat, destination.slices, {})]}
    )
    start = time.time()
    fill(checkpoint, destination, loading, context, _neighbours())
    destination.finish()
    task = {"ok": True, "start": start, "stop": time.time()}
    record.apply({"load": load, "rank": rank, "node": seat.node, "counts": context.drain(), "task": task})
    record.end()
    return distributed_stats(record.snapshot())


def _neighbours() -> int:
    return _environment("LOCAL_WORLD_SIZE") or 1


def _environment(variable: str) -> int | None:
    value = os.environ.get(variable)
    if value is not None and not value.isdecimal():
        raise ConfigError(f"The {variable} variable must be a whole number, not {value!r}.")
    return None if value is None else int(value)
