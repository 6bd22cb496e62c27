"""Host memory straight from the kernel, in huge pages. Page faults are most of the cost of a load."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np
from dask.utils import format_bytes

from dask_weights.errors import DeviceError

HUGE_PAGE = 2 << 20


def private_pages(nbytes: int) -> np.ndarray:
    """Zeroed, page-aligned bytes that take memory only once written, and go with their last view."""
    slack = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, max(nbytes + slack, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise no_memory(nbytes, error) from error
    everything = np.frombuffer(mapping, np.uint8)
    start = -everything.ctypes.data % HUGE_PAGE if slack else 0
    if slack:
        ask_for_huge_pages(mapping, start, nbytes)
    return everything[start : start + nbytes]


def ask_for_huge_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    # Only Linux has the advice, and a kernel may be built without it.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)


def no_memory(nbytes: int, error: Exception) -> DeviceError:
    return DeviceError(
        f"Cannot reserve {format_bytes(nbytes)} of host memory: {error}. "
        "Use more ranks or a smaller dtype, or free some memory."
    )
