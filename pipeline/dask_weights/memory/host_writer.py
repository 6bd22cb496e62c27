"""Writing into slices that are in host memory."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

import numpy as np

from dask_weights.boxes import Shape
from dask_weights.dtypes import as_bytes
from dask_weights.memory.casting import copy_values
from dask_weights.memory.destination import Writer
from dask_weights.memory.geometry import region, run_of
from dask_weights.memory.scratch import Scratch, ScratchPool
from dask_weights.progress import SECONDS, TaskContext

PLACE, CAST = SECONDS + "place", SECONDS + "cast"


class HostWriter(Writer):
    def __init__(self, array: Callable[[int], np.ndarray], pool: ScratchPool, context: TaskContext) -> None:
        self._array = array
        self._scratch = Scratch(pool)
        self._context = context
        # Reads come tensor by tensor, so the latest slice is nearly always the next one too.
        self._index = -1
        self._target = np.empty(0)
        self._flat: memoryview | None = None
        self.written = 0

    def window(self, index: int, offset: Shape, shape: Shape) -> memoryview | None:
        if index != self._index:
            self._turn_to(index)
        run = run_of(self._target.shape, offset, shape)
        if run is None or self._flat is None:
            return None
        size = self._target.itemsize
        self.written += (run[1] - run[0]) * size
        return self._flat[run[0] * size : run[1] * size]

    def scratch(self, nbytes: int) -> np.ndarray:
        return self._scratch.get(nbytes)

    def place(self, index: int, offset: Shape, values: np.ndarray) -> None:
        began = perf_counter()
        if index != self._index:
            self._turn_to(index)
        target = self._target[region(self._target.shape, offset, values.shape)]
        cast = copy_values(target, values)
        self.written += target.nbytes
        self._context.add(CAST if cast else PLACE, perf_counter() - began)

    def close(self) -> None:
        self._scratch.close()
        # A traceback may hold this writer long after the load; it must not hold the arena.
        self._index, self._target, self._flat = -1, np.empty(0), None

    def _turn_to(self, index: int) -> None:
        target = self._array(index)
        self._index, self._target = index, target
        self._flat = as_bytes(target) if target.flags.c_contiguous else None
