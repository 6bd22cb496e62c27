"""The ring of pinned host buffers through which a rank's bytes reach a GPU."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dask_weights.errors import DeviceError
from dask_weights.memory.cuda.runtime import import_cupy

LARGEST_BUFFER = 4 << 20  # holds what a reader handles at a time
WIDEST_ELEMENT = 16


class PinnedBuffer:
    """Allocated outside CuPy's pool, so that it goes back to the system with its last view."""

    def __init__(self, nbytes: int) -> None:
        cuda = import_cupy().cuda
        try:
            memory = cuda.PinnedMemory(nbytes, cuda.runtime.hostAllocPortable)
        except cuda.runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"Cannot pin {format_bytes(nbytes)} of host memory for staging: {error}. "
                "Free some memory, or lower weights.staging-bytes."
            ) from error
        self.address: int = memory.ptr
        self.bytes = np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)
        self.events: list[Any] = []  # the buffer may be overwritten once these have passed

    @property
    def is_idle(self) -> bool:
        return all(event.done for event in self.events)

    def wait(self) -> None:
        while self.events:
            self.events.pop().synchronize()


class StagingRing:
    """At most `limit` bytes, grown only while every buffer is in use.

    A buffer is either *lent*, for as long as a reader likes, or *taken*, filled and given back with no
    wait in between. Some are never lent, so whoever takes one gets it, however small the ring.
    """

    def __init__(self, limit: int) -> None:
        size = min(LARGEST_BUFFER, limit // 4)
        self.buffer_bytes = max(WIDEST_ELEMENT, size - size % WIDEST_ELEMENT)
        self._unmade = max(1, limit // self.buffer_bytes)
        self._lendable = self._unmade - max(1, self._unmade // 4)
        self._returned: deque[PinnedBuffer] = deque()
        self._changed = threading.Condition()

    def take(self) -> PinnedBuffer:
        """A buffer that no copy is reading."""
        buffer = None
        with self._changed:
            self._changed.wait_for(lambda: self._returned or self._unmade)
            if self._returned and (not self._unmade or self._returned[0].is_idle):
                buffer = self._returned.popleft()
            else:
                self._unmade -= 1
        try:
            buffer = buffer or PinnedBuffer(self.buffer_bytes)
            buffer.wait()
        except BaseException:
            with self._changed:
                self._unmade += 1
                self._changed.notify()
            raise
        return buffer

    def lend(self, nbytes: int) -> PinnedBuffer | None:
        """A buffer to read into, if one is that large and can be spared."""
        with self._changed:
            if nbytes > self.buffer_bytes or not self._lendable:
                return None
            self._lendable -= 1
        try:
            return self.take()
        except BaseException:
            with self._changed:
                self._lendable += 1
            raise

    def give_back(self, buffer: PinnedBuffer, *, lent: bool = False) -> None:
        with self._changed:
            self._returned.append(buffer)
            self._lendable += lent
            self._changed.notify()


_common: weakref.WeakValueDictionary[int, StagingRing] = weakref.WeakValueDictionary()
_common_lock = threading.Lock()


def common_ring(limit: int) -> StagingRing:
    """One ring for everyone in this process who asks, for as long as any of them holds it."""
    with _common_lock:
        return _common.setdefault(limit, StagingRing(limit))
