"""Boxes whose values an engine needs at once, and those that it will probably need next."""

from __future__ import annotations

import functools
import math
import re

import torch

from dask_weights.api.open import OpenCheckpoint
from dask_weights.frameworks.deferred.copies import new_memory
from dask_weights.frameworks.deferred.held import HeldBoxes
from dask_weights.frameworks.deferred.views import Box, Shape, extent

AHEAD_BYTES = 128 << 20
AHEAD_TENSORS = 2048

_NUMBER = re.compile(r"\d+")


def layerless(name: str) -> str:
    """A name without its first number. A later one, such as an expert's, says which rank keeps it."""
    return _NUMBER.sub("", name, count=1)


class ReadAhead:
    """Engines treat every layer alike, so a box that was needed of one is read ahead of the next ones.

    In a reload that cannot defer its copies, `held` says exactly which boxes they will be.
    """

    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        self._checkpoint = checkpoint
        self.held = HeldBoxes()
        self._needed: dict[tuple[str, Shape], dict[Box, None]] = {}
        self._ready: dict[tuple[str, Box], torch.Tensor] = {}

    def values(self, name: str, box: Box, deferring: bool) -> torch.Tensor:
        """In the stored dtype and in C order. They may be handed out again, so they must not be changed."""
        if (name, box) in self._ready:
            return self._ready[name, box]
        if deferring or box not in self.held.boxes(name):
            self._needed.setdefault(self._kinds[self._positions[name]], {})[box] = None
        wanted = self._forecast(name, box, deferring)
        self._ready = {key: self._ready[key] for key in wanted if key in self._ready}
        missing = [key for key in wanted if key not in self._ready]
        requests = [(*key, new_memory(self._checkpoint, *key)) for key in missing]
        for request in requests if self._checkpoint.bases else ():
            self.held.lend(*request)
        self._ready.update(zip(missing, self._checkpoint.read(requests, reuse=True), strict=True))
        if self.nbytes(name, box) > AHEAD_BYTES:
            return self._ready.pop((name, box))
        return self._ready[name, box]

    def clear(self) -> None:
        self._ready = {}

    def nbytes(self, name: str, box: Box) -> int:
        return math.prod(extent(box)) * self._checkpoint[name].dtype.itemsize

    def _forecast(self, name: str, box: Box, deferring: bool) -> list[tuple[str, Box]]:
        wanted, room = [(name, box)], AHEAD_BYTES - self.nbytes(name, box)
        first = self._positions[name]
        for position in range(first, min(first + AHEAD_TENSORS, len(self._names))):
            known = () if deferring else self.held.boxes(self._names[position])
            for later in known or self._needed.get(self._kinds[position], ()):
                key = self._names[position], later
                if key != wanted[0]:
                    room -= self.nbytes(*key)
                    if room < 0:
                        return wanted
                    wanted.append(key)
        return wanted

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(self._checkpoint)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._names)}

    @functools.cached_property
    def _kinds(self) -> list[tuple[str, Shape]]:
        return [(layerless(name), tensor.shape) for name, tensor in self._checkpoint.items()]
