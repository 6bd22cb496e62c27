"""The zarr.json documents through which other libraries read a store. Our reader needs none of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from dask_weights.checkpoint.store.manifest import VERSION, Entry
from dask_weights.checkpoint.store.paths import MANIFEST
from dask_weights.dtypes import ITEMSIZE

ATTRIBUTE = "dask_weights"
# Past this the group's document would be tens of megabytes, which every zarr reader has to parse.
MOST_CONSOLIDATED = 20_000

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def array_metadata(entry: Entry) -> dict[str, Any]:
    tiling = entry.tiling
    extended = tiling.dtype.startswith(("bfloat", "float8"))
    sharding = {
        "chunk_shape": list(tiling.chunk_shape),
        "codecs": [_BYTES],
        "index_codecs": [_BYTES, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(tiling.shape),
        "data_type": f"uint{8 * ITEMSIZE[tiling.dtype]}" if extended else tiling.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(tiling.object_shape)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if tiling.dtype == "bool" else [0, 0] if "complex" in tiling.dtype else 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding} if tiling.is_sharded else _BYTES],
        "attributes": {ATTRIBUTE: {"name": entry.name, "dtype": tiling.dtype}},
    }


def group_metadata(entries: Sequence[Entry], consolidated: bool) -> dict[str, Any]:
    group: dict[str, Any] = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {ATTRIBUTE: {"version": VERSION, "manifest": MANIFEST}},
    }
    if consolidated:
        arrays = {entry.path: array_metadata(entry) for entry in entries}
        group["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": arrays}
    return group


def encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
