"""Slices and values for tests of memory."""

import time

import numpy as np

from dask_weights.dtypes import DTYPES
from dask_weights.models.slices import Slices, TensorSlice
from dask_weights.progress import TaskContext


def slices_of(*specs):
    """Whole tensors named t0, t1, ... from (dtype, shape) pairs."""
    return Slices(TensorSlice.of_box(f"t{index}", dtype, shape) for index, (dtype, shape) in enumerate(specs))


def noise(dtype, shape, seed=0):
    """An array of random bit patterns."""
    count = int(np.prod(shape)) * DTYPES[dtype].itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 256, count, np.uint8)
    return raw.view(DTYPES[dtype]).reshape(shape)


def filled(destination, seed=0):
    """Fill every slice with noise, and return the noise by name."""
    values = {piece.name: noise(piece.dtype, piece.shape, seed) for piece in destination.slices}
    with destination.writer(TaskContext()) as writer:
        for index, array in enumerate(values.values()):
            writer.place(index, (0,) * array.ndim, array)
    return values


def bits(array):
    """The bytes of a NumPy or CuPy array, in C order."""
    return (array if isinstance(array, np.ndarray) else array.get()).tobytes()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
