"""Decompression that never makes more bytes than a chunk has. zarr's own trusts the size that data claim."""

from __future__ import annotations

import bz2
import lzma
import zlib
from typing import Any

import numcodecs
import numpy as np

from dask_weights.storage import compressed

COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")


def decompress(data: np.ndarray, config: dict[str, Any], size: int) -> Any:
    """At most `size` bytes. `config` is that of a numcodecs compressor."""
    name = config["id"]
    if name in ("zlib", "gzip"):
        return _inflate(zlib.decompressobj(zlib.MAX_WBITS + 16 * (name == "gzip")), data, size)
    if name == "bz2":
        return _inflate(bz2.BZ2Decompressor(), data, size)
    if name == "lzma":
        raw = config.get("format") == lzma.FORMAT_RAW
        options: Any = (
            {"format": lzma.FORMAT_RAW, "filters": config["filters"]} if raw else {"memlimit": 1 << 30}
        )
        return _inflate(lzma.LZMADecompressor(**options), data, size)
    if name == "blosc":
        return compressed.decompress(data, size)
    # These fill a buffer of ours but do not say how far, so the size that they declare is checked first.
    start = data[:18].tobytes()
    declared = _zstd_size(start) if name == "zstd" else _number(start[:4])
    if declared not in (None, size):
        raise ValueError(f"it holds {declared:,} bytes where a chunk has {size:,}")
    return numcodecs.get_codec({"id": name}).decode(data, np.empty(size, np.uint8))


def _inflate(stream: Any, data: np.ndarray, size: int) -> bytes:
    result = stream.decompress(data, size + 1)
    if len(result) > size:
        raise ValueError(f"it decompresses to more than the {size:,} bytes of a chunk")
    if not stream.eof:
        raise ValueError("it is truncated")
    return result


def _zstd_size(start: bytes) -> int | None:
    """The content size in a frame's header (RFC 8878, 3.1.1.1); a streaming writer leaves it out."""
    if len(start) < 6 or not start.startswith(b"\x28\xb5\x2f\xfd"):
        raise ValueError("it is not a zstd frame")
    flags = start[4]
    single_segment = flags >> 5 & 1
    width = (single_segment, 2, 4, 8)[flags >> 6]
    at = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return _number(start[at : at + width]) + 256 * (width == 2) if width else None


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
