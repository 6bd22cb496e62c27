"""`export`: a store, or any other checkpoint, as safetensors files that transformers opens."""

from __future__ import annotations

import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from dask_weights.checkpoint.store.paths import EXPORT_CLAIM
from dask_weights.config import byte_count
from dask_weights.conversion.jobs import Job, Progress, run_jobs
from dask_weights.conversion.options import loading_options
from dask_weights.conversion.outputs import Output, locate_target, open_target
from dask_weights.conversion.safetensors_files import INDEX, Member, divide, index_file, write_file
from dask_weights.conversion.sources import StoredSource
from dask_weights.conversion.store_plan import follow_dtype
from dask_weights.errors import CheckpointError, ConfigError, StorageError
from dask_weights.planning.assignment import target_dtypes
from dask_weights.storage.base import Policy


@dataclass(frozen=True)
class ExportResult:
    source: str
    destination: str
    tensors: int
    nbytes: int
    files: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "files": list(self.files), "notes": list(self.notes)}


def export(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    progress: Progress | None = None,
    destination_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> ExportResult:
    """Write a new folder of safetensors files with the config and tokenizer files.

    A `destination` that ends in `.safetensors` is written as that one file instead. `options` are those
    of `WeightLoadingConfig`, `dtype` among them.
    """
    began, max_bytes = time.perf_counter(), byte_count("max_shard_size", max_shard_size)
    loading = loading_options("export", source, options)
    writing = (
        loading if destination_options is None else replace(loading, storage_options=destination_options)
    )
    location, lone = locate_target(destination, writing)
    target = open_target(location, Policy.of(writing))
    _check_available(target, lone)

    origin = StoredSource.open(loading)
    checkpoint = origin.checkpoint
    dtypes = target_dtypes(checkpoint, loading.dtype)
    members = [Member(name, dtypes[name], tensor.shape) for name, tensor in checkpoint.tensors.items()]
    files = divide(members, math.inf if lone else max_bytes)
    if lone:
        files, small = {lone: members}, {}
    else:
        small = origin.side_files()
        follow_dtype(checkpoint.config, small, loading.dtype)
        small |= {INDEX: index_file(files)} if len(files) > 1 else {}
    jobs = [
        Job(partial(write_file, origin, group, target, path), sum(member.nbytes for member in group))
        for path, group in files.items()
    ]
    # A lone file appears whole or not at all, so it needs no marker.
    with _unfinished(target, [] if lone else [*files, *small]):
        run_jobs("export", jobs, None, progress, loading.patience)
        for name, data in small.items():
            target.put(name, data)
    return ExportResult(
        checkpoint.location.label,
        f"{target.label}/{lone}" if lone else target.label,
        len(members),
        sum(job.nbytes for job in jobs),
        (*files, *small),
        time.perf_counter() - began,
        tuple(checkpoint.notes),
    )


def _check_available(target: Output, lone: str | None) -> None:
    if lone is not None and not lone.endswith(".safetensors"):
        raise ConfigError(f"{target.label}/{lone} is neither a folder nor a .safetensors file.")
    names = target.names()
    if lone in names:
        raise CheckpointError(f"{target.label}/{lone} exists already. Delete it, or export to another name.")
    if lone is None and EXPORT_CLAIM in names:
        raise _taken(target)
    if lone is None and names:
        raise CheckpointError(f"{target.label} is not empty: it holds {names[0]!r}. Export to a new folder.")


@contextmanager
def _unfinished(target: Output, paths: Sequence[str]) -> Iterator[None]:
    """Marks the folder while `paths` are written, and takes them away again if that fails."""
    if not paths:
        yield
        return
    token = uuid.uuid4().hex.encode()
    target.put(EXPORT_CLAIM, token, exclusive=True)
    if target.get(EXPORT_CLAIM, 1024) != token:
        raise _taken(target)
    if target.names() != [EXPORT_CLAIM]:  # another export began and ended since the first look
        target.remove(EXPORT_CLAIM)
        raise CheckpointError(f"{target.label} is no longer empty. Export to a new folder.")
    try:
        yield
    except BaseException:
        with suppress(StorageError):  # the marker then stays, with whatever could not be removed
            for path in (*paths, EXPORT_CLAIM):
                target.remove(path)
        raise
    target.remove(EXPORT_CLAIM)


def _taken(target: Output) -> CheckpointError:
    return CheckpointError(f"{target.label} is an unfinished export. Delete it if that is no longer running.")
