"""A store as a chunk index, from its manifest alone."""

from __future__ import annotations

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint, StoredTensor
from dask_weights.checkpoint.store.manifest import Manifest, decode
from dask_weights.checkpoint.store.paths import CLAIM, EXPORT_CLAIM, MANIFEST, METADATA
from dask_weights.errors import CheckpointError
from dask_weights.storage.base import Location, StoredObject


def open_store(folder: Folder) -> Checkpoint | None:
    if folder.file not in (None, MANIFEST, METADATA):
        return None
    data = folder.read(MANIFEST, limits.MANIFEST_BYTES)
    if data is None:
        _refuse_unfinished(folder)
        return None
    return _index_of(decode(data, folder.label(MANIFEST)), folder.location)


def _index_of(manifest: Manifest, location: Location) -> Checkpoint:
    tensors: dict[str, StoredTensor] = {}
    paths: list[str] = []
    start = 0
    for name, path, tiling in manifest.entries:
        stop = start + tiling.chunk_count
        chunks = manifest.chunks[start:stop].reshape(tiling.grid)
        tensors[name] = StoredTensor(name, tiling.dtype, tiling.shape, 0, 0, tiling.chunk_shape, chunks, True)
        for key in tiling.keys:
            paths.append(f"{path}/{key}")
        start = stop
    # The digests tell versions apart, so the objects need none.
    objects = list(map(StoredObject, paths, manifest.object_sizes.tolist()))
    return Checkpoint(
        location,
        "store",
        tensors,
        objects,
        manifest.config,
        tuple(manifest.side_files),
        fingerprint=manifest.checksum,
        annotations=manifest.annotations,
    )


def _refuse_unfinished(folder: Folder) -> None:
    found = folder.existing([CLAIM, EXPORT_CLAIM])
    if CLAIM in found:
        raise CheckpointError(
            f"{folder.location.label} is an unfinished store: it has no {MANIFEST}. Wait for its convert, "
            "or run the same `dask-weights convert` again to resume it."
        )
    if EXPORT_CLAIM in found:
        raise CheckpointError(
            f"{folder.location.label} is an unfinished export. Wait for it, or delete it and export again."
        )
