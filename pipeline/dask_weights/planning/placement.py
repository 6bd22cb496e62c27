"""Which node, and which of its GPUs, each rank gets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dask_weights.errors import ClusterError, ConfigError, DeviceError
from dask_weights.models.slices import Layout
from dask_weights.text import counted

# Measured capacities this close count as equal, so that noise never moves a stage boundary.
_EQUAL_WITHIN = 0.1


class NodeGpu(NamedTuple):
    ordinal: int  # as the node's process numbers it
    uuid: str
    free: int


@dataclass(frozen=True)
class Node:
    """A Dask worker, as it described itself."""

    address: str
    name: str
    host: str
    machine: str  # equal for nodes that draw on the same physical memory
    available: int  # bytes of that memory
    room: int | None = None  # bytes that it can take before Dask pauses or kills it; None without a limit
    limit: int | None = None
    gpus: tuple[NodeGpu, ...] = ()
    held: int = 0  # ranks of any model that are on it already
    process_space: str = ""  # equal, and not empty, for nodes that can map each other's shared memory


@dataclass(frozen=True)
class Placement:
    """A place for one rank."""

    node: str
    worker: str = ""
    host: str = ""
    device: str = "cpu"
    gpu: NodeGpu | None = None
    capacity: int | None = None
    process_space: str = ""


def share_memory(seats: Iterable[Placement]) -> bool:
    spaces = {(seat.host, seat.process_space) for seat in seats}
    return len(spaces) == 1 and all(spaces.pop())


def choose_device(
    nodes: Sequence[Node], device: str, ranks: int | None, per_device: int
) -> tuple[str, list[str]]:
    """ "cuda" or "cpu", and what a person should know about the choice. `ranks` is None if still open."""
    gpus = len({(node.host, gpu.uuid) for node in nodes for gpu in node.gpus})
    places = sum(map(len, free_seats(nodes, "cuda", per_device)))
    if device == "cpu" or (device == "auto" and not gpus):
        return "cpu", []
    if places >= (ranks or 1):
        return "cuda", []
    shortage = f"{counted(ranks or 1, 'rank')} but {counted(gpus, 'GPU')} on {counted(len(nodes), 'worker')}"
    fix = "Add GPUs with a worker each, or let ranks share one with ranks_per_device"
    if device == "auto":
        return "cpu", [f"Using host memory: there are {shortage} (ranks_per_device={per_device}). {fix}."]
    lacking = "" if gpus else " A GPU needs its driver and CuPy: pip install 'dask-weights[cuda12]'."
    raise DeviceError(
        f"device='cuda' was asked for {shortage} (ranks_per_device={per_device}). {fix}.{lacking}"
    )


def free_seats(
    nodes: Sequence[Node], device: str, per_device: int, taken: Iterable[Placement] = ()
) -> list[list[Placement]]:
    """Seats beside those `taken`, in tiers: ranks share a GPU, and then a worker, only when they must."""
    nodes = sorted(nodes, key=lambda node: (node.held, len(node.name), node.name))
    seated = {seat.node: seat for seat in taken}
    use = Counter(_device_of(seat) for seat in taken)
    tiers: list[list[Placement]] = []
    for again in (False, True):
        for most in range(1, per_device + 1):
            tiers.append([])
            for node in nodes:
                if (node.address in seated) != again:
                    continue
                offered = [seated[node.address]] if again else _seats_of(node, device)
                seat = next((seat for seat in offered if use[_device_of(seat)] < most), None)
                if seat is not None:
                    seated[node.address] = seat
                    use[_device_of(seat)] += 1
                    tiers[-1].append(seat)
    return [tier for tier in tiers if tier]


def seat_ranks(tiers: Sequence[Sequence[Placement]], layout: Layout, workers: int) -> list[Placement]:
    """A seat for each rank. A tensor group stays on one host where it can, and among equal seats."""
    pool: list[Placement] = []
    for tier in tiers:
        if len(pool) < layout.world_size:
            pool += tier
    if len(pool) < layout.world_size:
        raise ClusterError(
            f"The layout needs {counted(layout.world_size, 'rank')}, but the cluster has room for "
            f"{len(pool)} on {counted(workers, 'free worker')}. Add workers, choose smaller sizes or raise "
            "ranks_per_device."
        )
    level = _levels(pool)
    by_host: dict[str, list[Placement]] = defaultdict(list)
    for seat in sorted(pool, key=lambda seat: -level[seat.capacity]):
        by_host[seat.host].append(seat)

    order = {id(seat): position for position, seat in reversed(list(enumerate(pool)))}
    groups: list[list[Placement]] = []
    spare: list[Placement] = []
    for seats in by_host.values():
        whole = len(seats) - len(seats) % layout.tp
        groups += _groups(seats[:whole], layout.tp)
        spare += seats[whole:]
    groups.sort(key=lambda group: (-level[group[-1].capacity], order[id(group[0])]))
    groups = (groups + _groups(spare, layout.tp))[: layout.pp * layout.dp]
    if len(set(level.values())) > 1:
        # A stage is only as large as its weakest replica, so replicas of a stage get neighbours in size.
        groups = [
            groups[stage * layout.dp + replica] for replica in range(layout.dp) for stage in range(layout.pp)
        ]
    return [seat for group in groups for seat in group]


def with_capacities(seats: Sequence[Placement], given: Any, nodes: Sequence[Node] = ()) -> list[Placement]:
    """The user's capacities, by rank or by node, in place of the measured ones."""
    if given is None:
        return list(seats)
    if isinstance(given, Mapping):
        known = {name for seat in seats for name in (seat.node, seat.worker)}
        known |= {name for node in nodes for name in (node.address, node.name)}
        if unknown := [name for name in given if name not in known]:
            raise ConfigError(
                f"capacities names {unknown[0]!r}, which is no node here. "
                f"Nodes: {', '.join(sorted(known - {''}))}."
            )
        return [
            replace(seat, capacity=given.get(seat.node, given.get(seat.worker, seat.capacity)))
            for seat in seats
        ]
    sizes = given if isinstance(given, tuple) else (given,) * len(seats)
    if len(sizes) != len(seats):
        raise ConfigError(
            f"capacities has {len(sizes)} entries for {counted(len(seats), 'rank')}. Give one per rank."
        )
    return [replace(seat, capacity=size) for seat, size in zip(seats, sizes, strict=True)]


def balancing_capacities(seats: Sequence[Placement], measured: bool) -> tuple[int, ...] | None:
    """What pipeline stages are balanced against; None where all ranks are alike."""
    sharers = Counter(_device_of(seat) for seat in seats)
    if any(seat.capacity is None for seat in seats):
        return None
    if not measured:
        return tuple(seat.capacity or 0 for seat in seats)
    shares = [replace(seat, capacity=(seat.capacity or 0) // sharers[_device_of(seat)]) for seat in seats]
    level = _levels(shares)
    return tuple(max(1, level[seat.capacity]) for seat in shares) if len(set(level.values())) > 1 else None


def _seats_of(node: Node, device: str) -> list[Placement]:
    seat = Placement(node.address, node.name, node.host, device, process_space=node.process_space)
    if device == "cuda":
        return [replace(seat, gpu=gpu, capacity=gpu.free) for gpu in node.gpus]
    room = node.available if node.room is None else min(node.room, node.available)
    return [replace(seat, capacity=max(0, room))]


def _device_of(seat: Placement) -> tuple[str, str]:
    return seat.host, seat.node if seat.gpu is None else seat.gpu.uuid


def _groups(seats: list[Placement], size: int) -> list[list[Placement]]:
    return [seats[start : start + size] for start in range(0, len(seats) - size + 1, size)]


def _levels(seats: Sequence[Placement]) -> dict[int | None, int]:
    """For each capacity, the least of those that count as equal to it."""
    levels: dict[int | None, int] = {None: 0} if any(seat.capacity is None for seat in seats) else {}
    floor = -1
    for capacity in sorted({seat.capacity for seat in seats if seat.capacity is not None}):
        if capacity > floor * (1 + _EQUAL_WITHIN):
            floor = capacity
        levels[capacity] = floor
    return levels
