"""Where a model's ranks are and which version they hold, and keeping the scheduler's copy of that."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_weights.cluster.client.scheduler_client import SchedulerClient
from dask_weights.cluster.client.supervisor import Status, frozen_after, loss_of
from dask_weights.cluster.worker.shard_store import ShardRef
from dask_weights.planning.placement import Placement
from dask_weights.transfer.job import LoadJob


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    job: LoadJob
    placements: tuple[Placement, ...] = ()  # by rank
    slots: tuple[str, ...] = ()  # by rank. One names a rank on one worker, and is never used again.
    generation: int = 0
    state: str = "loading"  # then "ready"; "unusable" after a reload failed

    def ref(self, rank: int, load: str = "") -> ShardRef:
        return ShardRef(load, rank, self.placements[rank].node, self.slots[rank], self.generation)

    def placed(self, new: Mapping[int, Placement]) -> ModelState:
        """With these ranks moved or added, in empty slots, and with no more ranks than its job has."""
        ranks = range(self.job.assignment.layout.world_size)
        placements = [new[rank] if rank in new else self.placements[rank] for rank in ranks]
        slots = [uuid.uuid4().hex if rank in new else self.slots[rank] for rank in ranks]
        return replace(self, placements=tuple(placements), slots=tuple(slots))

    def slots_by_node(self) -> dict[str, list[str]]:
        by_node: dict[str, list[str]] = {}
        for placement, slot in zip(self.placements, self.slots, strict=True):
            by_node.setdefault(placement.node, []).append(slot)
        return by_node

    def lost_ranks(self, status: Status, frozen_after: float) -> dict[int, str]:
        """From a poll: the ranks that cannot be used now, each with what its worker did."""
        known: Mapping[str, Sequence[Any]] = status["slots"]
        causes = [
            loss_of(known[slot][0], known[slot][1], frozen_after) if slot in known else "was replaced"
            for slot in self.slots
        ]
        return {rank: cause for rank, cause in enumerate(causes) if cause}

    def describe_loss(self, lost: Mapping[int, str]) -> str:
        return " ".join(
            f"Lost rank {rank}: worker {self.placements[rank].node} {cause}." for rank, cause in lost.items()
        )

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.job.checkpoint.location.label,
            "layout": self.job.assignment.layout.sizes,
            "state": self.state,
            "ranks": [
                {
                    "rank": rank,
                    "node": placement.node,
                    "host": placement.host,
                    "slot": self.slots[rank],
                    "device": placement.device,
                    "capacity": placement.capacity,
                    "bytes_kept": self.job.assignment.slices[rank].nbytes,
                    "alive": True,  # as far as a client knows; the scheduler puts in what it sees
                }
                for rank, placement in enumerate(self.placements)
            ],
        }


class RegistryClient:
    """One model's entry in the scheduler's `ModelRegistry`."""

    def __init__(self, scheduler: SchedulerClient, name: str | None) -> None:
        self.scheduler, self.name = scheduler, name
        self.model = uuid.uuid4().hex
        self._held = False

    async def hold(self, state: ModelState, orphaned: ModelState | None, **fields: Any) -> Any:
        """Make `state` the record; slots that it drops are freed. A named model whose client goes
        becomes `orphaned`, and any other is freed."""
        left = self.info(orphaned) if orphaned is not None and self.name is not None else None
        fields |= {"new": not self._held, "frozen_after": frozen_after(state.job.loading)}
        self._held, owner = True, self.scheduler.client.id
        return await self.scheduler.change(
            "hold", info=self.info(state), owner=owner, orphaned=left, **fields
        )

    async def poll(self, load: str | None = None, snapshot: bool = False) -> Status:
        status: Status = await self.scheduler.request("poll", model=self.model, load=load, snapshot=snapshot)
        return status

    async def release(self) -> None:
        await self.scheduler.change("release", model=self.model)

    def info(self, state: ModelState) -> dict[str, Any]:
        return {"model": self.model, "name": self.name, **state.describe()}
