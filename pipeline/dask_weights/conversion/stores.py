"""Writing a store: the claim first, then the objects as a Dask graph, and the manifest last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_weights.boxes import selection
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.index import CHUNK, digest
from dask_weights.checkpoint.store import manifest
from dask_weights.checkpoint.store.metadata import MOST_CONSOLIDATED, encoded, group_metadata
from dask_weights.checkpoint.store.paths import MANIFEST, METADATA
from dask_weights.checkpoint.store.trailer import trailer_span
from dask_weights.conversion import claims
from dask_weights.conversion.jobs import Job, Progress, batches, run_jobs
from dask_weights.conversion.objects import Item, Written, items_of, put_anew, write_objects
from dask_weights.conversion.outputs import Output
from dask_weights.conversion.sources import TensorSource
from dask_weights.conversion.store_plan import StorePlan
from dask_weights.errors import StorageError


class Outcome(NamedTuple):
    objects: int
    chunks: int
    nbytes: int
    reused_bytes: int
    fingerprint: str


def write_store(
    source: TensorSource,
    blueprint: StorePlan,
    target: Output,
    dtype: str | None,
    client: Any,
    progress: Progress | None,
) -> Outcome:
    label, layout = source.checkpoint.location.label, digest(blueprint.header).hex()
    claim = claims.claim_of(label, source.version(), dtype, layout)
    resumed = claims.take(target, claim)
    items = list(items_of(blueprint.entries))
    try:
        written = _write_objects(source, items, target, claim, resumed, client, progress)
        sizes, chunks = _tables(items, written)
        data = manifest.encode(blueprint.header, sizes, chunks)
        limits.check_count(len(data), limits.MANIFEST_BYTES, "bytes", f"The manifest of {target.label}")
        _finish(blueprint, data, target, claim, resumed)
    except StorageError:
        done = _finished_by_twin(target, claim, items)
        if done is None:
            raise
        return done
    reused = sum(item.nbytes for item, result in zip(items, written, strict=True) if result.reused)
    return Outcome(len(sizes), len(chunks), sum(item.nbytes for item in items), reused, data[-16:].hex())


def _write_objects(
    source: TensorSource,
    items: Sequence[Item],
    target: Output,
    claim: bytes,
    resumed: bool,
    client: Any,
    progress: Progress | None,
) -> list[Written]:
    jobs = []
    for batch in batches(items, lambda item: item.nbytes):
        part = source.only({item.entry.name for item in batch})
        run = partial(write_objects, part, batch, target.location, target.policy, claim, resumed)
        jobs.append(Job(run, sum(item.nbytes for item in batch)))
    results = run_jobs("convert", jobs, client, progress, target.policy.timeout)
    return [written for batch in results for written in batch]


def _tables(items: Sequence[Item], written: Sequence[Written]) -> tuple[list[int], np.ndarray]:
    """The objects' sizes and the chunk table."""
    sizes: list[int] = []
    tables = []
    for item, (digests, _) in zip(items, written, strict=True):
        tiling = item.entry.tiling
        if item.is_first:
            tables.append(np.zeros(tiling.grid, CHUNK))
        if item.cell is not None:
            rows = tables[-1][selection(tiling.chunks_under(tiling.object_box(item.cell)))]
            positions = tiling.positions(item.cell)
            rows["object"] = len(sizes)
            rows["offset"] = positions * tiling.chunk_bytes
            rows["length"] = tiling.chunk_bytes
            rows["digest"] = np.frombuffer(digests, "V16")[positions]
            sizes.append(trailer_span(tiling, item.cell)[1])
    return sizes, np.frombuffer(b"".join(table.tobytes() for table in tables), CHUNK)


def _finish(blueprint: StorePlan, data: bytes, target: Output, claim: bytes, resumed: bool) -> None:
    claims.check_held(target, claim)
    # The group comes this late so that zarr, too, does not open a store that lacks an object.
    group = group_metadata(blueprint.entries, len(blueprint.entries) <= MOST_CONSOLIDATED)
    for name, content in {**blueprint.side_files, METADATA: encoded(group)}.items():
        put_anew(target, name, content, resumed)
    claims.check_held(target, claim)
    target.put(MANIFEST, data)
    target.sweep()


def _finished_by_twin(target: Output, claim: bytes, items: Sequence[Item]) -> Outcome | None:
    """A convert with the same claim that ends first sweeps away this one's partial files."""
    try:
        claims.check_held(target, claim)
        data = target.get(MANIFEST, limits.MANIFEST_BYTES)
    except StorageError:
        return None
    if data is None:
        return None
    found, nbytes = manifest.decode(data, target.label), sum(item.nbytes for item in items)
    return Outcome(len(found.object_sizes), len(found.chunks), nbytes, nbytes, found.checksum)
