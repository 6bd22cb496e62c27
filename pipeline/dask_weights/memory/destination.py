"""Where a rank's slices go: an arena of ours, on the host or a GPU, or the caller's own tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dask_weights.boxes import Shape
from dask_weights.models.slices import Slices
from dask_weights.progress import TaskContext


class Writer(ABC):
    """One reader thread's way into a destination. `index` is a position in its slices."""

    @abstractmethod
    def window(self, index: int, offset: Shape, shape: Shape) -> memoryview | None:
        """The final bytes of that region, if they are one run of host memory to read straight into."""

    @abstractmethod
    def scratch(self, nbytes: int) -> np.ndarray:
        """A uint8 buffer to read into. It is the caller's until the next call of `scratch`."""

    @abstractmethod
    def place(self, index: int, offset: Shape, values: np.ndarray) -> None:
        """Copy `values`, any host array, to `offset` of a slice, casting to the slice's dtype.

        The copy may still be under way on return if `values` is a view of `scratch`; any other array
        is the caller's again at once.
        """


class Destination(ABC):
    slices: Slices
    device: str  # "cpu" or "cuda"

    @abstractmethod
    def writer(self, context: TaskContext) -> AbstractContextManager[Writer]:
        """A writer for this thread. Everything placed has landed when the context ends."""

    @abstractmethod
    def array(self, index: int) -> Any:
        """A slice as a NumPy or CuPy array, which keeps the memory alive."""

    def finish(self) -> None:  # noqa: B027
        """A load is over, so staging may go. A later writer makes it anew."""
