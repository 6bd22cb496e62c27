"""The ways into a load on a cluster: `plan`, `load` and the loader that both use."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from dask_weights import plugins
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.cluster.client.connection import Connection, in_own_thread
from dask_weights.cluster.client.local_cluster import LocalWorkers
from dask_weights.cluster.seating import Seating, seat_model
from dask_weights.config import DistributedConfig, WeightLoadingConfig, split_options
from dask_weights.errors import ClusterError, ConfigError, ModelStateError
from dask_weights.memory.devices import visible_gpus
from dask_weights.planning.assignment import choose_layout
from dask_weights.planning.placement import Node
from dask_weights.telemetry.statistics import DistributedStats, distributed_stats

if TYPE_CHECKING:  # these import `distributed`, which waits until our own workers are on their way
    from dask_weights.api.model import DistributedModel
    from dask_weights.cluster.client.controller import ModelController

logger = logging.getLogger(__name__)

Progress = Callable[[dict[str, Any]], object]


class DistributedWeightLoader:
    """Loads through `client`, `distributed.scheduler` or the current Client; else starts a local cluster.

    With an asynchronous Client, `plan`, `load`, `graph` and `close` return awaitables.
    """

    def __init__(
        self, config: WeightLoadingConfig, distributed: DistributedConfig | None = None, client: Any = None
    ) -> None:
        if not isinstance(config, WeightLoadingConfig) or not isinstance(
            distributed, DistributedConfig | None
        ):
            raise ConfigError("A loader takes a WeightLoadingConfig and, optionally, a DistributedConfig.")
        self.config, self.distributed = config, distributed or DistributedConfig()
        self.nodes: list[Node] = []
        # The current Client is the one of this moment; connecting to an address can wait.
        scheduler = self.distributed.scheduler
        self._connection = None if scheduler and client is None else Connection.existing(client, scheduler)
        self._connecting = threading.Lock()
        self._opened: Checkpoint | None = None  # to size a local cluster, and then for the next plan
        self._tenant: ModelController | None = None
        self._graphed: ModelController | None = None
        self._models: list[DistributedModel] = []
        self._closed = False

    @property
    def client(self) -> Any:
        """The Dask client. Asking for it connects, or starts the local cluster."""
        return self._connect().client

    @property
    def dashboard_link(self) -> str | None:
        """The address of the Weights page; None where the scheduler serves no dashboard."""
        from dask_weights.cluster.client.probe import dashboard_link

        connection = self._connect()
        return connection.call(dashboard_link(connection.client, self.config))  # type: ignore[no-any-return]

    @property
    def snapshot(self) -> dict[str, Any]:
        """Telemetry's whole record of the latest load or reload; empty before any."""
        if self._tenant is None or self._connection is None:
            return {}
        operation, connection = self._tenant.latest, self._connection
        running = operation.snapshot is None or operation.snapshot["state"] == "loading"
        if running and connection.usable and not connection.client.asynchronous:
            for snapshot in connection.call(self._tenant.lease.ask("stats", load=operation.load))["loads"]:
                operation.snapshot = snapshot
        return operation.snapshot or {}

    async def initialize(self) -> None:
        """Reach every node, and check its version, device and memory."""
        connection = await asyncio.to_thread(self._connect)
        await connection.awaited(self._seat())

    def plan(self) -> Any:
        """The LoadDistributionPlan for the cluster as it is now. Reads metadata only."""

        async def planned() -> Any:
            job, seats, notes = await self._seat()
            return job.plan(seats, notes)

        return self._connect().call(planned())

    def load(self, name: str | None = None, progress: Progress | None = None) -> Any:
        """The DistributedModel. `progress` gets telemetry's snapshot a few times a second."""
        if name is not None and (not isinstance(name, str) or not name):
            raise ConfigError(f"name must be a non-empty string, not {name!r}.")
        return self._connect().call(self._load(name, progress))

    def graph(self) -> Any:
        """The load, not yet run: one Delayed per rank, which computes to a ShardRef.

        Nobody supervises a graph that you compute yourself. A later `load()` takes over what it loaded.
        """
        return self._connect().call(self._graph())

    def get_stats(self) -> DistributedStats:
        """Of the latest load or reload, a failed or running one too; zeros before any."""
        snapshot = self.snapshot
        return distributed_stats(snapshot) if snapshot else DistributedStats()

    def close(self) -> Any:
        """Close this loader's models, and the cluster if it started one."""
        self._closed, connection = True, self._connection
        if connection is None:
            return None
        try:
            return (
                connection.call(self._close())
                if connection.usable or connection.client.asynchronous
                else None
            )
        finally:
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await (
            self.close()
            if self._connection and self._connection.client.asynchronous
            else asyncio.to_thread(self.close)
        )

    def _connect(self) -> Connection:
        if self._closed:
            raise ModelStateError("The loader is closed. Make a new one.")
        with self._connecting:
            if self._connection is None:
                self._connection = (
                    Connection.existing(None, self.distributed.scheduler) or self._start_cluster()
                )
        return self._connection

    def _start_cluster(self) -> Connection:
        processes = LocalWorkers()
        try:
            self._opened = open_checkpoint(self.config, plugins.formats)
            gpus = 0 if self.config.device == "cpu" else len(visible_gpus())
            places = gpus * self.distributed.ranks_per_device
            ranks = choose_layout(self.distributed, places or None, self._opened, plugins.catalog())[
                1
            ].world_size
        except BaseException:
            processes.close()
            raise
        return Connection.local(processes, max(ranks, gpus), gpus, self.config.tuning)

    async def _seat(self) -> Seating:
        from dask_weights.cluster.client.probe import survey

        opened, self._opened = self._opened, None
        opening = in_own_thread(lambda: opened or open_checkpoint(self.config, plugins.formats))
        checkpoint, found = await asyncio.gather(opening, survey(self.client, self.config))
        self.nodes = found.nodes
        try:
            seating = await asyncio.to_thread(
                seat_model, checkpoint, self.config, self.distributed, found.nodes
            )
        except ClusterError as error:
            raise ClusterError(" ".join([str(error), *found.notes])) from None
        return seating._replace(notes=seating.notes + found.notes)

    async def _new_tenant(self, name: str | None) -> ModelController:
        from dask_weights.cluster.client.controller import ModelController

        began = perf_counter()
        seating = await self._seat()
        for note in seating.notes:
            logger.warning(note)
        self._tenant = ModelController(self.client, seating, self.distributed, name, perf_counter() - began)
        return self._tenant

    async def _load(self, name: str | None, progress: Progress | None) -> DistributedModel:
        from dask_weights.api.model import DistributedModel

        if self._graphed is not None and name is None:
            tenant, self._graphed = self._graphed, None
        else:
            tenant = await self._new_tenant(name)
        await tenant.load(progress)
        self._models = [model for model in self._models if not model.closed]
        self._models.append(DistributedModel(self._connect(), tenant))
        return self._models[-1]

    async def _graph(self) -> list[Any]:
        from dask.delayed import Delayed

        if self._graphed is None:
            self._graphed = await self._new_tenant(None)
            await self._graphed.latest.begin(supervised=False)
        graph = self._graphed.latest.graph(self._graphed.latest.ranks, together=True)
        tasks = graph.high_level()
        return [Delayed(key, tasks, layer=graph.layer) for key in graph.outputs.values()]

    async def _close(self) -> None:
        await asyncio.gather(*[model.close() for model in self._models])
        for tenant in (self._graphed, self._tenant):
            if tenant is not None and tenant.residence.state == "loading":
                await tenant.release()


def plan(source: Any, *, client: Any = None, **options: Any) -> Any:
    """The LoadDistributionPlan, from metadata only. Without a cluster the nodes are "rank-N"."""
    loading, distributed = split_options(source, options)
    connection = Connection.existing(client, distributed.scheduler)
    if connection is None:
        job, seats, notes = seat_model(open_checkpoint(loading, plugins.formats), loading, distributed, None)
        return job.plan(seats, notes)
    try:
        return DistributedWeightLoader(
            loading, replace(distributed, scheduler=None), connection.client
        ).plan()
    finally:
        connection.close()


def load(
    source: Any,
    *,
    client: Any = None,
    name: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Load `source` across a cluster's workers, and give the DistributedModel.

    A model with a `name` stays resident after its client has gone, and other processes can `attach`.
    """
    loader = DistributedWeightLoader(*split_options(source, options), client)
    try:
        if loader.client.asynchronous:
            return loader.load(name, progress)
        model = loader.load(name, progress)
    except BaseException:
        loader.close()
        raise
    model.closes_connection = True
    return model
