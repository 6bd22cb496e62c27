"""A client's side of what `custody` keeps on the scheduler: where a model's ranks are, and its state."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dask_weights.cluster.connection import ask
from dask_weights.cluster.tasks import ShardRef
from dask_weights.planning.placement import Seat
from dask_weights.transfer.job import Job

# The scheduler's event loop stalls on a large graph, so it gets at least this long to answer.
_LEAST_ANSWER_SECONDS = 30.0


class Place(NamedTuple):
    seat: Seat
    slot: str

    @classmethod
    def new(cls, seat: Seat) -> Place:
        return cls(seat, uuid.uuid4().hex)


@dataclass(frozen=True, eq=False, repr=False)
class Residence:
    """A version of a model, and where its ranks are."""

    job: Job
    places: tuple[Place, ...]
    generation: int = 0
    state: str = "loading"  # then "ready"; "unusable" after a reload failed

    @property
    def seats(self) -> list[Seat]:
        return [place.seat for place in self.places]

    def ref(self, rank: int, load: str = "") -> ShardRef:
        seat, slot = self.places[rank]
        return ShardRef(load, rank, seat.node, slot, self.generation)

    def moved(self, seats: Mapping[int, Seat]) -> Residence:
        places = [
            Place.new(seats[rank]) if rank in seats else place for rank, place in enumerate(self.places)
        ]
        return replace(self, places=tuple(places))

    def slots_by_node(self) -> dict[str, list[str]]:
        slots: dict[str, list[str]] = {}
        for seat, slot in self.places:
            slots.setdefault(seat.node, []).append(slot)
        return slots


class Lease:
    def __init__(self, client: Any, name: str | None, patience: float) -> None:
        self.client, self.name = client, name
        self.model = uuid.uuid4().hex
        self._seconds = max(patience, _LEAST_ANSWER_SECONDS)
        self._held = False

    async def hold(self, residence: Residence, orphaned: Residence | None, **fields: Any) -> None:
        """Make `residence` the record; slots that it drops are freed. A named model whose client goes
        becomes `orphaned`, and any other is freed."""
        left = self._info(orphaned) if orphaned is not None and self.name is not None else None
        info = self._info(residence)
        await self.ask("hold", info=info, owner=self.client.id, orphaned=left, new=not self._held, **fields)
        self._held = True

    async def poll(self, load: str | None = None, snapshot: bool = False) -> dict[str, Any]:
        answer: dict[str, Any] = await self.ask("poll", model=self.model, load=load, snapshot=snapshot)
        return answer

    async def release(self) -> None:
        await self.ask("release", model=self.model)

    async def ask(self, op: str, **fields: Any) -> Any:
        return await ask(self.client.scheduler, op, self._seconds, **fields)

    def _info(self, residence: Residence) -> dict[str, Any]:
        return {"model": self.model, "name": self.name, **describe(residence)}


def describe(residence: Residence) -> dict[str, Any]:
    job = residence.job
    return {
        "source": job.checkpoint.location.label,
        "layout": job.assignment.layout.sizes,
        "state": residence.state,
        "ranks": [
            {
                "rank": rank,
                "node": seat.node,
                "host": seat.host,
                "slot": slot,
                "device": seat.device,
                "capacity": seat.capacity,
                "bytes_kept": job.assignment.slices[rank].nbytes,
            }
            for rank, (seat, slot) in enumerate(residence.places)
        ],
    }


def lost_ranks(answer: Mapping[str, Any], frozen_after: float) -> dict[int, str]:
    """From a poll: the ranks that cannot be used now, each with what its worker did."""
    reasons = {"dead": "died or left the cluster", "retiring": "is being retired"}
    return {
        rank: reasons.get(condition) or f"froze: it has been silent for {quiet:.0f} s"
        for rank, condition, quiet in answer["nodes"]
        if condition in reasons or quiet > frozen_after
    }
