"""Dividing a verify into tasks. A mirror stands in for storage that fails, and never for damage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask_weights.batch import BatchTask, Progress, TaskBatch
from dask_weights.boxes import selection
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.open import read_manifest
from dask_weights.checkpoint.store.manifest import Manifest
from dask_weights.cluster.client.runner import Runner
from dask_weights.config import WeightLoadingConfig
from dask_weights.conversion.audits import Damage, audit_files, audit_objects, audit_tensors
from dask_weights.conversion.budget import batches
from dask_weights.conversion.sources import StoredSource, facts_of
from dask_weights.conversion.store.objects import Item, items_of
from dask_weights.errors import SourceChangedError, StorageError
from dask_weights.progress import TaskContext
from dask_weights.storage.base import Location, Policy

Audit = Callable[[TaskContext], list[Damage]]
Finding = tuple[list[Damage], str | None]  # and the mirror that stood in, if one did

_UNVERIFIED = "Unverified: only a store has digests, so this shows no more than that every value can be read."
_RETRIES_BEFORE_A_MIRROR = 2


def find_damage(
    source: StoredSource, runner: Runner, progress: Progress | None
) -> tuple[list[Damage], list[str]]:
    """All that is damaged, and notes on what that rests on."""
    checkpoint, loading = source.checkpoint, source.loading
    # A copy that is compressed otherwise has other files, which say nothing about these.
    checkpoint = replace(checkpoint, mirrors=[each for each in checkpoint.mirrors if not each.recoded])
    manifest, findings = read_manifest(checkpoint, loading), []
    if manifest is None:
        tasks = _tensor_tasks(source)
    else:
        findings.append(_on_each_copy(partial(audit_files, manifest), checkpoint, loading)(TaskContext()))
        if manifest.bases:
            tasks = _tensor_tasks(StoredSource(checkpoint, replace(loading, verify=True)))
        else:
            tasks = _object_tasks(manifest, checkpoint, loading)
    findings += runner.run(TaskBatch("verify", tasks, loading, facts_of(checkpoint, loading)), progress)
    notes = [*checkpoint.notes, *([] if checkpoint.has_digests else [_UNVERIFIED])]
    notes += [
        f"Parts of {checkpoint.location.label} could not be read, and were checked in {label} instead."
        for label in dict.fromkeys(label for _, label in findings if label)
    ]
    return [damage for found, _ in findings for damage in found], notes


def _object_tasks(
    manifest: Manifest, checkpoint: Checkpoint, loading: WeightLoadingConfig
) -> list[BatchTask]:
    def expected(item: Item) -> Any:
        tiling, table = item.entry.tiling, checkpoint.tensors[item.entry.name].chunks
        if item.cell is None or table is None:
            return item, None, None
        rows = table[selection(tiling.chunks_under(tiling.object_box(item.cell)))]
        return item, rows, checkpoint.objects[int(rows["object"].flat[0])]

    return [
        BatchTask(
            _on_each_copy(partial(audit_objects, list(map(expected, batch))), checkpoint, loading),
            sum(item.nbytes for item in batch),
        )
        for batch in batches(items_of(manifest.entries), lambda item: item.nbytes)
    ]


def _tensor_tasks(source: StoredSource) -> list[BatchTask]:
    tasks = []
    for batch in batches(source.checkpoint.tensors.values(), lambda tensor: tensor.nbytes):
        part = source.only([tensor.name for tensor in batch])
        audits: dict[str | None, Audit] = {None: partial(audit_tensors, part)}
        if part.checkpoint.mirrors:
            alone = StoredSource(replace(part.checkpoint, mirrors=()), _impatient(part.loading))
            audits = {None: partial(audit_tensors, alone), "its mirrors": audits[None]}
        run = partial(_first_that_answers, list(audits.items()))
        tasks.append(BatchTask(run, sum(tensor.nbytes for tensor in batch)))
    return tasks


def _on_each_copy(
    audit: Callable[[Location, Policy, TaskContext], list[Damage]],
    checkpoint: Checkpoint,
    loading: WeightLoadingConfig,
) -> Callable[[TaskContext], Finding]:
    policy = Policy.of(_impatient(loading) if checkpoint.mirrors else loading)
    audits: list[tuple[str | None, Audit]] = [(None, partial(audit, checkpoint.location, policy))]
    for mirror in checkpoint.mirrors:
        policy = Policy.of(loading) if mirror is checkpoint.mirrors[-1] else policy
        audits.append((mirror.location.label, partial(audit, mirror.location, policy)))
    return partial(_first_that_answers, audits)


def _impatient(loading: WeightLoadingConfig) -> WeightLoadingConfig:
    retries = min(loading.max_retries, _RETRIES_BEFORE_A_MIRROR)
    return replace(loading, retries=retries, timeout=loading.patience / 4)


def _first_that_answers(audits: Sequence[tuple[str | None, Audit]], context: TaskContext) -> Finding:
    for label, audit in audits[:-1]:
        try:
            return audit(context), label
        except SourceChangedError:
            raise
        except StorageError:
            continue
    label, audit = audits[-1]
    return audit(context), label
