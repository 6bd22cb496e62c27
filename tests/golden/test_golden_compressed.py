"""blosc.store was written by the first release with compression. It is never regenerated."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numcodecs
import numpy as np
import xxhash

import dask_weights as dw
from tests.support.files import assert_same, contents, force_grids, loaded, opened

GOLDEN = Path(__file__).parent / "blosc.store"
TENSORS = {
    "rows": (np.arange(40 * 96) % 7 - 3).astype(ml_dtypes.bfloat16).reshape(40, 96),
    "columns": (np.arange(20 * 70) // 9).astype("float32").reshape(20, 70),
    "noise": np.frombuffer(b"".join(xxhash.xxh3_128_digest(bytes([n])) for n in range(32)), "uint8"),
    "scalar": np.array(-7, "int64"),
    "empty": np.empty((2, 0), "float64"),
}
GRIDS = {"rows": [(16, 96), 0], "columns": [(8, 32), 1]}


def write(folder, monkeypatch):
    force_grids(monkeypatch, GRIDS, object_bytes=6144)
    dw.convert(TENSORS, folder, config={"model_type": "golden"}, compress=True)


def test_it_loads_with_these_values_and_verifies():
    assert_same(loaded(GOLDEN), TENSORS)
    assert opened(GOLDEN).fingerprint == "ffb3bc4e3920b693a8351ae3f7849743"
    assert dw.verify(GOLDEN).problems == ()


def test_todays_writer_gives_the_same_metadata(tmp_path, monkeypatch):
    """The frames themselves may change with the version of zstd."""
    write(tmp_path, monkeypatch)
    ours, golden = contents(tmp_path), contents(GOLDEN)
    assert list(ours) == list(golden)
    assert all(ours[path] == golden[path] for path in golden if path.endswith(".json"))


def test_a_reader_written_from_the_format_page_agrees():
    data = (GOLDEN / "dask-weights.manifest").read_bytes()
    header_bytes, objects = struct.unpack_from("<2Q", data, 16)
    header = json.loads(data[40 : 40 + header_bytes])
    assert header["requires"] == ["blosc"] and header["tensors"][0][:2] == ["rows", "rows"]
    rows = list(struct.iter_unpack("<IQQ16s", data[40 + header_bytes + 8 * objects : -16]))
    for number, (obj, offset, length, digest) in enumerate(rows[:3]):
        frame = (GOLDEN / f"rows/c.{obj}.0").read_bytes()[offset : offset + length]
        expected = TENSORS["rows"][16 * number : 16 * number + 16].tobytes()
        assert numcodecs.Blosc().decode(frame) == expected.ljust(16 * 96 * 2, b"\0")
        assert length < len(expected) / 4 and xxhash.xxh3_128_digest(expected) == digest
