"""A column cut of a local file: short runs of bytes, a fixed stride apart."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

MOST_RUNS = 1024  # IOV_MAX
WINDOW_BYTES = 8 << 20  # mapped at a time, and so the most that counts towards a reader's RSS
BLOCK_BYTES = 256 << 10  # read at a time for narrowing: small enough to stay in the CPU's cache
LEAST_RUN = 128  # below this, the kernel's cost for each run outweighs the saved copy


@functools.cache
def _libc() -> Any:
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    libc, pointer, long, int_ = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_long, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (pointer, long, int_, int_, int_, long), long
    libc.munmap.argtypes = (pointer, long)
    libc.process_vm_writev.argtypes = (int_, pointer, long, pointer, long, long)
    libc.process_vm_writev.restype = long
    return libc


def copy_mapped(fd: int, start: int, run: int, stride: int, into: memoryview) -> bool:
    """Map the file and have the kernel copy the runs. False if that failed, for whatever reason.

    This process never touches the mapping, so a file that is truncated meanwhile gives an error
    and not a SIGBUS.
    """
    libc = _libc()
    if libc is None or not LEAST_RUN <= run <= stride <= WINDOW_BYTES:
        return False
    count, step = len(into) // run, min(MOST_RUNS, WINDOW_BYTES // stride)
    address = np.frombuffer(into, np.uint8).ctypes.data
    for row in range(0, count, step):
        rows, first = min(step, count - row), start + row * stride
        skip = first % mmap.PAGESIZE
        length = skip + (rows - 1) * stride + run
        window = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, first - skip)
        if window == -1:
            return False
        try:
            vectors = np.empty((rows + 1, 2), np.int64)  # struct iovec: the destination, then each run
            vectors[0] = address + row * run, rows * run
            vectors[1:, 0] = np.arange(window + skip, window + skip + rows * stride, stride)
            vectors[1:, 1] = run
            base = vectors.ctypes.data
            if libc.process_vm_writev(os.getpid(), base + 16, rows, base, 1, 0) != rows * run:
                return False
        finally:
            libc.munmap(window, length)
    return True


def narrow(read: Callable[[memoryview], None], run: int, stride: int, into: memoryview) -> None:
    """The portable way: `read` gives the whole span from front to back, and the runs are copied out."""
    target = np.frombuffer(into, np.uint8).reshape(-1, run)
    block = np.empty((max(1, min(len(target), BLOCK_BYTES // stride)), stride), np.uint8)
    flat = block.reshape(-1).data
    for row in range(0, len(target), len(block)):
        rows = min(len(block), len(target) - row)
        last = row + rows == len(target)
        read(flat[: rows * stride - (stride - run) * last])
        target[row : row + rows] = block[:rows, :run]
