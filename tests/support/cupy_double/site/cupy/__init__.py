"""The double of `cupy`: arrays that can be viewed, filled and copied to the host, but not computed with."""

import math

import numpy as np
from cuda_compiler import Kernel
from cuda_machine import machine

from . import cuda

__version__ = "14.0.0"


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape = tuple(shape) if np.iterable(shape) else (shape,)
        self.dtype = np.dtype(dtype)
        if min(self.shape, default=0) < 0:
            raise ValueError("A size is negative.")
        if self.dtype.name.startswith("float8") or self.dtype.byteorder == ">" or self.dtype.hasobject:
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

    def reshape(self, *shape, order="C", copy=None):
        view = self._host().reshape(*shape)
        assert not view.size or np.may_share_memory(view, self._host()), "that would take a kernel"
        return self._like(view)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        assert not any(isinstance(part, np.ndarray | list) for part in key), "that would take a kernel"
        return self._like(self._host()[key if ... in key else (*key, ...)])

    def get(self, stream=None, order="C", out=None, blocking=True):
        """Like CUDA's default stream, this does not wait for non-blocking streams."""
        queue = machine.queue(0)
        queue.run(queue.issued)
        return self._host().copy()

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a NumPy array of the same dtype can be set.")
        if arr.shape != self.shape:
            raise ValueError("The shapes differ.")
        if not self._host().flags.forc:
            raise RuntimeError("A strided array cannot be set.")
        target, values = self._host(), arr.copy()
        with machine.lock:
            machine.queue(0).work.append(lambda: np.copyto(target, values))

    def __reduce__(self):
        """So whoever unpickles it needs a GPU."""
        return asarray, (self.get(),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy:
            raise BufferError("A copy can be exported only to the host.")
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


class RawKernel:
    def __init__(self, code, name):
        self._source, self._kernel = (code, name), None

    def compile(self, log_stream=None):
        machine.enter("compile")
        self._kernel = self._kernel or Kernel(*self._source)

    def __call__(self, grid, block, args):
        if self._kernel is None:
            self.compile()
        self._kernel.launch(grid, block, args)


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
