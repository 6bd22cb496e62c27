"""Finding the arrays of a zarr hierarchy: by listing where that works, else by consolidated metadata.

zarr's own walk would miss arrays that have no group, and refuse a whole group for one bfloat16 array.
"""

from __future__ import annotations

import re
from typing import Any

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.store.paths import ATTRIBUTE, CLAIM, MANIFEST
from dask_weights.errors import CheckpointError

Documents = dict[str, dict[str, Any]]

_MARKERS = ("zarr.json", ".zarray", ".zmetadata", ".zgroup")
# TensorStore writes arrays without a group. So many folders are searched for one before giving up.
_SEARCHED = 256
_CHUNK_KEY = re.compile(r"(c|\d+)(\.\d+)*")


def find_arrays(folder: Folder) -> Documents | None:
    """Each array's metadata by its path, "" for the folder itself; None if this is not zarr."""
    if folder.file not in (None, *_MARKERS):
        return None
    markers = folder.existing(_MARKERS)
    if not markers and not (folder.names and _holds_bare_arrays(folder)):
        return None
    root = _node(folder, "", markers)
    if root is not None and _is_array(root):
        return {"": root}
    if folder.names is not None:
        return _walk(folder)
    return _consolidated(folder, root or {}, markers)


def absent_chunk(name: str, where: str) -> CheckpointError:
    return CheckpointError(
        f"A chunk of tensor {name!r} is absent from {where}. Either it was lost, or its writer left it out "
        "for holding only the fill value. If you know that it is the latter, pass allow_missing_chunks=True "
        "(--allow-missing-chunks)."
    )


def _walk(folder: Folder) -> Documents:
    def visit(path: str) -> tuple[dict[str, Any] | None, list[str]]:
        # Asked for by name first: an array's own folder may hold millions of chunks.
        node = _node(folder, path, _MARKERS)
        if node is not None and _is_array(node):
            return node, []
        names = folder.storage.listdir(path)
        if names is None:
            raise CheckpointError(f"Cannot list {folder.label(path)}, so arrays in it would be missed.")
        if CLAIM in names:
            raise _ours(folder, path)
        if node is None:
            _refuse_orphans(folder, path, names)
        return None, _children(path, names)

    arrays: Documents = {}
    level, groups = _children("", folder.names or ()), 0
    for _ in range(limits.NESTING):
        found = folder.each(visit, level)
        arrays |= {path: node for path, (node, _) in zip(level, found, strict=True) if node is not None}
        groups += sum(node is None for node, _ in found)
        limits.check_count(groups, limits.FILES, "groups", folder.label())
        level = [child for _, children in found for child in children]
        limits.check_count(len(arrays) + len(level), limits.TENSORS, "arrays", folder.label())
        if not level:
            return dict(sorted(arrays.items()))
    raise CheckpointError(f"{folder.label()} is nested past the limit of {limits.NESTING} levels.")


def _refuse_orphans(folder: Folder, path: str, names: list[str]) -> None:
    """Chunk files in a folder with no metadata are an array that would otherwise go missing unnoticed."""
    if ".zgroup" not in names and any(map(_CHUNK_KEY.fullmatch, names)):
        raise CheckpointError(
            f"{folder.label(path)} holds chunks, but its array has no zarr.json or .zarray. "
            "Copy the store again."
        )


def _holds_bare_arrays(folder: Folder) -> bool:
    """Depth first, and never into a group: that would be a store of its own among others."""
    pending = _children("", folder.names or ())[::-1]
    for _ in range(_SEARCHED):
        if not pending:
            break
        path = pending.pop()
        names = folder.storage.listdir(path) or []
        if ".zgroup" in names or CLAIM in names:
            return False
        if "zarr.json" in names or ".zarray" in names:
            return _is_array(_read(folder, path, "zarr.json" if "zarr.json" in names else ".zarray") or {})
        pending += _children(path, names)[::-1]
    return False


def _consolidated(folder: Folder, root: dict[str, Any], markers: list[str]) -> Documents:
    holder = root.get("consolidated_metadata")
    suffix = ""
    if not holder and ".zmetadata" in markers:
        holder, suffix = _read(folder, "", ".zmetadata"), "/.zarray"
    nodes = holder.get("metadata") if isinstance(holder, dict) else None
    if not isinstance(nodes, dict):
        raise CheckpointError(
            f"Found no tensors in {folder.label()}: it is a zarr group on storage that cannot be listed, and "
            "has no consolidated metadata. Run zarr.consolidate_metadata on it."
        )
    limits.check_count(len(nodes), limits.TENSORS, "arrays", folder.label())
    arrays = {}
    for key, node in sorted(nodes.items()):
        if not isinstance(node, dict):
            raise CheckpointError(f"The consolidated metadata of {folder.label()} is malformed at {key!r}.")
        if key.endswith(suffix) and (suffix or _is_array(node)):
            arrays[limits.checked_path(key.removesuffix(suffix), folder.label())] = node
    return dict(sorted(arrays.items()))


def _node(folder: Folder, path: str, markers: Any) -> dict[str, Any] | None:
    for name in ("zarr.json", ".zarray"):
        if name in markers and (node := _read(folder, path, name)) is not None:
            # Read as plain zarr, a store of ours would be unchecked, and its bfloat16 would be integers.
            if isinstance(node.get("attributes"), dict) and ATTRIBUTE in node["attributes"]:
                raise _ours(folder, path)
            return node
    return None


def _read(folder: Folder, path: str, name: str) -> dict[str, Any] | None:
    return folder.read_json(f"{path}/{name}" if path else name, limits.INDEX_BYTES)


def _is_array(node: dict[str, Any]) -> bool:
    return node.get("node_type") != "group"


def _children(path: str, names: Any) -> list[str]:
    folders = sorted(
        name[:-1] for name in names if name.endswith("/") and name[:-1] not in (".git", ".cache")
    )
    return [f"{path}/{name}" if path else name for name in folders]


def _ours(folder: Folder, path: str) -> CheckpointError:
    return CheckpointError(
        f"{folder.label(path)} belongs to a dask-weights store, but {folder.location.label} has no "
        f"{MANIFEST}. Name the store's own folder, or copy the store again with all its files."
    )
