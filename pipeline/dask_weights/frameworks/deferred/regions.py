"""Which memory has copies pending."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_WORK: Any = 1000  # for NumPy's exact test; a harder case counts as an overlap


class Region(NamedTuple):
    """A tensor's addresses. The host and the GPUs share one address space, so no device is named."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        start, shape, strides, itemsize = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
        last = sum(map(operator.mul, shape, strides)) - sum(strides)
        return cls(start, start + (last + 1) * itemsize, shape, strides, itemsize)

    def overlaps(self, other: Region) -> bool:
        """Exact, since the column blocks of a fused parameter interleave without touching."""
        if self.start >= other.stop or other.start >= self.stop:
            return False
        try:
            return bool(np.shares_memory(self._addresses(), other._addresses(), _MAX_WORK))
        except np.exceptions.TooHardError:
            return True

    def _addresses(self) -> np.ndarray:
        """An array at this place, whose elements must never be looked at."""
        interface = {
            "version": 3,
            "data": (self.start, True),
            "typestr": f"|V{self.itemsize}",
            "shape": tuple(self.shape),
            "strides": tuple([stride * self.itemsize for stride in self.strides]),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Regions:
    """A set of regions, as sorted and disjoint spans that each hold those which interleave."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._members: list[list[Region]] = []

    def add(self, region: Region) -> None:
        near, members, start, stop = self._near(region), [region], region.start, region.stop
        for span in range(near.start, near.stop):
            members += self._members[span]
            start, stop = min(start, self._starts[span]), max(stop, self._stops[span])
        self._starts[near], self._stops[near], self._members[near] = [start], [stop], [members]

    def overlaps(self, region: Region) -> bool:
        spans = self._members[self._near(region)]
        return bool(spans) and any(region.overlaps(member) for span in spans for member in span)

    def _near(self, region: Region) -> slice:
        return slice(bisect_right(self._stops, region.start), bisect_left(self._starts, region.stop))
