"""The double of `cupy`: arrays that can be viewed, filled and copied to the host, but not computed with."""

import math

import numpy as np
from cuda_machine import machine

from . import cuda

__version__ = "14.0.0"


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape = tuple(shape) if np.iterable(shape) else (shape,)
        self.dtype = np.dtype(dtype)
        if self.dtype.name.startswith("float8"):
            raise ValueError(f"Unsupported dtype {self.dtype}")
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        dense = [math.prod(self.shape[dim + 1 :]) * self.itemsize for dim in range(self.ndim)]
        self.strides = tuple(dense if strides is None else strides)
        self.data = memptr or cuda.MemoryPointer(cuda.Memory(self.nbytes), 0)

    @property
    def device(self):
        return cuda.Device(self.data.device_id)

    @property
    def T(self):
        return self._like(self._host().T)

    def view(self, dtype=None, type=None):
        return self._like(self._host().view(dtype or self.dtype))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        return self._like(self._host()[key if ... in key else (*key, ...)])

    def get(self, stream=None, order="C", out=None, blocking=True):
        """Like CUDA's default stream, this does not wait for non-blocking streams."""
        return self._host().copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return np.asarray(_Exported(self)).__dlpack__()

    def __dlpack_device__(self):
        return 1, 0  # the CPU, where the only torch without a GPU can use it

    def _host(self):
        if not self.size:
            return np.empty(self.shape, self.dtype)
        block, at = machine.find(self.data.ptr, self.itemsize, on_device=True)
        return np.ndarray(self.shape, self.dtype, block.data, at, self.strides)

    def _like(self, view):
        moved = view.ctypes.data - self._host().ctypes.data if view.size else 0
        pointer = cuda.MemoryPointer(self.data.mem, self.data.ptr - self.data.mem.ptr + moved)
        return ndarray(view.shape, view.dtype, pointer, view.strides)


class _Exported:
    def __init__(self, array):
        self.array, self.host = array, array._host()
        self.__array_interface__ = self.host.__array_interface__


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if isinstance(a, ndarray):
        return a
    values = np.asarray(a, dtype)
    array = ndarray(values.shape, values.dtype)
    array._host()[...] = values
    return array


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float, order="C"):
    return asarray(np.zeros(shape, dtype))
