"""A client's side of what `custody` keeps on the scheduler: where a model's ranks are, and its state."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

from dask_weights.cluster.client.connection import ask, background, unreachable
from dask_weights.cluster.client.probe import frozen_after
from dask_weights.cluster.worker.tasks import ShardRef
from dask_weights.errors import ClusterError
from dask_weights.planning.placement import Placement
from dask_weights.transfer.job import LoadJob

POLL_SECONDS = 0.2
# The scheduler's event loop stalls on a large graph, so it gets at least this long to answer.
_LEAST_ANSWER_SECONDS = 30.0
_LATE_SECONDS = 3600.0  # for which a change still waits for a scheduler that may thaw


class Place(NamedTuple):
    seat: Placement
    slot: str

    @classmethod
    def new(cls, seat: Placement) -> Place:
        return cls(seat, uuid.uuid4().hex)


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """A version of a model, and where its ranks are."""

    job: LoadJob
    places: tuple[Place, ...]
    generation: int = 0
    state: str = "loading"  # then "ready"; "unusable" after a reload failed

    @property
    def seats(self) -> list[Placement]:
        return [place.seat for place in self.places]

    def ref(self, rank: int, load: str = "") -> ShardRef:
        seat, slot = self.places[rank]
        return ShardRef(load, rank, seat.node, slot, self.generation)

    def moved(self, seats: Mapping[int, Placement]) -> ModelState:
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
        self._change: asyncio.Future[Any] | None = None  # the latest
        self._unanswered_until = 0.0

    async def hold(self, residence: ModelState, orphaned: ModelState | None, **fields: Any) -> None:
        """Make `residence` the record; slots that it drops are freed. A named model whose client goes
        becomes `orphaned`, and any other is freed."""
        left = self._info(orphaned) if orphaned is not None and self.name is not None else None
        fields |= {"new": not self._held, "frozen_after": frozen_after(residence.job.loading)}
        self._held = True
        await self.change("hold", info=self._info(residence), owner=self.client.id, orphaned=left, **fields)

    async def poll(self, load: str | None = None, snapshot: bool = False) -> dict[str, Any]:
        answer: dict[str, Any] = await self.ask("poll", model=self.model, load=load, snapshot=snapshot)
        return answer

    async def release(self) -> None:
        await self.change("release", model=self.model)

    async def ask(self, op: str, **fields: Any) -> Any:
        asking = background(ask(self.client.scheduler, op, _LATE_SECONDS, **fields))
        try:
            return await self._answer(asking)
        finally:
            asking.cancel()

    async def change(self, op: str, **fields: Any) -> Any:
        """Changes reach the scheduler in order, and also if the caller is interrupted or stops waiting."""
        earlier = self._change

        async def in_turn() -> Any:
            if earlier is not None and not earlier.done():
                await asyncio.wait([earlier])
            return await ask(self.client.scheduler, op, _LATE_SECONDS, **fields)

        self._change = background(in_turn())
        return await self._answer(self._change)

    async def _answer(self, asking: asyncio.Future[Any]) -> Any:
        """Dask would go on dialling a dead scheduler for half a minute, and wait on a frozen one for ever."""
        # The clean-up after one question went unanswered does not wait all over again.
        deadline = monotonic() + (POLL_SECONDS if monotonic() < self._unanswered_until else self._seconds)
        while self.client.status == "running":
            if (await asyncio.wait([asking], timeout=POLL_SECONDS))[0]:
                return asking.result()
            if monotonic() > deadline:
                self._unanswered_until = monotonic() + 5 * POLL_SECONDS
                raise unreachable(self.client.scheduler.address, TimeoutError())
        asking.cancel()
        raise ClusterError("The Dask client is closed, or has lost its scheduler.")

    def _info(self, residence: ModelState) -> dict[str, Any]:
        return {"model": self.model, "name": self.name, **describe(residence)}


def describe(residence: ModelState) -> dict[str, Any]:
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
                "alive": True,  # as far as a client knows; the scheduler puts in what it sees
            }
            for rank, (seat, slot) in enumerate(residence.places)
        ],
    }


def lost_ranks(answer: Mapping[str, Any], residence: ModelState, frozen_after: float) -> dict[int, str]:
    """From a poll: the ranks of `residence` that cannot be used now, each with what its worker did."""
    reasons = {"dead": "died or left the cluster", "retiring": "is being retired", "": "was replaced"}
    lost = {}
    for rank, place in enumerate(residence.places):
        condition, silence = answer["slots"].get(place.slot, ("", 0.0))
        if condition in reasons or silence > frozen_after:
            lost[rank] = reasons.get(condition) or f"froze: it has been silent for {silence:.0f} s"
    return lost


def describe_loss(residence: ModelState, lost: Mapping[int, str]) -> str:
    return " ".join(
        f"Lost rank {rank}: worker {residence.places[rank].seat.node} {reason}."
        for rank, reason in lost.items()
    )
