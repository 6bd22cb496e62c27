"""What the page and the report draw, as plain data. Its size is bounded by the ranks, not by the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_weights import progress
from dask_weights.telemetry.diagnosis import examine, node_label
from dask_weights.telemetry.pace import Pace, paces, seconds_left
from dask_weights.telemetry.record import Snapshot, is_load, labelled
from dask_weights.telemetry.statistics import MEANINGS, distributed_stats, grouped_seconds, phase_seconds
from dask_weights.telemetry.timeline import rates
from dask_weights.text import printable

MAX_COLUMNS = 128  # of the map; with more layers than that, a column covers several
CHART_NODES = 8  # the slowest get a band of their own in the throughput chart
MAX_BINS = 60
MIN_BIN = 0.5  # seconds: narrower bins would show the rhythm in which tasks report


def layout_label(layout: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in layout.items() if size > 1) or "one rank"


def title(entry: Mapping[str, Any]) -> str:
    """A load's or a model's name, else the last part of its source."""
    return printable(entry["name"] or entry["source"].rstrip("/").rpartition("/")[2] or "model")


def load_entry(totals: Mapping[str, Any]) -> dict[str, Any]:
    """A line in the list of loads."""
    same = ("load", "kind", "state", "started", "seconds", "placed_bytes", "bytes_kept", "world_size")
    return {key: totals[key] for key in same} | {
        "title": title(totals),
        "is_load": is_load(totals["kind"]),
        "layout": layout_label(totals["layout"]) if is_load(totals["kind"]) else "",
    }


def model_entry(info: Mapping[str, Any]) -> dict[str, Any]:
    """A line in the list of models, with the memory of its fullest rank."""
    ranks = info["ranks"]
    bounded = [rank for rank in ranks if rank.get("capacity")]
    fullest = max(bounded, key=lambda rank: rank["bytes_kept"] / rank["capacity"], default=None)
    return {
        "title": title(info),
        "state": info["state"],
        "layout": layout_label(info["layout"]),
        "devices": sorted({rank["device"].partition(":")[0] for rank in ranks}),
        "bytes_kept": sum(rank["bytes_kept"] for rank in ranks),
        "lost": [rank["rank"] for rank in ranks if not rank["alive"]],
        "fullest": fullest and {key: fullest[key] for key in ("rank", "bytes_kept", "capacity")},
    }


def overview(snapshot: Snapshot, timelines: bool = False) -> dict[str, Any]:
    """One load in full. `timelines` adds each rank's rate over time, which costs more than all the rest."""
    ranked, stats = paces(snapshot), distributed_stats(snapshot)
    diagnosis, live = examine(snapshot, ranked), snapshot["state"] == "loading"
    left, blamed = seconds_left(snapshot, ranked), set(diagnosis.blamed)
    ranked = sorted(ranked, key=lambda pace: pace.rank["rank"] not in blamed)
    by_node: dict[str, list[Pace]] = {}  # slowest first
    for pace in ranked:
        by_node.setdefault(pace.rank["node"], []).append(pace)
    bins = max(1, min(MAX_BINS, int(snapshot["seconds"] / MIN_BIN)))
    columns, cells = _map(snapshot)
    ranks = [
        {"rank": rank["rank"], "node": printable(node_label(rank)), "cells": row}
        for rank, row in zip(snapshot["ranks"], cells, strict=True)
    ]
    if timelines:
        for entry, rank in zip(ranks, snapshot["ranks"], strict=True):
            entry["began"], entry["finish"] = rank["began"], rank["timeline"][-1][0]
            entry["rates"] = _series([rank], snapshot["seconds"], bins)
    return load_entry(snapshot) | {
        "source": printable(snapshot["source"]),
        "target": printable(snapshot["target"]),
        "tags": [printable(snapshot[key]) for key in ("strategy", "format") if snapshot[key]],
        "diagnosis": vars(diagnosis),
        "slowest": ranked[0].rank["rank"] if ranked and snapshot["placed_bytes"] else None,
        "rate": round(sum(pace.rate for pace in ranked if not pace.done) if live else stats.throughput()),
        "seconds_left": left,
        "stats": {key: value for key, value in vars(stats).items() if key != "node_load_times"},
        "times": [
            {"name": name, "seconds": seconds, "counts": MEANINGS[name]}
            for name, seconds in grouped_seconds(stats.phase_seconds).items()
        ],
        "tasks": sum(rank["tasks"] for rank in snapshot["ranks"]),
        "origins": _origins(snapshot),
        "columns": columns,
        "ranks": ranks,
        "nodes": [_node(group, live) for group in by_node.values()],
        "total_rates": _series([snapshot], snapshot["seconds"], bins),
        "node_rates": [
            _series([pace.rank for pace in group], snapshot["seconds"], bins)
            for group in list(by_node.values())[:CHART_NODES]
        ],
        "incidents": [
            incident | {"node": printable(incident["node"]), "message": _one_line(incident["message"])}
            for incident in snapshot["incidents"]
        ],
    }


def _one_line(message: str) -> str:
    return printable(" ".join(message.split()))


def _series(entries: list[dict[str, Any]], seconds: float, bins: int) -> list[int]:
    each = [rates(entry["timeline"], seconds, bins) for entry in entries]
    return [round(sum(column)) for column in zip(*each, strict=True)]


def _node(group: list[Pace], live: bool) -> dict[str, Any]:
    ranks = [pace.rank for pace in group]
    counts = ranks[0]["counts"]
    for rank in ranks[1:]:
        counts = counts | {key: counts.get(key, 0) + n for key, n in rank["counts"].items()}
    busy = [pace for pace in group if not pace.done] if live else []
    placed, finish = sum(rank["placed_bytes"] for rank in ranks), max(r["timeline"][-1][0] for r in ranks)
    capacities = [rank["capacity"] for rank in ranks]
    mean = placed / finish if finish else 0
    return {
        "node": printable(ranks[0]["node"]),
        "worker": ranks[0]["worker"] and printable(ranks[0]["worker"]),
        "ranks": sorted(rank["rank"] for rank in ranks),
        "device": printable(ranks[0]["device"]),
        "placed_bytes": placed,
        "bytes_kept": sum(rank["bytes_kept"] for rank in ranks),
        "capacity": max(capacities) if all(capacities) else None,  # a node's ranks share one device
        "rate": round(sum(pace.rate for pace in busy) if busy else mean),
        "phases": {phase: round(s, 4) for phase, s in phase_seconds(counts).items()},
        "retries": sum(labelled(counts, progress.RETRY).values()),
        "failed": sum(rank["failed"] for rank in ranks),
    }


def _origins(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Where the bytes came from. `rate` is what one reader gets from that copy."""
    counts = snapshot["counts"]
    seconds, copies = labelled(counts, progress.ORIGIN_SECONDS), labelled(counts, progress.ORIGIN_BYTES)
    mirrors = sorted((set(copies) | set(snapshot["origins"])) - {"source"})
    mirrored = counts.get(progress.MIRROR_BYTES, 0)
    amounts = [
        ("source", "source", counts.get(progress.SOURCE_BYTES, 0) - mirrored),
        *([("mirror", name, copies.get(name, 0)) for name in mirrors] or [("mirror", "mirror", mirrored)]),
        ("cache", "cache", counts.get(progress.CACHE_BYTES, 0)),
        ("peer", "peer", counts.get(progress.PEER_BYTES, 0)),
    ]
    if snapshot["kind"] == "reload":
        amounts.append(("unchanged", "unchanged", counts.get(progress.REUSED_BYTES, 0)))
    return [
        {
            "kind": kind,
            "name": printable(name),
            "where": printable(snapshot["origins"].get(name, "")),
            "bytes": nbytes,
            "rate": round(nbytes / seconds[name]) if seconds.get(name) else None,
        }
        for kind, name, nbytes in amounts
    ]


def _map(snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """The columns' labels, and each rank's cells: blank if not its layer, tenths placed, or # if full."""
    names = set().union(*(rank["layers"] for rank in snapshot["ranks"]))
    numbers = sorted((name for name in names if name.isdecimal()), key=int)
    width = max(1, -(-len(numbers) // MAX_COLUMNS))
    groups = [numbers[start : start + width] for start in range(0, len(numbers), width)]
    labels = [group[0] if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups]
    if rest := names.difference(numbers):
        groups.append(list(rest))
        labels.append(progress.NO_LAYER)
    column = {name: index for index, group in enumerate(groups) for name in group}
    return labels, [_cells(rank, column, len(groups)) for rank in snapshot["ranks"]]


def _cells(rank: dict[str, Any], column: dict[str, int], width: int) -> str:
    planned, placed = [0] * width, [0] * width
    for name, nbytes in rank["layers"].items():
        planned[column[name]] += nbytes
    for name, nbytes in rank["placed_layers"].items():
        placed[column[name]] += nbytes
    pairs = zip(placed, planned, strict=True)
    return "".join(["0123456789#"[10 * done // whole] if whole else " " for done, whole in pairs])
