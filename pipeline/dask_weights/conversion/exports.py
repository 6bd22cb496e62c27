"""Writing an export: the folder is claimed and marked as unfinished until every file is there."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath

from dask_weights import plugins
from dask_weights.batch import BatchTask, Progress, TaskBatch
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.libraries.file_names import weight_sets
from dask_weights.checkpoint.side_files import ADAPTER
from dask_weights.checkpoint.store.paths import EXPORT_CLAIM
from dask_weights.cluster.client.runner import Runner
from dask_weights.conversion.outputs import Output
from dask_weights.conversion.safetensors_files import Member, divide, index_file, write_file
from dask_weights.conversion.sources import StoredSource, facts_of
from dask_weights.conversion.store.store_plan import follow_dtype
from dask_weights.errors import CheckpointError, ConfigError, StorageError
from dask_weights.models.casts import target_dtypes


def write_export(
    source: StoredSource, target: Output, lone: str | None, max_bytes: int, progress: Progress | None
) -> tuple[tuple[str, ...], int]:
    """The files' names and the weights' bytes. `lone` names one file to write in place of a folder."""
    checkpoint, loading = source.checkpoint, source.loading
    dtypes = target_dtypes(checkpoint, loading.dtype, plugins.precisions)
    members = {name: Member(name, dtypes[name], t.shape, name) for name, t in checkpoint.tensors.items()}
    small: dict[str, bytes] = {}
    if lone:
        files = divide(list(members.values()), lone.removesuffix(".safetensors"), math.inf)
    else:
        small = source.side_files()
        follow_dtype(checkpoint.config, small, loading.dtype)
        files = _lay_out(checkpoint, members, small, max_bytes)
    tasks = [
        BatchTask(partial(write_file, source, group, target, path), sum(member.nbytes for member in group))
        for path, group in files.items()
    ]
    # A lone file appears whole or not at all, so it needs no marker.
    with _unfinished(target, [] if lone else [*files, *small]):
        Runner().run(
            TaskBatch("export", tasks, loading, facts_of(checkpoint, loading, target.label)), progress
        )
        for name, data in small.items():
            target.put(name, data)
    return (*files, *small), sum(task.nbytes for task in tasks)


def _lay_out(
    checkpoint: Checkpoint, members: Mapping[str, Member], small: dict[str, bytes], max_bytes: int
) -> dict[str, list[Member]]:
    """The weight files by their paths, as the model's library expects them. Their indexes join `small`."""
    files: dict[str, list[Member]] = {}
    for folder, names, stem, undivided_bytes in weight_sets(checkpoint, small):
        own = [members[name]._replace(key=name.removeprefix(folder)) for name in names]
        divided = divide(own, stem, max(max_bytes, undivided_bytes))
        files |= {folder + file: group for file, group in divided.items()}
        if len(divided) > 1:
            small[f"{folder}{stem}.safetensors.index.json"] = index_file(divided)
        if stem != "adapter_model":  # transformers would look for the adapter that was not read
            small.pop(folder + ADAPTER, None)
    return files


def check_available(target: Output, lone: str | None) -> None:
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
            for path in paths:
                target.remove(path)
            folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents[:-1]}
            for folder in sorted(folders, reverse=True):
                target.remove_folder(folder)
            target.remove(EXPORT_CLAIM)
        raise
    target.remove(EXPORT_CLAIM)


def _taken(target: Output) -> CheckpointError:
    return CheckpointError(f"{target.label} is an unfinished export. Delete it if that is no longer running.")
