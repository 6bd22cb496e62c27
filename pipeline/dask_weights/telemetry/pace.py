"""How fast each rank goes and when it will be done."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from dask_weights.telemetry.record import Snapshot
from dask_weights.telemetry.timeline import Points, placed_at

# A current rate is taken over the last third of the load, within these seconds: readers finish in bursts.
MIN_WINDOW, MAX_WINDOW = 5.0, 30.0
STALL = 5.0  # seconds without a finished read after which a rank counts as stalled


@dataclass(frozen=True)
class Pace:
    rank: dict[str, Any]  # its entry in the snapshot
    done: bool
    rate: float  # bytes a second: recent while it loads, else its mean
    finish: float  # seconds into the load, past or expected; infinite if it is not moving
    silence: float  # seconds since it last reported bytes; zero unless it is loading

    @property
    def stalled(self) -> bool:
        return self.silence >= STALL


def paces(snapshot: Snapshot) -> list[Pace]:
    """One for each rank, the one that finishes last first."""
    now, live = snapshot["seconds"], snapshot["state"] == "loading"
    found = [_pace(rank, now, live, snapshot["state"] == "done") for rank in snapshot["ranks"]]
    return sorted(found, key=lambda pace: (not pace.stalled, -pace.finish, -pace.silence))


def seconds_left(snapshot: Snapshot, ranked: list[Pace]) -> float | None:
    """A load ends with its last rank, however fast the others are. None if that cannot be told."""
    if snapshot["state"] != "loading" or not ranked or ranked[0].finish == math.inf:
        return None
    return max(0.0, ranked[0].finish - snapshot["seconds"])


def _pace(rank: dict[str, Any], now: float, live: bool, ended_well: bool) -> Pace:
    placed, left = rank["placed_bytes"], rank["bytes_kept"] - rank["placed_bytes"]
    if ended_well or not left:
        finish = rank["timeline"][-1][0]
        return Pace(rank, True, placed / finish if finish else 0.0, finish, 0.0)
    silence = now - rank["heard"] if live else 0.0
    mean = placed / now if now else 0.0
    rate = 0.0 if silence >= STALL else (live and _recent_rate(rank["timeline"], now)) or mean
    return Pace(rank, False, rate, now + left / rate if rate else math.inf, silence)


def _recent_rate(points: Points, now: float) -> float:
    last, placed = points[-1]
    # Reports come in steps. Ending the window at the newest one keeps the rate from sagging between them.
    end = max(last, now - 1.0)
    start = max(0.0, end - min(max(MIN_WINDOW, now / 3), MAX_WINDOW))
    before = placed_at(points, start)
    return (placed - before) / (end - start) if end > start and placed > before else 0.0
