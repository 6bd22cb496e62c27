"""An array's metadata, zarr v2 or v3, as one record. zarr-python's own parser refuses bfloat16."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_weights.boxes import Shape
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.zarr.decoding import Step, input_sizes
from dask_weights.dtypes import DTYPES, ITEMSIZE
from dask_weights.errors import CheckpointError

_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}


@dataclass(frozen=True)
class Sharding:
    shape: Shape
    order: tuple[int, ...]  # of the dims in the index
    index_first: bool
    index_dtype: str
    checksum: bool


@dataclass(frozen=True)
class ZarrArray:
    dtype: str
    shape: Shape
    chunk_shape: Shape
    order: tuple[int, ...]  # of the dims in a chunk's bytes
    big_endian: bool
    steps: list[Step]
    key_prefix: tuple[str, ...]
    separator: str
    fill: bytes | None = None  # None: an absent chunk is an error
    sharding: Sharding | None = None

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * ITEMSIZE[self.dtype]

    @property
    def codec(self) -> str:
        fill = self.fill and self.fill.hex()
        return json.dumps(
            {"order": self.order, "big_endian": self.big_endian, "steps": self.steps, "fill": fill}
        )

    def key(self, cell: Shape) -> str:
        return self.separator.join([*self.key_prefix, *map(str, cell)]) or "0"


def parse_array(document: dict[str, Any], name: str, where: str, accept_fill: bool) -> ZarrArray:
    shape = limits.checked_shape(document.get("shape"), name, where)
    try:
        version = document["zarr_format"]
        if version not in (2, 3):
            raise ValueError(f"zarr format {limits.brief(version)} is not supported")
        array = _version_2(document, shape) if version == 2 else _version_3(document, shape)
        if array.separator not in (".", "/"):
            raise ValueError(f"the separator {limits.brief(array.separator)} is not one of zarr's")
        if array.chunk_bytes > limits.DECODED_CHUNK_BYTES:
            raise ValueError(
                f"a chunk decodes to {array.chunk_bytes:,} bytes; the limit is {limits.DECODED_CHUNK_BYTES:,}"
            )
        input_sizes(array.steps, array.chunk_bytes)
        return replace(array, fill=_fill(document.get("fill_value"), array.dtype)) if accept_fill else array
    except KeyError as error:
        cause = f"its metadata lacks {error}"
    except (ValueError, OverflowError) as error:
        cause = str(error)
    except (TypeError, AttributeError, IndexError, SyntaxError) as error:
        cause = f"its metadata is malformed ({error})"
    raise CheckpointError(f"Cannot read the zarr array {name!r} of {where}: {cause}.")


def _version_2(document: dict[str, Any], shape: Shape) -> ZarrArray:
    code = document["dtype"]
    plain = isinstance(code, str) and code[:1] in "<>|" and code[1:2] in "biufc" and code[2:].isdigit()
    dims = tuple(range(len(shape)))
    steps = [*(document.get("filters") or ()), *filter(None, [document["compressor"]])]
    if document["order"] not in ("C", "F"):
        raise ValueError("its order is neither C nor F")
    return ZarrArray(
        _dtype(np.dtype(code).name if plain else code),
        shape,
        _block(document["chunks"], shape),
        dims if document["order"] == "C" else dims[::-1],
        code.startswith(">"),
        steps,
        (),
        document.get("dimension_separator") or ".",
    )


def _version_3(document: dict[str, Any], shape: Shape) -> ZarrArray:
    for key, value in document.items():
        ignorable = isinstance(value, dict) and value.get("must_understand") is False
        if (key not in _V3_FIELDS and not ignorable) or (key == "storage_transformers" and value):
            raise ValueError(f"the extension {limits.brief(key)} is not supported")
    grid, grid_options = _named(document["chunk_grid"])
    keys, key_options = _named(document["chunk_key_encoding"])
    if grid != "regular" or keys not in ("default", "v2"):
        raise ValueError(f"the chunk grid {grid!r} with {keys!r} keys is not supported")
    dtype, chunk_shape = _dtype(document["data_type"]), _block(grid_options["chunk_shape"], shape)
    order, (kind, options), steps = _pipeline(document["codecs"], tuple(range(len(shape))), dtype)
    sharding = None
    if kind == "sharding_indexed":
        if steps:
            raise ValueError("codecs around whole shards are not supported")
        sharding, inner = _sharding(options, chunk_shape, order), _block(options["chunk_shape"], shape)
        chunk_shape = tuple(inner[order.index(dim)] for dim in range(len(shape)))
        if any(size % step for size, step in zip(sharding.shape, chunk_shape, strict=True)):
            raise ValueError("its chunks do not divide its shards")
        order, (kind, options), steps = _pipeline(options["codecs"], order, dtype)
    if kind != "bytes":
        raise ValueError("shards inside shards are not supported")
    prefix, separator = (("c",), "/") if keys == "default" else ((), ".")
    separator = key_options.get("separator", separator)
    return ZarrArray(
        dtype, shape, chunk_shape, order, _is_big(options), steps, prefix, separator, None, sharding
    )


def _pipeline(
    codecs: list[Any], order: tuple[int, ...], dtype: str
) -> tuple[tuple[int, ...], tuple[str, dict[str, Any]], list[Step]]:
    """The order of dims after the transposes, the codec that makes bytes, and all other steps."""
    serializer = None
    steps: list[Step] = []
    for name, options in map(_named, codecs):
        if name == "transpose" and serializer is None and not steps:
            if sorted(options["order"]) != list(range(len(order))):
                raise ValueError("its transpose is not a permutation of its dims")
            order = tuple(order[dim] for dim in options["order"])
        elif name in ("bytes", "sharding_indexed") and serializer is None:
            if steps and _is_big(options):
                raise ValueError("filters on big-endian elements are not supported")
            serializer = name, options
        else:
            step = {**options, "id": name.removeprefix("numcodecs.")}
            if step["id"] in ("delta", "quantize", "fixedscaleoffset"):
                step.setdefault("dtype", dtype)
            if step["id"] == "astype":
                step.setdefault("decode_dtype", dtype)
            steps.append({"location": "end", **step} if name == "crc32c" else step)
    if serializer is None:
        raise ValueError(f"the codecs {limits.brief([step['id'] for step in steps])} are not supported")
    return order, serializer, steps


def _sharding(options: dict[str, Any], shape: Shape, order: tuple[int, ...]) -> Sharding:
    codecs = [_named(codec) for codec in options["index_codecs"]]
    location = options.get("index_location", "end")
    if [name for name, _ in codecs] not in (["bytes"], ["bytes", "crc32c"]) or location not in (
        "start",
        "end",
    ):
        raise ValueError("its shard index has an encoding that is not supported")
    return Sharding(
        shape, order, location == "start", ">u8" if _is_big(codecs[0][1]) else "<u8", len(codecs) > 1
    )


def _named(value: Any) -> tuple[str, dict[str, Any]]:
    return (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration") or {})


def _is_big(options: dict[str, Any]) -> bool:
    if options.get("endian") not in (None, "little", "big"):
        raise ValueError("its byte order is neither little nor big")
    return options.get("endian") == "big"


def _dtype(name: Any) -> str:
    if not isinstance(name, str) or name not in DTYPES:
        raise ValueError(f"the dtype {limits.brief(name)} is not supported")
    return name


def _block(value: Any, shape: Shape) -> Shape:
    if len(value) != len(shape) or not all(limits.is_size(size) and (size or 0 in shape) for size in value):
        raise ValueError(f"the chunk shape {limits.brief(value)} does not suit the shape {list(shape)}")
    return tuple(max(1, size) for size in value)


def _fill(value: Any, dtype: str) -> bytes:
    if isinstance(value, list) and dtype.startswith("complex") and len(value) == 2:
        return b"".join(_fill(part, f"float{4 * ITEMSIZE[dtype]}") for part in value)
    if isinstance(value, str) and value.startswith("0x"):
        return int(value, 16).to_bytes(ITEMSIZE[dtype], "little")
    return (
        np.array(float(value) if isinstance(value, str) else value or 0, DTYPES[dtype]).reshape(()).tobytes()
    )
