"""The task that calls a user's function on a shard, and the workers' side of a process group."""

from __future__ import annotations

import asyncio
import pickle
from contextlib import ExitStack
from typing import Any, NamedTuple

from dask_weights.cluster.worker import process_groups
from dask_weights.cluster.worker.shard_store import ShardRef, state_of
from dask_weights.memory.cuda.runtime import on_gpu
from dask_weights.models.slices import Layout


class GroupSpec(NamedTuple):
    rendezvous: process_groups.Rendezvous
    own_gpus: bool
    timeout: float


def call_on_shard(
    ref: ShardRef, call: bytes, layout: Layout, gpu: int | None, group: GroupSpec | None
) -> Any:
    function, args, kwargs = pickle.loads(call)
    with ExitStack() as stack:
        shard = stack.enter_context(state_of(ref).reading(ref.generation, layout))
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


async def open_group(world_size: int, dask_worker: Any) -> process_groups.Rendezvous:
    return await asyncio.to_thread(process_groups.open_rendezvous, dask_worker.ip, world_size)


async def close_group(token: str) -> None:
    await asyncio.to_thread(process_groups.abort, token)
