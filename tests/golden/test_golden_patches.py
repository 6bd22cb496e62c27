"""`versions/` was written by the first release with patches. It is never regenerated."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import xxhash
from numcodecs import Blosc, Zstd

import dask_weights as dw
from tests.support.files import assert_same, loaded, opened

GOLDEN = Path(__file__).parent / "versions"


def versions():
    first = {
        "matrix": np.arange(70 * 50, dtype="float32").reshape(70, 50),  # chunks of 32 by 32, by columns
        "bf16": (np.arange(3000) % 256).astype(ml_dtypes.bfloat16),
        "same": np.arange(5, dtype="int64"),
        "scalar": np.array(1, "int16"),
        "removed": np.ones(3, "uint8"),
        "reshaped": np.arange(6, dtype="int8"),
    }
    second = {name: values.copy() for name, values in first.items() if name != "removed"}
    second["matrix"][[0, 31, 69], [0, 40, 49]] = -1, np.nan, -0.0
    second["bf16"][::20] = -2.5
    second |= {"scalar": np.array(2, "int16"), "reshaped": first["reshaped"].reshape(2, 3)}
    third = {name: values.copy() for name, values in second.items()} | {"added": np.zeros(500, "float16")}
    third["matrix"][32:64, :32] = 9
    third["matrix"][0, :2] = 5
    return [first, second, third]


@pytest.mark.parametrize("step", range(3))
def test_each_version_loads_with_these_values_and_verifies(step):
    assert_same(loaded(GOLDEN / f"v{step}"), versions()[step])
    assert dw.verify(GOLDEN / f"v{step}").problems == ()
    assert (dw.side_files(GOLDEN / f"v{step}") / "vocab.txt").read_text() == "a\nb\n"


def test_the_fingerprint():
    assert opened(GOLDEN / "v2").fingerprint == "2b043b13087f6d25dd62e65c45b2a97c"


@pytest.mark.parametrize("step", range(3))
def test_a_reader_written_from_the_format_page_agrees(step):
    found = {name: values.tobytes() for name, values in read_by_the_book(GOLDEN / f"v{step}").items()}
    assert found == {name: values.tobytes() for name, values in versions()[step].items()}


def read_by_the_book(store):
    """Each tensor's elements, with nothing but docs/store-format.md to go by."""
    data = (store / "dask-weights.manifest").read_bytes()
    _, _, header_bytes, objects, _ = struct.unpack_from("<8s4Q", data)
    header = json.loads(data[40 : 40 + header_bytes])
    if "patches" not in header["requires"]:
        return {name: array.view(f"V{array.itemsize}") for name, array in loaded(store).items()}
    base = store / header["bases"][0]["url"]
    assert (base / "dask-weights.manifest").read_bytes()[-16:].hex() == header["bases"][0]["fingerprint"]
    earlier, tensors = read_by_the_book(base), {}
    rows = struct.iter_unpack("<IQQ16s", data[40 + header_bytes + 8 * objects : -16])
    for name, _, number in header["tensors"]:
        tiling = header["tilings"][number]
        shape, step = tiling["shape"], tiling["chunk_shape"]
        values = tensors[name] = np.empty(shape, f"V{np.dtype(tiling['dtype']).itemsize}")
        for cell in np.ndindex(*(-(-n // k) for n, k in zip(shape, step, strict=True))):
            pack, offset, length, digest = next(rows)
            place = (*(slice(i * k, (i + 1) * k) for i, k in zip(cell, step, strict=True)), ...)
            record = length and (store / header["packs"][pack]).read_bytes()[offset : offset + length]
            if not length:
                values[place] = earlier[name][place]
            elif header["packs"][pack].startswith("dask-weights.patches/"):
                values[place] = patched(earlier[name][place], record, digest)
            else:
                chunk = np.frombuffer(
                    record if tiling["codec"] == "raw" else Blosc().decode(record), values.dtype
                )
                values[place] = chunk.reshape(step)[(*map(slice, values[place].shape), ...)]
            assert xxhash.xxh3_128_digest(values[place].tobytes()) == digest
    return tensors


def patched(chunk, patch, digest):
    assert xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(chunk.tobytes()) + digest + patch[16:]) == patch[:16]
    count, *lengths = struct.unpack_from(f"<{4 + chunk.itemsize}I", patch, 16)
    planes, rest = [], patch[20 + 4 * len(lengths) :]
    for length in lengths:
        plane, rest = rest[:length], rest[length:]
        planes.append(plane if length == count else Zstd().decode(plane) if length else bytes(count))
    elements, position = chunk.flatten(), -1
    for parts in zip(*planes, strict=True):
        position += 1 + int.from_bytes(parts[:3], "little")
        elements[position] = np.void(bytes(parts[3:]))
    return elements.reshape(chunk.shape)
