"""A block's bytes in shared memory. Dask sends workers on the same host a reference, and they map it.

That spares two copies and a fresh buffer for each receiver. Whoever holds a block holds its file open,
so it lasts as long as any worker's copy of the task's result does, and any of them can pass it on.
"""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize

from dask_weights.errors import ClusterError, DeviceError
from dask_weights.memory.pages import HUGE_PAGE, file_pages, make_huge
from dask_weights.memory.shared.memfd import create_memfd, open_memfd

_open: weakref.WeakValueDictionary[int, ShmBlock] = weakref.WeakValueDictionary()


class ShmBlockError(ClusterError):
    """A block did not arrive. A supervised load goes on without."""


class ShmBlock:
    def __init__(self, file: io.FileIO, label: str, nbytes: int, load: str, received: bool) -> None:
        self._close_file = weakref.finalize(self, file.close)
        self.descriptor, self.label, self.nbytes, self.load = file.fileno(), label, nbytes, load
        self.array: np.ndarray | None = file_pages(self.descriptor, nbytes, attached=received)
        _open[id(self)] = self

    def close(self) -> None:
        self.array = None
        self._close_file()

    def __sizeof__(self) -> int:
        return self.nbytes


def new_shm_block(nbytes: int, load: str) -> ShmBlock | np.ndarray:
    """Zeros to fill before it is sent; a plain array if there is no shared memory to be had."""
    try:
        block = ShmBlock(*create_memfd(nbytes), nbytes, load, received=False)
    except (OSError, DeviceError):
        return np.zeros(nbytes, np.uint8)
    for page in range(nbytes // HUGE_PAGE):
        make_huge(contents(block).ctypes.data + page * HUGE_PAGE)
    return block


def close_blocks(load: str) -> None:
    """For a load that is over. The traceback of a failed transfer, in Dask's log, would keep its blocks."""
    for reference in _open.valuerefs():
        if (block := reference()) is not None and block.load == load:
            block.close()


def contents(data: ShmBlock | np.ndarray | None) -> np.ndarray:
    array = data.array if isinstance(data, ShmBlock) else data
    if array is None:
        raise ShmBlockError(
            "Cannot open a block in the shared memory of another worker on this host: that worker died, or "
            "its entry in /proc may not be read. In the latter case, set weights.fast-paths to false."
        )
    return array


@dask_serialize.register(ShmBlock)
def _serialize(block: ShmBlock, context: Mapping[str, Any] | None = None) -> tuple[dict[str, Any], list[Any]]:
    if not context or "recipient" not in context:  # Dask is spilling it to disk
        return {}, [contents(block).data]
    # The sender keeps a result until the receiver has answered, and so has opened it.
    return {
        "at": (os.getpid(), block.descriptor, block.label),
        "nbytes": block.nbytes,
        "load": block.load,
    }, []


@dask_deserialize.register(ShmBlock)
def _deserialize(header: Mapping[str, Any], frames: list[Any]) -> ShmBlock | np.ndarray | None:
    """An error here would make Dask ask again without end, so the task that needs the bytes raises it."""
    if "at" not in header:
        return np.frombuffer(frames[0], np.uint8)
    pid, descriptor, label = header["at"]
    with suppress(OSError, DeviceError):
        if file := open_memfd(pid, descriptor, label):
            return ShmBlock(file, label, header["nbytes"], header["load"], received=True)
    return None
