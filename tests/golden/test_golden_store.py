"""v1.store was written by the first release. It is never regenerated: every later version must read it."""

import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import xxhash

import dask_weights as dw
from tests.support.files import assert_same, contents, force_grids, loaded, opened

GOLDEN = Path(__file__).parent / "v1.store"
CONFIG = {"model_type": "golden", "limit": math.inf, "naïve": [1, None]}
TENSORS = {
    "rows": np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 11, 12], [13, 14, 15]], "float32"),
    "columns": np.array([[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 13, 14, 15]], "int16"),
    "experts": np.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], "uint8"),
    "zeros": np.array([0, 0, 0], "float16"),
    "bf16": np.array([1.0, -2.5, 0.15625], ml_dtypes.bfloat16),
    "e4m3": np.array([448.0, -0.5], ml_dtypes.float8_e4m3fn),
    "e5m2": np.array([57344.0, -math.inf], ml_dtypes.float8_e5m2),
    "flags": np.array([True, False, True]),
    "complex": np.array([1 + 2j, -3j], "complex64"),
    "wide": np.array([2**64 - 1], "uint64"),
    "scalar": np.array(-7, "int64"),
    "empty": np.empty((2, 0), "float64"),
    "../a/b c": np.array([1], "int8"),
    "__größe.": np.array([2], "int32"),
    "zarr.json": np.array([3], "uint16"),
    "ROWS": np.array([4], "uint32"),
    "": np.array([0.1], "float64"),
}
GRIDS = {"rows": [(2, 2), 0], "columns": [(2, 2), 1], "experts": [(1, 1, 1), 2, 0]}


def test_it_loads_with_these_values():
    assert_same(loaded(GOLDEN), TENSORS)
    assert opened(GOLDEN).config == CONFIG
    assert opened(GOLDEN).fingerprint == "dc2ea2e112dd707e023bc26b7d55931a"


def test_it_verifies():
    assert dw.verify(GOLDEN).problems == ()


def test_todays_writer_gives_the_same_bytes(tmp_path, monkeypatch):
    force_grids(monkeypatch, GRIDS, object_bytes=64)
    dw.convert(TENSORS, tmp_path, config=CONFIG)
    assert contents(tmp_path) == contents(GOLDEN)


def test_chunks_lie_cut_dim_outermost_with_zero_padding():
    columns = np.frombuffer((GOLDEN / "columns/c.0.0").read_bytes(), "<i2", 24).reshape(6, 4)
    assert columns.tolist() == [
        [1, 2, 6, 7],
        [11, 12, 0, 0],
        [3, 4, 8, 9],
        [13, 14, 0, 0],
        [5, 0, 10, 0],
        [15, 0, 0, 0],
    ]
    assert list((GOLDEN / "experts/c.0.0.0").read_bytes()[:8]) == [1, 3, 2, 4, 5, 7, 6, 8]
    assert sorted(path.name for path in (GOLDEN / "rows").iterdir()) == ["c.0.0", "c.1.0", "zarr.json"]


@pytest.mark.parametrize("name", TENSORS)
def test_a_reader_written_from_the_format_page_agrees(name):
    assert read_by_the_book(GOLDEN)[name] == TENSORS[name].tobytes()


def read_by_the_book(store):
    """Each tensor's bytes, with nothing but docs/store-format.md to go by."""
    data = (store / "dask-weights.manifest").read_bytes()
    assert xxhash.xxh3_128_digest(data[:-16]) == data[-16:]
    magic, version, header_bytes, objects, _ = struct.unpack_from("<8s4Q", data)
    assert (magic, version) == (b"DASKWGHT", 1)
    header = json.loads(data[40 : 40 + header_bytes])
    rows = struct.iter_unpack("<IQQ16s", data[40 + header_bytes + 8 * objects : -16])
    paths, tensors = [], {}
    for name, path, number in header["tensors"]:
        tiling = header["tilings"][number]
        shape, step = tiling["shape"], tiling["chunk_shape"]
        for cell in np.ndindex(*(-(-n // k) for n, k in zip(shape, tiling["object_shape"], strict=True))):
            paths.append(store / path / ".".join(["c", *map(str, cell)]))
        values = np.empty(shape, f"V{np.dtype(tiling['dtype']).itemsize}")
        for cell in np.ndindex(*(-(-n // k) for n, k in zip(shape, step, strict=True))):
            obj, offset, length, digest = next(rows)
            chunk = np.frombuffer(paths[obj].read_bytes()[offset : offset + length], values.dtype).reshape(
                step
            )
            part = values[(*(slice(i * k, (i + 1) * k) for i, k in zip(cell, step, strict=True)), ...)]
            part[...] = chunk[(*map(slice, part.shape), ...)]
            assert xxhash.xxh3_128_digest(part.tobytes()) == digest
        tensors[name] = values.tobytes()
    return tensors
