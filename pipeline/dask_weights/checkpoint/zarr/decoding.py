"""Undoing a chunk's codecs with the libraries that zarr uses, never into more bytes than the chunk has.

A step is a numcodecs config. Only those named here run: numcodecs also has one that unpickles.
"""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

Step = dict[str, Any]

COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
CHECKSUMS = ("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3")
FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "quantize", "shuffle")


def input_sizes(steps: Sequence[Step], nbytes: int) -> list[int | None]:
    """How many bytes went into each step when a chunk of `nbytes` was written; None after compression.

    ValueError if the steps cannot be undone safely.
    """
    sizes: list[int | None] = []
    size: int | None = nbytes
    for step in steps:
        name = step.get("id")
        if name not in (*COMPRESSORS, *CHECKSUMS, *FILTERS):
            raise ValueError(f"the codec {name!r} is not supported")
        if size is None and name not in CHECKSUMS:
            raise ValueError(f"the codec {name!r} is not supported after a compressor")
        sizes.append(size)
        if size is None or name in COMPRESSORS:
            size = None
        elif name in CHECKSUMS:
            size += 4
        else:
            size = _filtered_size(step, size)
            if size > 8 * nbytes + 64:
                raise ValueError("its filters widen the elements more than eightfold")
    return sizes


def decode(data: Any, steps: Sequence[Step], nbytes: int) -> np.ndarray:
    """Exactly `nbytes` bytes."""
    flat = np.frombuffer(data, np.uint8)
    for step, size in reversed(list(zip(steps, input_sizes(steps, nbytes), strict=True))):
        if step["id"] in COMPRESSORS:
            flat = np.frombuffer(_decompress(flat, step, size or 0), np.uint8)
        elif step["id"] != "bitround":  # which only drops bits on the way in
            flat = np.frombuffer(np.ascontiguousarray(_codec(step).decode(flat)), np.uint8)
        _expect(len(flat), size)
    _expect(len(flat), nbytes)
    return flat


def _filtered_size(step: Step, size: int) -> int:
    plain = step.get("dtype") or step.get("decode_dtype") or "u1"
    stored = step.get("astype") or step.get("encode_dtype") or plain
    if not isinstance(plain, str) or not isinstance(stored, str):
        raise ValueError(f"the codec {step['id']!r} has no plain dtypes")
    before, after = np.dtype(plain), np.dtype(stored)
    if before.kind not in "biufc" or after.kind not in "biufc":
        raise ValueError(f"the codec {step['id']!r} works on something other than numbers")
    return size // before.itemsize * after.itemsize


def _decompress(data: np.ndarray, step: Step, size: int) -> Any:
    name = step["id"]
    if name in ("zlib", "gzip"):
        return _inflate(zlib.decompressobj(zlib.MAX_WBITS + 16 * (name == "gzip")), data, size)
    if name == "bz2":
        return _inflate(bz2.BZ2Decompressor(), data, size)
    if name == "lzma":
        raw = step.get("format") == lzma.FORMAT_RAW
        options: Any = (
            {"format": lzma.FORMAT_RAW, "filters": step["filters"]} if raw else {"memlimit": 1 << 30}
        )
        return _inflate(lzma.LZMADecompressor(**options), data, size)
    # These fill a buffer of ours but do not say how far, so the size that they declare is checked first.
    start = data[:18].tobytes()
    if name == "blosc" and (len(start) < 16 or _number(start[12:16]) != len(data)):
        raise ValueError("its length is not the one in its blosc header")
    declared = _zstd_size(start) if name == "zstd" else _number(start[4:8] if name == "blosc" else start[:4])
    _expect(size if declared is None else declared, size)
    return _codec({"id": name}).decode(data, np.empty(size, np.uint8))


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


def _codec(step: Step) -> Any:
    import numcodecs

    return numcodecs.get_codec(step)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _expect(found: int, size: int | None) -> None:
    if size is not None and found != size:
        raise ValueError(f"it holds {found:,} bytes where a chunk has {size:,}")
