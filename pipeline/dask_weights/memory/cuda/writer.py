"""Writing into slices that are on a GPU: a stream per reader, and copies that overlap its next read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from dask_weights.boxes import Shape
from dask_weights.dtypes import DTYPES, with_real_dtype
from dask_weights.errors import DeviceError
from dask_weights.memory.casting import copy_values
from dask_weights.memory.cuda.copies import copies, in_target_order, pieces
from dask_weights.memory.cuda.runtime import DeviceTensor, cuda_errors, failure, import_cupy, on_gpu
from dask_weights.memory.cuda.staging import PinnedBuffer, StagingRing
from dask_weights.memory.destination import Writer
from dask_weights.memory.geometry import check_region
from dask_weights.memory.host_writer import CAST, PLACE
from dask_weights.memory.scratch import Scratch, ScratchPool
from dask_weights.progress import SECONDS, TaskContext

UPLOAD = SECONDS + "upload"
Locate = Callable[[int], DeviceTensor]


class Uploads:
    """The staging that one destination's writers share, from the first writer of a load to `finish`."""

    def __init__(
        self, gpus: Sequence[int], staging_bytes: int, ring: Callable[[int], StagingRing] = StagingRing
    ) -> None:
        self._gpus = gpus
        self._new_ring = partial(ring, staging_bytes)
        self._pool = ScratchPool(staging_bytes)
        self._ring: StagingRing | None = None
        self._lock = threading.Lock()

    @contextmanager
    def writer(self, locate: Locate, context: TaskContext) -> Iterator[CudaWriter]:
        with on_gpu(self._gpus[0], "Cannot upload weights"):
            writer = CudaWriter(locate, self._begin(), self._pool, context)
            try:
                yield writer
            finally:
                writer.close()

    def finish(self) -> None:
        if self._ring is not None:
            # Freeing would open a context on the thread's current GPU. A failed GPU is no reason to keep it.
            with suppress(DeviceError), on_gpu(self._gpus[0], "Cannot free staging"):
                self._ring = None
        self._ring = None
        self._pool.clear()

    def _begin(self) -> StagingRing:
        with self._lock:
            ring = self._ring
            if ring is None:
                # Our streams wait for no other, and kernels may still be using what we overwrite.
                for gpu in self._gpus:
                    with on_gpu(gpu, "Earlier work failed") as runtime:
                        runtime.deviceSynchronize()
                ring = self._ring = self._new_ring()
            return ring


class CudaWriter(Writer):
    def __init__(self, locate: Locate, ring: StagingRing, pool: ScratchPool, context: TaskContext) -> None:
        self._cuda = import_cupy().cuda
        self._locate = locate
        self._ring = ring
        self._context = context
        self._streams: dict[int, Any] = {}
        self._pageable = Scratch(pool)
        self._lent: PinnedBuffer | None = None

    def scratch(self, nbytes: int) -> np.ndarray:
        began = perf_counter()
        self._return_scratch()
        try:
            self._lent = self._ring.lend(nbytes)
        except self._cuda.runtime.CUDARuntimeError as error:
            raise failure("An upload to the GPU failed", error) from error
        self._context.add(UPLOAD, perf_counter() - began)
        return self._pageable.get(nbytes) if self._lent is None else self._lent.bytes[:nbytes]

    def place(self, index: int, offset: Shape, values: np.ndarray) -> None:
        self.send(self._locate(index), offset, values)

    def send(self, target: DeviceTensor, offset: Shape, values: np.ndarray) -> None:
        began = perf_counter()
        check_region(target.shape, offset, values.shape)
        if not values.size:
            return
        address = target.address + sum([at * step for at, step in zip(offset, target.strides, strict=True)])
        address, strides, values = in_target_order(address, target.strides, with_real_dtype(values))
        dtype, on_host = DTYPES[target.dtype], 0.0
        try:
            stream = self._stream(target.gpu)
            if self._lent is not None and values.dtype == dtype and _rows_in(values, self._lent):
                self._enqueue(stream, address, strides, values, self._lent)
            else:
                on_host = self._stage(stream, address, strides, values, dtype)
                self._context.add(PLACE if values.dtype == dtype else CAST, on_host)
        except self._cuda.runtime.CUDARuntimeError as error:
            raise failure(f"Cannot copy {values.nbytes} bytes to GPU {target.gpu}", error) from error
        self._context.add(UPLOAD, perf_counter() - began - on_host)

    def close(self) -> None:
        began = perf_counter()
        self._return_scratch()
        self._pageable.close()
        streams, self._streams = self._streams, {}
        # A traceback may hold this writer long after the load; it must not hold the pinned memory.
        del self._ring, self._locate
        for gpu, stream in streams.items():
            with cuda_errors(f"An upload to GPU {gpu} failed"):
                stream.synchronize()
        self._context.add(UPLOAD, perf_counter() - began)

    def _stream(self, gpu: int) -> Any:
        self._cuda.runtime.setDevice(gpu)
        if gpu not in self._streams:
            self._streams[gpu] = self._cuda.Stream(non_blocking=True)
        return self._streams[gpu]

    def _stage(self, stream: Any, address: int, strides: Shape, values: np.ndarray, dtype: np.dtype) -> float:
        """Send `values` through the ring, a buffer at a time. Returns the seconds of host work."""
        seconds = 0.0
        for at, steps, piece in pieces(address, strides, values, self._ring.buffer_bytes // dtype.itemsize):
            buffer = self._ring.take()
            try:
                began = perf_counter()
                staged = np.ndarray(piece.shape, dtype, buffer.bytes)
                copy_values(staged, piece)
                seconds += perf_counter() - began
                self._enqueue(stream, at, steps, staged, buffer)
            finally:
                self._ring.give_back(buffer)
        return seconds

    def _enqueue(
        self, stream: Any, address: int, strides: Shape, values: np.ndarray, buffer: PinnedBuffer
    ) -> None:
        runtime = self._cuda.runtime
        kind = runtime.memcpyHostToDevice
        # A blocking event lets a waiting reader sleep; the others need its core.
        event = self._cuda.Event(block=True, disable_timing=True)
        try:
            for copy in copies(
                address, strides, _address(values), values.strides, values.shape, values.itemsize
            ):
                if copy.height == 1:
                    runtime.memcpyAsync(copy.target, copy.source, copy.width, kind, stream.ptr)
                else:
                    runtime.memcpy2DAsync(*copy, kind, stream.ptr)
        finally:
            event.record(stream)
            buffer.events.append(event)

    def _return_scratch(self) -> None:
        if self._lent is not None:
            self._ring.give_back(self._lent, lent=True)
            self._lent = None


def _rows_in(values: np.ndarray, buffer: PinnedBuffer) -> bool:
    """Whether `values` is in the buffer, in a form that the GPU fetches well by itself."""
    if values.ndim and (values.strides[-1] != values.itemsize or min(values.strides) <= 0):
        return False
    return 0 <= _address(values) - buffer.address < len(buffer.bytes)


def _address(values: np.ndarray) -> int:
    return values.ctypes.data
