"""Finding other workers for ranks that were lost."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from dask_weights.cluster.client.connection import background
from dask_weights.cluster.client.model_state import POLL_SECONDS, Lease, ModelState, describe_loss, lost_ranks
from dask_weights.cluster.client.probe import frozen_after, visit
from dask_weights.cluster.seating import reseat
from dask_weights.errors import CapacityError, ClusterError, NodeLostError
from dask_weights.planning.placement import Node, Placement

# A spare that is there gets this long to answer, however short the wait for one to come.
_LEAST_VISIT_SECONDS = 2.0


async def find_seats(
    lease: Lease, residence: ModelState, lost: Mapping[int, str], per_device: int, seconds: float
) -> dict[int, Placement]:
    """Seats for lost ranks, waiting `seconds` for a worker to restart or join.

    A rank whose worker thaws meanwhile keeps its seat and its bytes, and is not in the result.
    """
    job, began = residence.job, monotonic()
    spares = _Spares(lease, residence, per_device)
    try:
        while True:
            now = lost_ranks(await lease.poll(), residence, frozen_after(job.loading))
            lost = {rank: now[rank] for rank in lost if rank in now}
            if not lost:
                return {}
            nodes = await spares.look(lost)
            try:
                return reseat(job, residence.seats, lost, nodes, per_device)
            except (ClusterError, CapacityError) as refusal:
                if monotonic() - began > max(seconds, _LEAST_VISIT_SECONDS * spares.answering):
                    causes = " ".join([describe_loss(residence, lost), str(refusal), *spares.unfit.values()])
                    raise NodeLostError(f"{causes} Add a worker and try again.") from None
            await spares.pause()
    finally:
        spares.close()


class _Spares:
    """Visits each on its own, so that one that is frozen or unfit does not hide the others."""

    def __init__(self, lease: Lease, residence: ModelState, per_device: int) -> None:
        self._lease, self._residence, self._per_device = lease, residence, per_device
        self._visits: dict[str, asyncio.Future[Node | str]] = {}
        self._nodes: dict[str, Node] = {}
        self.unfit: dict[str, str] = {}

    @property
    def answering(self) -> bool:
        return any(address not in self._nodes for address in self._visits)

    async def look(self, lost: Mapping[int, str]) -> list[Node]:
        """Those that have answered so far. They are asked again each time, as memory may come free."""
        loading, seats = self._residence.job.loading, self._residence.seats
        busy = {seat.node for rank, seat in enumerate(seats) if rank not in lost and self._per_device == 1}
        workers: dict[str, Any] = await self._lease.ask("workers")
        free = {address for address, silence in workers.items() if silence < frozen_after(loading)} - busy
        for address in free - self._visits.keys() - self.unfit.keys():
            self._visits[address] = background(visit(self._lease.client, address, loading))
        if self._visits:
            await asyncio.wait(self._visits.values(), timeout=POLL_SECONDS)
        for address in [address for address, visiting in self._visits.items() if visiting.done()]:
            self._nodes.pop(address, None)
            try:
                if isinstance(node := self._visits.pop(address).result(), Node):
                    self._nodes[address] = node
            except ClusterError as error:
                self.unfit[address] = str(error)
        return [node for address, node in self._nodes.items() if address in free]

    async def pause(self) -> None:
        if not self._visits:
            await asyncio.sleep(POLL_SECONDS)

    def close(self) -> None:
        for visiting in self._visits.values():
            visiting.cancel()
