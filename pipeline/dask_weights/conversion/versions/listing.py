"""The stores in a folder of versions, and which of them need which."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.documents import parse_object
from dask_weights.checkpoint.folder import in_parallel
from dask_weights.checkpoint.store.manifest import decode
from dask_weights.checkpoint.store.paths import BASE_URL, CLAIM, MANIFEST, PATCHES, PRUNING, WHOLE_CHUNKS
from dask_weights.conversion.outputs import Output
from dask_weights.errors import CheckpointError, NotFoundError, StorageError
from dask_weights.storage.base import Location
from dask_weights.storage.relative import resolved
from dask_weights.storage.sources import scheme_of

FINISHED, UNFINISHED, HALF_DELETED, OTHER = "finished", "unfinished", "half deleted", "other"
THREADS = 16
MOST_FOLDERS = 20_000
_CLAIM_BYTES = 1 << 20


class Subfolder(NamedTuple):
    """A folder below the one that is pruned."""

    path: str
    state: str
    place: str  # where it really is, whatever links lead there
    is_link: bool
    names: Sequence[str]  # of what is in it, but for a finished store's own folders
    bases: Sequence[str] = ()  # the places of the stores that it needs
    nbytes: int = 0


def list_entries(target: Output) -> list[Subfolder]:
    """At any depth, since a store in a folder of its own may need one at the top."""
    entries: list[Subfolder] = []
    paths = _folders("", target.names())
    while paths:
        limits.check_count(len(entries) + len(paths), MOST_FOLDERS, "folders", target.label)
        level = in_parallel(partial(_entry, target), paths, THREADS)
        entries += level
        plain = [entry for entry in level if entry.state in (OTHER, FINISHED) and not entry.is_link]
        paths = [path for entry in plain for path in _folders(f"{entry.path}/", entry.names)]
    return entries


def needed_by(entries: Sequence[Subfolder], leaving: Collection[str]) -> dict[str, str]:
    """Those of the `leaving` paths that another entry needs, each with such an entry's path."""
    candidates = {entry.place: entry for entry in entries if entry.path in leaving}
    staying, needed = [entry for entry in entries if entry.path not in leaving], {}
    for entry in staying:  # which grows meanwhile
        for place in [*entry.bases, entry.place]:
            if base := candidates.pop(place, None):
                needed[base.path] = entry.path
                staying.append(base)
    return needed


def is_link(target: Output, path: str) -> bool:
    return not scheme_of(target.location.url) and os.path.islink(os.path.join(target.location.url, path))


def _folders(prefix: str, names: Sequence[str]) -> list[str]:
    return [prefix + name[:-1] for name in names if name.endswith("/") and name[:-1] not in ("", ".", "..")]


def _entry(target: Output, path: str) -> Subfolder:
    try:
        names = target.storage.listdir(path)
    except NotFoundError:
        names = []
    if names is None:
        raise StorageError(f"Cannot list {target.label}/{path}, which may hold a store. Allow listing.")
    location = resolved(target.location, path)
    entry = Subfolder(path, OTHER, _place(location), is_link(target, path), names)
    try:
        if (
            MANIFEST in names
            and (data := target.get(f"{path}/{MANIFEST}", limits.MANIFEST_BYTES)) is not None
        ):
            manifest = decode(data, f"{target.label}/{path}/{MANIFEST}")
            bases = [_place(resolved(location, base.url)) for base in manifest.bases]
            own = {f"{each}/" for each in (PATCHES, WHOLE_CHUNKS, *(each.path for each in manifest.entries))}
            others, nbytes = [name for name in names if name not in own], int(manifest.object_sizes.sum())
            return entry._replace(state=FINISHED, names=others, bases=bases, nbytes=nbytes)
        if PRUNING in names:
            return entry._replace(state=HALF_DELETED)
        if CLAIM in names and (data := target.get(f"{path}/{CLAIM}", _CLAIM_BYTES)) is not None:
            url = _base_in(data, f"{target.label}/{path}/{CLAIM}")
            return entry._replace(state=UNFINISHED, bases=[_place(resolved(location, url))] if url else ())
    except CheckpointError as error:
        raise type(error)(
            f"Cannot tell which versions {path} needs, so none is deleted. Mend it or move it away. {error}"
        ) from None
    return entry


def _base_in(claim: bytes, where: str) -> str | None:
    url = parse_object(claim, where).get("base")
    if url is None:
        return None
    if not isinstance(url, str) or not (match := BASE_URL.fullmatch(url)):
        raise CheckpointError(f"{where} names the base {limits.brief(url)}, which is not a relative URL.")
    limits.checked_path(match["path"], where)
    return url


def _place(location: Location) -> str:
    return location.url if scheme_of(location.url) else os.path.realpath(location.url)
