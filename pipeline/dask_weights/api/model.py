"""A model that is loaded on a cluster, as its user holds it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from dask_weights.batch import Progress
from dask_weights.cluster.client.connection import Connection
from dask_weights.cluster.client.controller import ModelController
from dask_weights.cluster.worker.call_task import pack_call, pack_submission
from dask_weights.config import DistributedConfig, switch
from dask_weights.errors import ConfigError
from dask_weights.models.slices import Layout
from dask_weights.planning.plan import LoadDistributionPlan
from dask_weights.telemetry.statistics import (
    DistributedStats,
    TensorParallelismStatistics,
    distributed_stats,
    tensor_parallel_stats,
)
from dask_weights.text import byte_size, counted, printable

_RELOAD_OPTIONS = (
    "storage_options",
    "mirrors",
    "verify",
    "cache_dir",
    "retries",
    "timeout",
    "allow_missing_chunks",
)


@dataclass(frozen=True)
class ModelHealth:
    """True if the model can be used."""

    state: str  # "ready", "degraded" (some ranks are gone) or "unusable" (a reload failed)
    lost: Mapping[int, str]  # rank -> what its worker did
    nodes: tuple[str, ...]  # by rank

    @property
    def ok(self) -> bool:
        return self.state == "ready"

    @property
    def lost_ranks(self) -> list[int]:
        return sorted(self.lost)

    def __bool__(self) -> bool:
        return self.ok


class DistributedModel:
    """With an asynchronous Client, every method that talks to the cluster returns an awaitable."""

    def __init__(self, connection: Connection, controller: ModelController) -> None:
        self._connection, self._controller = connection, controller
        self.closes_connection = False  # whether no loader is left to do that

    @property
    def client(self) -> Any:
        return self._connection.client

    @property
    def name(self) -> str | None:
        return self._controller.registry.name

    @property
    def closed(self) -> bool:
        return self._controller.closed

    @property
    def plan(self) -> LoadDistributionPlan:
        return self._controller.plan

    @property
    def layout(self) -> Layout:
        return self._controller.state.job.assignment.layout

    @property
    def config(self) -> Mapping[str, Any]:
        """The checkpoint's `config.json`."""
        return self._controller.state.job.checkpoint.config

    @property
    def snapshot(self) -> dict[str, Any]:
        """All that telemetry recorded of the latest load, reload, repair or scale-out."""
        return self._controller.latest.snapshot or {}

    @property
    def stats(self) -> DistributedStats:
        return distributed_stats(self.snapshot) if self.snapshot else DistributedStats()

    def tensor_parallel_stats(self, rank: int = 0) -> TensorParallelismStatistics:
        if not 0 <= rank < self.layout.world_size:
            raise ConfigError(f"The model has ranks 0 to {self.layout.world_size - 1}, not {rank}.")
        return tensor_parallel_stats(self._controller.whole.snapshot or {}, rank)

    def run(self, fn: Callable[..., Any], /, *args: Any, process_group: bool = False, **kwargs: Any) -> Any:
        """`fn(shard, *args, **kwargs)` on each rank's worker; the results in rank order.

        A Future among the arguments arrives as its value. With `process_group`, `torch.distributed` spans
        the ranks meanwhile: see `shard.groups`.
        """
        return self._connection.call(self._controller.run(pack_call(fn, args, kwargs, process_group)))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `run`, but gives a future for each rank at once. If `fn` takes `process_group`, it gets it."""
        call = pack_submission(fn, args, kwargs)
        if self.client.asynchronous:
            return self._controller.submit_now(call)
        return self._connection.call(self._controller.submit(call))

    def reload(
        self, source: Any, *, full: bool = False, progress: Progress | None = None, **options: Any
    ) -> Any:
        """Put another version of the weights at the same addresses.

        Between stores only changed chunks are read, which assumes that nobody wrote to the weights;
        `full` reads everything. `options` say how to read the new source. `mirrors` are not carried
        over, and `storage_options` only to a service that they were given for.
        """
        for option in options.keys() - _RELOAD_OPTIONS:
            raise ConfigError(
                f"A reload cannot change {option!r}. Its options: {', '.join(_RELOAD_OPTIONS)}."
            )
        loading = self._controller.reload_options(source, options)
        return self._connection.call(
            self._controller.reload(loading, switch("full", full, if_none=False), progress)
        )

    def health(self) -> Any:
        """A ModelHealth: which ranks are gone, and whether the model can be used."""
        return self._connection.call(self._health())

    def repair(self, *, progress: Progress | None = None) -> Any:
        """Load lost ranks on spare or restarted workers, or the last good version after a failed reload.

        Gives the ranks that were loaded.
        """
        return self._connection.call(self._controller.repair(progress))

    def scale(self, dp: int, *, progress: Progress | None = None) -> Any:
        """Add replicas on free workers, copied from their peers' memory, or drop the last ones."""
        return self._connection.call(self._controller.scale(DistributedConfig(dp=dp).dp or 1, progress))

    def close(self) -> Any:
        """Free the memory. A named model stays resident, unless its cluster was started for it."""
        return self._end(unload=self.name is None or self._connection.owns_cluster)

    def unload(self) -> Any:
        """Free the memory, of a named model too."""
        return self._end(unload=True)

    def _end(self, unload: bool) -> Any:
        async def end() -> None:
            if unload:
                await self._controller.release()
            self._controller.closed = True

        try:
            return (
                self._connection.call(end()) if self._connection.usable or self.client.asynchronous else None
            )
        finally:
            if self.closes_connection:
                self._connection.close()

    async def _health(self) -> ModelHealth:
        lost, held = await self._controller.lost(), self._controller.state
        state = "degraded" if lost and held.state == "ready" else held.state
        return ModelHealth(state, lost, tuple(placement.node for placement in held.placements))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await (self.close() if self.client.asynchronous else asyncio.to_thread(self.close))

    def __repr__(self) -> str:
        state = "closed" if self._controller.closed else self._controller.state.state
        size = f"{counted(self.layout.world_size, 'rank')}, {byte_size(self.plan.bytes_kept)}"
        return f"<DistributedModel {printable(self.name or self.plan.source)}: {size}, {state}>"

    def _repr_html_(self) -> str:
        from dask_weights.telemetry.views.notebook import model_html

        info = self._controller.registry.info(self._controller.state)
        return model_html(info | ({"state": "closed"} if self._controller.closed else {}), self.snapshot)
