"""A store as a chunk index, from its manifest alone."""

from __future__ import annotations

import numpy as np

from dask_weights.boxes import selection
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint, StoredTensor
from dask_weights.checkpoint.store.manifest import Manifest, decode
from dask_weights.checkpoint.store.paths import CLAIM, EXPORT_CLAIM, MANIFEST, METADATA
from dask_weights.checkpoint.store.tiling import RAW, Tiling
from dask_weights.errors import CheckpointError
from dask_weights.storage.base import CompressedObject, Location, StoredObject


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
    objects: list[StoredObject] = []
    sizes = manifest.object_sizes.tolist()
    start = 0
    for name, path, tiling in manifest.entries:
        stop = start + tiling.chunk_count
        chunks = manifest.chunks[start:stop].reshape(tiling.grid)
        tensors[name] = StoredTensor(name, tiling.dtype, tiling.shape, 0, 0, tiling.chunk_shape, chunks, True)
        first = len(objects)
        for key in tiling.keys:
            # The digests tell versions apart, so the objects need none.
            objects.append(StoredObject(f"{path}/{key}", sizes[len(objects)]))
        if tiling.codec != RAW:
            _show_decoded(tensors[name], tiling, objects, first, location)
        start = stop
    return Checkpoint(
        location,
        "store",
        tensors,
        objects,
        manifest.config,
        tuple(manifest.side_files),
        fingerprint=manifest.checksum,
        annotations=manifest.annotations,
        side_digests=manifest.side_files,
    )


def _show_decoded(
    tensor: StoredTensor, tiling: Tiling, objects: list[StoredObject], first: int, location: Location
) -> None:
    """Give a compressed tensor the rows of a raw one, and objects that decode. Its own begin at `first`."""
    assert tensor.chunks is not None
    tensor.stored_lengths, tensor.chunks = tensor.chunks["length"], tensor.chunks.copy()
    for number, cell in enumerate(tiling.cells(), first):
        rows = tensor.chunks[selection(tiling.chunks_under(tiling.object_box(cell)))].transpose(tiling.order)
        lengths = rows["length"].ravel()
        if (rows["object"] != number).any() or (rows["offset"].ravel() != lengths.cumsum() - lengths).any():
            raise CheckpointError(
                f"The manifest of {location.label} is malformed: the compressed chunks of tensor "
                f"{tensor.name!r} do not follow each other. Convert the checkpoint again."
            )
        objects[number] = CompressedObject(
            *objects[number], tiling.chunk_bytes, lengths.astype("<u4").tobytes()
        )
        rows["offset"] = np.arange(rows.size).reshape(rows.shape) * tiling.chunk_bytes
        rows["length"] = tiling.chunk_bytes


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
