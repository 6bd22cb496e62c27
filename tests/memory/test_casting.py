import itertools

import numpy as np
import pytest
import torch

from dask_weights.dtypes import CASTABLE, DTYPES
from dask_weights.memory.casting import copy_values
from tests.support.arenas import noise


def hard_values(dtype):
    """Every 16-bit pattern; for wider types, those and each tie between two of them with its neighbours."""
    patterns = np.arange(65536, dtype=np.uint16)
    if DTYPES[dtype].itemsize == 2:
        return patterns.view(DTYPES[dtype])
    values = [noise(dtype, (20_000,)), np.array([65519.99, 65520, 3.4e38, np.finfo(dtype).max], dtype)]
    with np.errstate(all="ignore"):
        for narrow in ("float16", "bfloat16"):
            exact = patterns.view(DTYPES[narrow]).astype(dtype)
            ties = exact[:-1] / 2 + exact[1:] / 2
            values += [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    return np.concatenate(values)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(CASTABLE, 2)))
def test_casts_give_the_bits_that_torch_gives(source, target):
    values = hard_values(source)
    expected = torch.frombuffer(bytearray(values.tobytes()), dtype=getattr(torch, source)).to(
        getattr(torch, target)
    )
    ours = np.empty(values.shape, DTYPES[target])
    copy_values(ours, values)
    result = torch.frombuffer(bytearray(ours.tobytes()), dtype=expected.dtype)
    # Which NaN torch gives depends on the CPU's vector unit, so only being one is compared.
    assert torch.equal(result.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert torch.equal(result[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_strided_copy_keeps_every_pattern_even_of_nan(dtype):
    size = DTYPES[dtype].itemsize
    values = np.arange(256**size).astype(f"u{size}").view(DTYPES[dtype]).reshape(-1, 16)
    target = np.zeros((len(values), 20), DTYPES[dtype])
    copy_values(target[:, 2:18], values)
    assert target[:, 2:18].tobytes() == values.tobytes()


def test_big_endian_and_unaligned_values_are_read_right():
    target = np.zeros((2, 3), np.float32)
    copy_values(target[0], np.array([1, 2, 3], ">f4"))
    copy_values(target[1], np.frombuffer(b"?" + np.float32([4, 5, 6]).tobytes(), np.float32, offset=1))
    assert target.tolist() == [[1, 2, 3], [4, 5, 6]]
