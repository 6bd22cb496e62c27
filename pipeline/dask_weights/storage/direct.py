"""Direct I/O, for ranges that the page cache does not hold: it spares the copy into the cache."""

from __future__ import annotations

import fcntl
import mmap
import os
import random
import threading
from contextlib import suppress

import numpy as np

from dask_weights.storage.mounts import DISKS, filesystem_type

ALIGNMENT = 4096
LEAST_BYTES = 1 << 20  # shorter ranges gain more from the kernel's read-ahead
LEAST_STRAIGHT = 512 << 10  # an aligned read of this size needs no buffer
BUFFER_BYTES = 8 << 20
MOST_BUFFERS = 16
PROBES = 2

_random = random.Random()


def is_cold(fd: int, device: int, start: int, stop: int) -> bool:
    """Whether a range lies on a local disk and, by a few probes, not in the page cache."""
    if stop - start < LEAST_BYTES or filesystem_type(device) not in DISKS:
        return False
    return is_resident(fd, start, stop) is False


def is_resident(fd: int, start: int, stop: int) -> bool | None:
    """Whether a few probes find a range in the page cache; None if the filesystem does not tell."""
    # A miss makes the kernel fetch the page. So it must not read ahead, and no probe may come twice.
    try:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        try:
            step = (stop - start) / PROBES
            for probe in range(PROBES):
                os.preadv(fd, (bytearray(1),), start + int(step * (probe + _random.random())), os.RWF_NOWAIT)
        finally:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_NORMAL)
    except (OSError, AttributeError) as error:  # AttributeError: not Linux
        return False if isinstance(error, BlockingIOError) else None
    return True


class _Buffers:
    """Page-aligned buffers. All are freed when the last one comes back, so none outlives a load."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[np.ndarray] = []
        self._lent = 0

    def take(self) -> np.ndarray | None:
        with self._lock:
            if self._lent == MOST_BUFFERS:
                return None
            buffer = self._free.pop() if self._free else _allocate()
            self._lent += 1
            return buffer

    def give(self, buffer: np.ndarray) -> None:
        with self._lock:
            self._lent -= 1
            self._free = [*self._free, buffer] if self._lent else []


def _allocate() -> np.ndarray:
    memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


_buffers = _Buffers()


class DirectReader:
    """Reads a range, through an aligned buffer if need be. It owns the descriptor until `close`."""

    def __init__(self, fd: int, stop: int, buffer: np.ndarray) -> None:
        self._fd, self._stop, self._buffer = fd, stop, buffer
        self._first = self._end = 0  # the part of the file that the buffer holds

    @classmethod
    def start(cls, fd: int, stop: int) -> DirectReader | None:
        """None if every buffer is in use, or if the filesystem refuses."""
        buffer = _buffers.take()
        if buffer is None:
            return None
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            _buffers.give(buffer)
            return None
        return cls(fd, stop, buffer)

    def readinto(self, view: memoryview, at: int) -> int:
        """How many bytes were read: fewer than asked only at the end of the file."""
        target, done = np.frombuffer(view, np.uint8), 0
        aligned = not (at | len(target) | target.ctypes.data) % ALIGNMENT
        if aligned and len(target) >= LEAST_STRAIGHT and at >= self._end:
            return os.preadv(self._fd, (view,), at)
        while done < len(target):
            here = at + done
            if not self._first <= here < self._end:
                self._first = here - here % ALIGNMENT
                wanted = self._stop + -self._stop % ALIGNMENT - self._first
                self._end = self._first + os.preadv(self._fd, (self._buffer[:wanted].data,), self._first)
                if self._end <= here:
                    break
            held = self._buffer[here - self._first : self._end - self._first][: len(target) - done]
            target[done : done + len(held)] = held  # NumPy, as it lets other threads run meanwhile
            done += len(held)
        return done

    def close(self) -> None:
        _buffers.give(self._buffer)
        fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
