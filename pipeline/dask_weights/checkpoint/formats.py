"""Formats that plugins add. Their indexes are checked, so that a mistake never becomes wrong weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import CHUNK, CHUNK_BYTES, Checkpoint, StoredTensor, digest, grid_of
from dask_weights.checkpoint.side_files import listed_side_files, read_config
from dask_weights.dtypes import ITEMSIZE
from dask_weights.errors import PluginError, WeightsError
from dask_weights.storage.base import StoredObject
from dask_weights.storage.secrets import redact


@dataclass(frozen=True)
class Format:
    """A way to store tensors. `open(folder)` gives their index, or None for a source of another format.

    It runs on the client only: the index is plain data, so workers need no plugin.
    """

    name: str
    open: Callable[[Folder], Checkpoint | None]
    description: str = ""


# Called only for a source that no built-in reader claims, so that other loads pay for no discovery.
Formats = Callable[[], Mapping[str, Format]]


def open_by_plugin(folder: Folder, formats: Formats) -> Checkpoint | None:
    for name, offered in formats().items():
        try:
            checkpoint = offered.open(folder)
        except WeightsError:
            raise
        except Exception as error:
            reason = redact(f"{type(error).__name__}: {error}")
            raise PluginError(f"The format plugin {name!r} failed on {folder.label()}: {reason}") from error
        if checkpoint is not None:
            return _checked_index(checkpoint, name, folder)
    return None


def _checked_index(checkpoint: object, plugin: str, folder: Folder) -> Checkpoint:
    """A copy of plain records, with the versions, config and side files that the plugin left out."""
    where = f"The format plugin {plugin!r}, opening {folder.label()},"
    if not isinstance(checkpoint, Checkpoint):
        raise PluginError(f"{where} returned a {type(checkpoint).__name__}, not a Checkpoint or None.")
    limits.check_count(len(checkpoint.tensors), limits.TENSORS, "tensors", where)
    objects = folder.each(lambda obj: _pinned(obj, folder, where), list(checkpoint.objects))
    sizes = np.array([obj.size for obj in objects], np.uint64)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if type(tensor) is not StoredTensor or tensor.name != limits.checked_name(name, where):
            raise PluginError(f"{where} gave tensor {name!r} no StoredTensor of that name.")
        tensors[name] = replace(tensor, shape=limits.checked_shape(tensor.shape, name, where))
        if fault := _fault(tensors[name], sizes):
            raise PluginError(f"{where} gave tensor {name!r} {fault}.")
    config = dict(checkpoint.config) or read_config(folder)
    side_files = [limits.checked_path(name, where) for name in checkpoint.side_files]
    if not all(map(limits.is_side_file, side_files)):
        raise PluginError(f"{where} named side files that cannot be copied: {limits.brief(side_files)}.")
    outline = repr([(t.name, t.dtype, t.shape, t.object, t.offset) for t in tensors.values()])
    return Checkpoint(
        folder.location,
        plugin,
        tensors,
        objects,
        config,
        tuple(side_files) or listed_side_files(folder, config),
        tuple(checkpoint.notes),
        checkpoint.fingerprint or digest(outline.encode()).hex(),
    )


def _pinned(obj: object, folder: Folder, where: str) -> StoredObject:
    if not isinstance(obj, StoredObject):
        raise PluginError(f"{where} listed {limits.brief(obj)}, which is not a StoredObject.")
    limits.checked_path(obj.path, where)
    found = obj if obj.size is not None else folder.stat(obj.path)
    if found is None or found.size is None:
        raise PluginError(f"{where} listed the object {obj.path!r}, which does not exist.")
    return found


def _fault(tensor: StoredTensor, sizes: np.ndarray) -> str | None:
    if tensor.dtype not in ITEMSIZE:
        return f"the unknown dtype {limits.brief(tensor.dtype)}"
    if tensor.codec is not None or tensor.fragments:
        return "a codec or fragments; a plugin's tensors must be raw little-endian bytes, flat or in chunks"
    outside = "bytes that lie outside its objects"
    if tensor.chunks is None:
        if tensor.has_digests:
            return "digests, but no chunks to hold them"
        known = limits.is_size(tensor.object) and tensor.object < len(sizes) and limits.is_size(tensor.offset)
        return None if known and tensor.offset + tensor.nbytes <= sizes[tensor.object] else outside
    chunks, step = tensor.chunks, tensor.chunk_shape
    if len(step) != len(tensor.shape) or not all(limits.is_size(size) and size for size in step):
        return f"the impossible chunk shape {limits.brief(step)}"
    if type(chunks) is not np.ndarray or chunks.dtype != CHUNK or chunks.shape != grid_of(tensor.shape, step):
        return "a chunk table that is not an array of CHUNK rows shaped like its grid"
    length = math.prod(step) * ITEMSIZE[tensor.dtype]
    if length > CHUNK_BYTES or (chunks["length"] != length).any():
        return "chunks that are not whole, or are longer than 1 MiB"
    if (chunks["object"] >= len(sizes)).any():
        return outside
    room = sizes[chunks["object"]]
    return outside if ((chunks["offset"] > room) | (chunks["offset"] + length > room)).any() else None
