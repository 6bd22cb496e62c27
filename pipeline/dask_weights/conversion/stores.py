"""Writing a store: the claim first, then the objects as a batch of tasks, and the manifest last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_weights.batch import BatchTask, Progress, TaskBatch
from dask_weights.boxes import selection
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.index import CHUNK, digest
from dask_weights.checkpoint.store import manifest
from dask_weights.checkpoint.store.metadata import MOST_CONSOLIDATED, encoded, group_metadata
from dask_weights.checkpoint.store.paths import MANIFEST, METADATA
from dask_weights.checkpoint.store.trailer import trailer_bytes
from dask_weights.cluster.client.runner import Runner
from dask_weights.config import WeightLoadingConfig
from dask_weights.conversion import claims
from dask_weights.conversion.budget import batches
from dask_weights.conversion.objects import Item, Written, items_of, put_anew, write_objects
from dask_weights.conversion.outputs import Output
from dask_weights.conversion.sources import TensorSource, facts_of
from dask_weights.conversion.store_plan import StorePlan
from dask_weights.errors import StorageError


class WrittenStore(NamedTuple):
    objects: int
    chunks: int
    nbytes: int
    stored_bytes: int
    reused_bytes: int
    fingerprint: str


def write_store(
    source: TensorSource,
    plan: StorePlan,
    target: Output,
    loading: WeightLoadingConfig,
    runner: Runner,
    progress: Progress | None,
) -> WrittenStore:
    label, layout = source.checkpoint.location.label, digest(plan.header).hex()
    claim = claims.claim_of(label, source.version(), loading.dtype, layout, plan.compressed)
    resumed = claims.take(target, claim)
    items = list(items_of(plan.entries))
    tasks = [
        _task(source, batch, target, claim, resumed) for batch in batches(items, lambda item: item.nbytes)
    ]
    batch = TaskBatch("convert", tasks, loading, facts_of(source.checkpoint, loading, target.label))
    try:
        written = [each for result in runner.run(batch, progress) for each in result]
        sizes, chunks = _tables(items, written)
        data = manifest.encode(plan.header, sizes, chunks)
        limits.check_count(len(data), limits.MANIFEST_BYTES, "bytes", f"The manifest of {target.label}")
        _finish(plan, data, target, claim, resumed)
    except StorageError:
        done = _finished_by_twin(target, claim, items)
        if done is None:
            raise
        return done
    reused = sum(item.nbytes for item, result in zip(items, written, strict=True) if result.reused)
    nbytes = sum(item.nbytes for item in items)
    return WrittenStore(len(sizes), len(chunks), nbytes, sum(sizes), reused, data[-16:].hex())


def _task(
    source: TensorSource, items: Sequence[Item], target: Output, claim: bytes, resumed: bool
) -> BatchTask:
    part = source.only({item.entry.name for item in items})
    run = partial(write_objects, part, items, target.location, target.policy, claim, resumed)
    return BatchTask(run, sum(item.nbytes for item in items))


def _tables(items: Sequence[Item], written: Sequence[Written]) -> tuple[list[int], np.ndarray]:
    """The objects' sizes and the chunk table."""
    sizes: list[int] = []
    tables = []
    for item, (digests, stored, _) in zip(items, written, strict=True):
        tiling = item.entry.tiling
        if item.is_first:
            tables.append(np.zeros(tiling.grid, CHUNK))
        if item.cell is not None:
            rows = tables[-1][selection(tiling.chunks_under(tiling.object_box(item.cell)))]
            positions, lengths = tiling.positions(item.cell), np.array(stored)
            rows["object"] = len(sizes)
            rows["offset"] = (lengths.cumsum() - lengths)[positions]
            rows["length"] = lengths[positions]
            rows["digest"] = np.frombuffer(digests, "V16")[positions]
            sizes.append(sum(stored) + trailer_bytes(tiling, item.cell))
    return sizes, np.frombuffer(b"".join(table.tobytes() for table in tables), CHUNK)


def _finish(plan: StorePlan, data: bytes, target: Output, claim: bytes, resumed: bool) -> None:
    claims.check_held(target, claim)
    # The group comes this late so that zarr, too, does not open a store that lacks an object.
    group = group_metadata(plan.entries, len(plan.entries) <= MOST_CONSOLIDATED)
    for name, content in {**plan.side_files, METADATA: encoded(group)}.items():
        put_anew(target, name, content, resumed)
    claims.check_held(target, claim)
    target.put(MANIFEST, data)
    target.sweep()


def _finished_by_twin(target: Output, claim: bytes, items: Sequence[Item]) -> WrittenStore | None:
    """A convert with the same claim that ends first sweeps away this one's partial files."""
    try:
        claims.check_held(target, claim)
        data = target.get(MANIFEST, limits.MANIFEST_BYTES)
    except StorageError:
        return None
    if data is None:
        return None
    found, nbytes = manifest.decode(data, target.label), sum(item.nbytes for item in items)
    sizes = found.object_sizes.tolist()
    return WrittenStore(len(sizes), len(found.chunks), nbytes, sum(sizes), nbytes, found.checksum)
