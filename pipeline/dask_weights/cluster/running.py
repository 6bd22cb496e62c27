"""Calling a function on every rank's shard."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import cloudpickle
from dask.task_spec import DataNode

from dask_weights.cluster.client.graph import Graph
from dask_weights.cluster.client.load_operation import submit
from dask_weights.cluster.client.model_state import Lease, ModelState, describe_loss
from dask_weights.cluster.worker import process_groups
from dask_weights.cluster.worker.tasks import ShardRef, holding_of
from dask_weights.errors import ClusterError, ConfigError, NodeLostError
from dask_weights.memory.cuda.runtime import on_gpu
from dask_weights.models.slices import Layout

_ABORT_SECONDS = 5.0


class Group(NamedTuple):
    rendezvous: process_groups.Rendezvous
    own_gpus: bool
    timeout: float


def pack_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """As bytes, so that the scheduler never imports what the function needs."""
    if not callable(function):
        raise ConfigError(f"Expected a function of the shard, not a {type(function).__name__}.")
    return bytes(cloudpickle.dumps((function, args, kwargs)))


def call_on_shard(ref: ShardRef, call: bytes, layout: Layout, gpu: int | None, group: Group | None) -> Any:
    function, args, kwargs = pickle.loads(call)
    with ExitStack() as stack:
        shard = stack.enter_context(holding_of(ref).reading(ref.generation, layout))
        if gpu is not None:
            stack.enter_context(on_gpu(gpu, f"The function failed for rank {ref.rank}"))
        if group is not None:
            stack.enter_context(
                process_groups.joined(group.rendezvous, shard, gpu, group.own_gpus, group.timeout)
            )
        try:
            return function(shard, *args, **kwargs)
        except Exception as error:
            error.add_note(f"Raised on rank {ref.rank}, worker {ref.node}.")
            raise


def submit_call(lease: Lease, residence: ModelState, call: bytes, group: Group | None = None) -> list[Any]:
    graph, layout = Graph(), residence.job.assignment.layout
    for rank, seat in enumerate(residence.seats):
        args = [DataNode(None, value) for value in (call, layout, seat.gpu and seat.gpu.ordinal, group)]
        graph.outputs[rank] = graph.add("run", call_on_shard, residence.ref(rank), *args)
    return list(submit(lease.client, graph).values())


async def open_group(client: Any, residence: ModelState) -> Group:
    seats, patience = residence.seats, residence.job.loading.patience
    if len({seat.node for seat in seats}) < len(seats):
        raise ClusterError("process_group=True needs a worker for each rank, but some ranks share one.")
    opening = client.run(_open_rendezvous, len(seats), workers=[seats[0].node])
    try:
        [rendezvous] = (await asyncio.wait_for(opening, max(patience, 60))).values()
    except OSError:
        raise NodeLostError(describe_loss(residence, {0: "does not answer"})) from None
    gpus = {(seat.host, seat.gpu.uuid) for seat in seats if seat.gpu}
    return Group(rendezvous, len(gpus) == len(seats), max(patience, 60))


async def close_group(client: Any, residence: ModelState, group: Group, ended_well: bool) -> None:
    """After a failure some worker may never answer. The others get the message all the same."""
    tokens = dict.fromkeys(residence.slots_by_node(), group.rendezvous[0])
    await on_nodes(client, tokens, _abort, _ABORT_SECONDS if ended_well else 1.0)


async def on_nodes(
    client: Any, arguments: Mapping[str, Any], function: Any, seconds: float
) -> dict[str, Any]:
    """`function(argument)` on each node, outside its task threads. Nodes that do not answer are left out."""
    results: dict[str, Any] = {}

    async def visit(node: str) -> None:
        with suppress(OSError, KeyError):
            results.update(
                await asyncio.wait_for(client.run(function, arguments[node], workers=[node]), seconds)
            )

    await asyncio.gather(*map(visit, arguments))
    return results


async def _open_rendezvous(world_size: int, dask_worker: Any) -> process_groups.Rendezvous:
    return await asyncio.to_thread(process_groups.open_rendezvous, dask_worker.ip, world_size)


async def _abort(token: str) -> None:
    await asyncio.to_thread(process_groups.abort, token)
