"""Our Dask graphs. A load's is, for each rank: allocate, fill, seal, with every task pinned to its worker."""

from __future__ import annotations

import asyncio
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_weights.cluster.client.scheduler_client import SchedulerClient
from dask_weights.cluster.dask_private import finished
from dask_weights.cluster.names import KEY_PREFIX
from dask_weights.cluster.worker import tasks
from dask_weights.cluster.worker.shard_state import ShardSpec
from dask_weights.cluster.worker.shard_store import ShardRef
from dask_weights.config import Tuning
from dask_weights.memory.geometry import slice_starts
from dask_weights.models.slices import Slices
from dask_weights.planning.placement import Placement, share_memory
from dask_weights.progress import layer_label
from dask_weights.transfer.job import LoadJob

Key = tuple[str, int, int]

# Dask runs higher priorities first. Blocks are placed before more are fetched, and peers wait for those.
_PRIORITY = {"reserve": 4, "seal": 4, "place": 3, "fetch": 2, "lend": 2, "load": 1}


class Graph:
    """Tasks under keys that no other graph has; equal keys would give an earlier load's results."""

    def __init__(self, prefix: str = KEY_PREFIX) -> None:
        self._prefix = prefix
        self.token = uuid.uuid4().hex[:15] + "0"  # the digit keeps Dask from reading it as part of the name
        self.layer = f"{KEY_PREFIX}{self.token}"
        self.outputs: dict[int, Key] = {}  # by rank, or by a batch's number
        self._tasks: dict[Key, Task] = {}
        self._nodes: dict[Key, Sequence[str]] = {}
        self._counts: Counter[tuple[str, int]] = Counter()

    def group(self, verb: str) -> str:
        return f"{self._prefix}{verb}-{self.token}"

    def add(
        self, verb: str, rank: int, nodes: Sequence[str] | None, function: Callable[..., Any], *args: Any
    ) -> Key:
        """A task for one of `nodes`. Either every task of a graph names some, or none does."""
        key = (self.group(verb), rank, self._counts[verb, rank])
        self._counts[verb, rank] += 1
        self._tasks[key] = Task(key, function, *args)
        if nodes is not None:
            self._nodes[key] = nodes
        return key

    def pin(
        self, verb: str, function: Callable[..., Any], ref: ShardRef, *args: Any, after: Iterable[Key] = ()
    ) -> Key:
        """A task on the worker of a shard."""
        return self.add(
            verb, ref.rank, [ref.node], function, DataNode(None, ref), *args, *map(TaskRef, after)
        )

    def high_level(self) -> HighLevelGraph:
        annotations: dict[str, Any] = {"priority": _priority}
        if self._nodes:
            annotations |= {"workers": self._nodes.get, "allow_other_workers": False}
        return HighLevelGraph(
            {self.layer: MaterializedLayer(self._tasks, annotations=annotations)}, {self.layer: set()}
        )

    def submit(self, scheduler: SchedulerClient) -> dict[int, Any]:
        """The outputs' futures. `client.get` leaves a graph as it is; optimising could drop the pins."""
        if not self.outputs:
            return {}
        scheduler.expect_graph(len(self._tasks))
        with warnings.catch_warnings():
            # A large model's chunk table makes a large graph, and Dask's advice does not apply to it.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = scheduler.client.get(self.high_level(), list(self.outputs.values()), sync=False)
        return dict(zip(self.outputs, futures, strict=True))


async def first_failure(futures: Collection[Any]) -> bool:
    """True as soon as one of the futures has not ended well, and False once all have."""

    async def ended_well(future: Any) -> bool:
        await finished(future)
        return bool(future.status == "finished")

    waits = [asyncio.ensure_future(ended_well(future)) for future in futures]
    try:
        for next_one in asyncio.as_completed(waits):
            if not await next_one:
                return True
        return False
    finally:
        for wait in waits:
            wait.cancel()


class LoadGraph(Graph):
    """Loads the ranks in `refs`. Add their work, then `seal`."""

    def __init__(self, refs: Mapping[int, ShardRef], specs: Mapping[int, ShardSpec], tuning: Tuning) -> None:
        super().__init__()
        self._refs, self._specs = refs, specs
        self._opened = {
            rank: self.pin("reserve", tasks.allocate_shard, ref, specs[rank]) for rank, ref in refs.items()
        }
        self._filled: dict[int, list[Key]] = defaultdict(list)
        self._placed: dict[int, list[Key]] = defaultdict(list)
        self._window = tuning.blocks_in_flight

    def read(self, job: LoadJob, placements: Sequence[Placement], together: bool) -> LoadGraph:
        """Read from storage: as the schedule says if `together`, or else each rank all that it needs."""
        schedule = job.schedule
        for rank, ref in self._refs.items():
            request_bytes = job.source.request_bytes(job.assignment.slices[rank].nbytes)
            for numbers in schedule.batches[rank] if together else schedule.alone(rank):
                args: tuple[Any, ...] = job.packed(rank, numbers), request_bytes
                # Two, as the first may take a worker's only thread before the task that the rest wait for.
                if len(self._filled[rank]) >= 2:
                    key = self.pin("load", tasks.load_slices, ref, *args, after=[self._opened[rank]])
                else:
                    key = self.pin("load", tasks.allocate_and_load, ref, self._specs[rank], *args)
                self._filled[rank].append(key)
        # Blocks follow each other without a pause, so one request for each reader keeps them all busy.
        request_bytes = job.source.request_bytes(self._window * job.loading.tuning.block_bytes, turns=1)
        for owner, ranks, numbers in schedule.blocks if together else ():
            after = [self._opened[owner], *self._room_at(ranks)]
            near = job.loading.tuning.fast_paths and share_memory(placements[rank] for rank in ranks)
            args = job.packed(owner, numbers), request_bytes, near
            block = self.pin("fetch", tasks.fetch_shared, self._refs[owner], *args, after=after)
            others = [rank for rank in ranks if rank != owner]
            for rank in others:
                self._place(tasks.place_shared, rank, block, job.packed(rank, numbers, located=False))
            # The owner places its part as it fetches. Waiting on the block itself would keep it in memory.
            self._placed[owner].append(self._placed[others[0]][-1])
        return self

    def clone(self, job: LoadJob, donors: Sequence[ShardRef], ranks: Sequence[int]) -> LoadGraph:
        """Fill `ranks` from `donors`, which all hold the same slices and take turns."""
        slices, step = job.assignment.slices[ranks[0]], job.loading.tuning.block_bytes
        starts, size = slice_starts(slices)
        layers = _layer_bytes(slices, starts, job.assignment.layers, step)
        for turn, start in enumerate(range(0, size, step)):
            stop = min(start + step, size)
            after = self._room_at(ranks)
            block = self.pin("lend", tasks.lend_bytes, donors[turn % len(donors)], start, stop, after=after)
            for rank in ranks:
                self._place(tasks.copy_bytes, rank, block, start, DataNode(None, dict(layers[start])))
        return self

    def seal(self) -> LoadGraph:
        for rank, ref in self._refs.items():
            after = [self._opened[rank], *self._filled[rank], *self._placed[rank]]
            self.outputs[rank] = self.pin("seal", tasks.seal_shard, ref, after=after)
        return self

    def _place(self, function: Callable[..., None], rank: int, block: Key, *args: Any) -> None:
        self._placed[rank].append(
            self.pin("place", function, self._refs[rank], *args, after=[block, self._opened[rank]])
        )

    def _room_at(self, ranks: Iterable[int]) -> list[Key]:
        """A block waits until each receiver has placed the one a window before, which bounds memory."""
        lists = [self._placed[rank] for rank in ranks]
        return sorted({placed[-self._window] for placed in lists if len(placed) >= self._window})


def _priority(key: Key) -> int:
    """Within a kind, in the order of the checkpoint."""
    return (_PRIORITY.get(key[0].split("-")[1], 0) << 24) - key[2]


def _layer_bytes(
    slices: Slices, starts: Sequence[int], layers: Mapping[str, int | None], step: int
) -> dict[int, Counter[str]]:
    """The bytes of each layer in each `step` bytes of an arena."""
    found: dict[int, Counter[str]] = defaultdict(Counter)
    for piece, begin in zip(slices, starts, strict=True):
        end = begin + piece.nbytes
        for start in range(begin - begin % step, end, step):
            found[start][layer_label(layers.get(piece.name))] += min(start + step, end) - max(start, begin)
    return found
