"""`verify`: read a whole store and say what in it is damaged."""

from __future__ import annotations

import os
import time
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from dask_weights.boxes import selection
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.open import read_manifest
from dask_weights.checkpoint.store.manifest import Manifest
from dask_weights.conversion.audits import Damage, audit_files, audit_objects, audit_tensors
from dask_weights.conversion.jobs import Job, Progress, batches, chosen_client, run_jobs
from dask_weights.conversion.objects import Item, items_of
from dask_weights.conversion.options import loading_options
from dask_weights.conversion.sources import StoredSource
from dask_weights.storage.base import Policy
from dask_weights.storage.sources import connect

_UNVERIFIED = "Unverified: only a store has digests, so this shows no more than that every value can be read."


@dataclass(frozen=True)
class VerifyResult:
    """True if nothing is damaged."""

    source: str
    format: str
    has_digests: bool
    tensors: int
    nbytes: int
    problems: tuple[Damage, ...]
    seconds: float
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def damaged_tensors(self) -> list[str]:
        return list(dict.fromkeys(each.tensor for each in self.problems if each.tensor is not None))

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "ok": self.ok,
            "damaged_tensors": self.damaged_tensors,
            "problems": [problem._asdict() for problem in self.problems],
            "notes": list(self.notes),
        }


def verify(
    source: str | os.PathLike[str],
    *,
    client: Any = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> VerifyResult:
    """Check every chunk, shard index, zarr.json and side file of a store against its manifest.

    Damage is returned, all of it; a source that cannot be opened at all raises. Other formats are read
    through. The tasks run where those of `convert` do. Neither a cache nor a mirror stands in for `source`.
    """
    began = time.perf_counter()
    loading = loading_options("verify", source, {**options, "cache_dir": None}).without_mirrors()
    origin = StoredSource.open(loading)
    checkpoint, manifest = origin.checkpoint, read_manifest(origin.checkpoint, loading)
    if manifest is None:
        problems, jobs = [], _tensor_jobs(origin)
    else:
        problems = audit_files(manifest, connect(checkpoint.location, Policy.of(loading)))
        jobs = _object_jobs(manifest, checkpoint, Policy.of(loading))
    with chosen_client(client, scheduler) as cluster:
        found = run_jobs("verify", jobs, cluster, progress, loading.patience)
    return VerifyResult(
        checkpoint.location.label,
        checkpoint.format,
        checkpoint.has_digests,
        len(checkpoint.tensors),
        checkpoint.nbytes,
        (*problems, *(problem for batch in found for problem in batch)),
        time.perf_counter() - began,
        (*checkpoint.notes, *([] if checkpoint.has_digests else [_UNVERIFIED])),
    )


def _object_jobs(manifest: Manifest, checkpoint: Checkpoint, policy: Policy) -> list[Job]:
    def rows(item: Item) -> Any:
        tiling, table = item.entry.tiling, checkpoint.tensors[item.entry.name].chunks
        if item.cell is None or table is None:
            return None
        return table[selection(tiling.chunks_under(tiling.object_box(item.cell)))]

    return [
        Job(
            partial(audit_objects, [(item, rows(item)) for item in batch], checkpoint.location, policy),
            sum(item.nbytes for item in batch),
        )
        for batch in batches(items_of(manifest.entries), lambda item: item.nbytes)
    ]


def _tensor_jobs(origin: StoredSource) -> list[Job]:
    return [
        Job(partial(audit_tensors, origin.only([t.name for t in batch])), sum(t.nbytes for t in batch))
        for batch in batches(origin.checkpoint.tensors.values(), lambda tensor: tensor.nbytes)
    ]
