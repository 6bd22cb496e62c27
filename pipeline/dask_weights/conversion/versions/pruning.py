"""Deleting old versions, while others may be written.

A store is first marked, and the folder is then listed again. A writer does it the other way round: it names
its base in its claim, and then looks for the mark. So one of the two always sees the other.

The mark is a copy of the manifest, which goes first. What is left does not open, and still lists its files.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import in_parallel
from dask_weights.checkpoint.store.manifest import Manifest, decode
from dask_weights.checkpoint.store.paths import CLAIM, MANIFEST, METADATA, PRUNING
from dask_weights.conversion.outputs import Output
from dask_weights.conversion.versions.listing import (
    FINISHED,
    HALF_DELETED,
    THREADS,
    UNFINISHED,
    Subfolder,
    is_link,
    list_entries,
    needed_by,
)
from dask_weights.errors import ConfigError, NotFoundError, StorageError
from dask_weights.storage.sources import filesystem

_NUMBER = re.compile(r"[0-9]+")
_HASH = re.compile(r"(?<![a-z0-9])(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{7,}(?![a-z0-9])", re.IGNORECASE)


class Pruned(NamedTuple):
    kept: tuple[str, ...]
    needed: dict[str, str]
    deleted: tuple[str, ...]
    unfinished: tuple[str, ...]
    freed_bytes: int
    notes: tuple[str, ...]


def prune_folder(target: Output, keep: int, dry_run: bool) -> Pruned:
    _check_folder(target)
    entries = list_entries(target)
    own = sorted((entry for entry in entries if "/" not in entry.path and not entry.is_link), key=_age)
    versions = [entry for entry in own if entry.state == FINISHED]
    series, old = _old_versions(versions, keep)
    needed = needed_by(entries, old)
    if not dry_run:
        marked = [entry.path for entry in versions if entry.path in old - needed.keys()]
        in_parallel(lambda path: _mark(target, path), marked, THREADS)
        needed |= needed_by(list_entries(target), marked) if marked else {}
        for entry in versions:
            stays = entry.path not in old or entry.path in needed
            if stays and (entry.path in marked or PRUNING in entry.names):
                target.remove(f"{entry.path}/{PRUNING}")

    leaving = [entry for entry in own if entry.path in old - needed.keys() or entry.state == HALF_DELETED]
    notes = [f"The names make {series} series, and the newest of each are kept."] * (series > 1)
    notes += [f"{target.label} holds no finished store."] * (not versions)
    if not dry_run:
        # A patch store goes before its bases, so that whatever has a manifest can be loaded.
        for entry in sorted(leaving, key=lambda entry: -len(entry.bases)):
            if not _delete(target, entry.path):
                notes.append(f"{entry.path} also held files that were not the store's. They are still there.")
    return Pruned(
        tuple(entry.path for entry in versions if entry.path not in old),
        {entry.path: needed[entry.path] for entry in versions if entry.path in needed},
        tuple(entry.path for entry in leaving),
        tuple(entry.path for entry in own if entry.state == UNFINISHED),
        sum(entry.nbytes for entry in leaving),
        tuple(notes),
    )


def _check_folder(target: Output) -> None:
    try:
        names = target.storage.listdir() or ()
    except NotFoundError:
        raise NotFoundError(f"{target.label} does not exist. Check the path or URL.") from None
    if not {MANIFEST, CLAIM, PRUNING}.isdisjoint(names):
        raise ConfigError(f"{target.label} is itself a store. Name the folder that holds the versions.")


def _age(entry: Subfolder) -> tuple[list[str], list[int], str]:
    """Its series, and its place there. A copy has new times, and a manifest has none, so names decide."""
    if _HASH.search(entry.path):  # its digits tell no order
        return [entry.path], [], entry.path
    return _NUMBER.split(entry.path), list(map(int, _NUMBER.findall(entry.path))), entry.path


def _old_versions(versions: Sequence[Subfolder], keep: int) -> tuple[int, set[str]]:
    """How many series there are, and all but the newest of each. `versions` are in order."""
    series = defaultdict(list)
    for entry in versions:
        series[tuple(_age(entry)[0])].append(entry)
    old = set()
    for members in series.values():
        newest = {entry.place for entry in members[-keep:]}
        # What was made from one of the newest is newer still, whatever its name says.
        old |= {entry.path for entry in members[:-keep] if newest.isdisjoint(entry.bases)}
    return len(series), old


def _mark(target: Output, path: str) -> None:
    if (data := target.get(f"{path}/{MANIFEST}", limits.MANIFEST_BYTES)) is not None:
        target.put(f"{path}/{PRUNING}", data)


def _delete(target: Output, path: str) -> bool:
    """Whether no file is left. Only files that the manifest lists are deleted."""
    data = target.get(f"{path}/{PRUNING}", limits.MANIFEST_BYTES)
    if data is None:
        raise StorageError(f"Another prune is at work on {target.label}/{path}. Run one at a time.")
    stages = _files_of(decode(data, f"{target.label}/{path}/{PRUNING}"))
    # An earlier release knows no mark, but it too refuses a folder with a claim and no manifest.
    target.put(f"{path}/{CLAIM}", b"{}", exclusive=True)
    target.remove(f"{path}/{MANIFEST}")

    folders = sorted({folder for stage in stages for name in stage for folder in _parents(name)})
    links = {folder for folder in folders if is_link(target, f"{path}/{folder}")}
    for stage in stages:
        files = [f"{path}/{name}" for name in stage if links.isdisjoint(_parents(name))]
        in_parallel(target.remove, files, THREADS)
    for folder in reversed(folders):
        if links.isdisjoint(_parents(folder)):
            with suppress(StorageError):  # someone else's file is in it
                (target.remove if folder in links else target.remove_folder)(f"{path}/{folder}")
    target.remove(f"{path}/{CLAIM}")
    target.remove(f"{path}/{PRUNING}")
    with suppress(StorageError):
        target.remove_folder(path)
    fs, root = filesystem(target.location)
    fs.invalidate_cache()
    # Some object stores keep empty folders, and list them as keys.
    found = fs.find(posixpath.join(root, path), detail=True)
    return all(info["type"] == "directory" or name.endswith("/") for name, info in found.items())


def _files_of(manifest: Manifest) -> list[list[str]]:
    """In stages. zarr reads a missing object as zeros, so its documents go before what they describe."""
    side_files = [name for name in manifest.side_files if name not in manifest.borrowed]
    if manifest.bases:
        return [[METADATA], [*manifest.packs, *side_files]]
    arrays = [f"{entry.path}/{METADATA}" for entry in manifest.entries]
    objects = [f"{path}/{key}" for _, path, tiling in manifest.entries for key in tiling.keys]
    return [[METADATA], arrays, [*objects, *side_files]]


def _parents(path: str) -> list[str]:
    above = posixpath.dirname(path)
    return [above, *_parents(above)] if above else []
