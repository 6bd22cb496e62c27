"""The caller's own tensors as the destination of a load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dask_weights.boxes import selection
from dask_weights.config import Tuning
from dask_weights.memory.destination import Destination, Writer
from dask_weights.memory.geometry import uncovered
from dask_weights.memory.handover import from_torch
from dask_weights.memory.host_writer import HostWriter
from dask_weights.memory.scratch import ScratchPool
from dask_weights.planning.slices import Slices
from dask_weights.tally import Tally


class Borrowed(Destination):
    device = "cpu"

    def __init__(self, slices: Slices, arrays: Sequence[Any], tuning: Tuning) -> None:
        self.slices = slices if isinstance(slices, Slices) else Slices(slices)
        self._arrays = [array if isinstance(array, np.ndarray) else from_torch(array) for array in arrays]
        self._pool = ScratchPool(tuning.staging_bytes)
        for piece, array in zip(self.slices, self._arrays, strict=True):
            for box in uncovered(piece):
                array[selection(box)] = np.zeros((), array.dtype)

    @contextmanager
    def writer(self, tally: Tally) -> Iterator[Writer]:
        writer = HostWriter(self.array, self._pool, tally)
        try:
            yield writer
        finally:
            writer.close()

    def array(self, index: int) -> Any:
        return self._arrays[index]

    def finish(self) -> None:
        self._pool.clear()
