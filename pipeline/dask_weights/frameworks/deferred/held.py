"""Where a model got which stored boxes, for a reload that loads each layer into new memory first."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from dask_weights.frameworks.deferred.views import Box


class _Home(NamedTuple):
    storage: weakref.ref[Any]  # weak, as an engine may swap a parameter for a repacked one
    nbytes: int
    dtype: torch.dtype
    view: tuple[int, torch.Size, tuple[int, ...]]


class HeldBoxes:
    """Only hints. A read that reuses what they lend checks it by digest, and reads whatever is wrong."""

    def __init__(self) -> None:
        self._homes: dict[str, dict[Box, _Home]] = {}

    def boxes(self, name: str) -> Collection[Box]:
        return self._homes.get(name, ())

    def note(self, name: str, box: Box, tensor: torch.Tensor) -> None:
        storage, view = (
            tensor.untyped_storage(),
            (int(tensor.storage_offset()), tensor.shape, tensor.stride()),
        )
        self._homes.setdefault(name, {})[box] = _Home(
            weakref.ref(storage), storage.nbytes(), tensor.dtype, view
        )

    def lend(self, name: str, box: Box, out: torch.Tensor) -> None:
        """Copy into `out` what the model has where it once got that box, if that memory is still there."""
        home = self._homes.get(name, {}).get(box)
        storage = home and home.storage()
        if home and storage is not None and storage.nbytes() == home.nbytes:
            out.copy_(torch.empty(0, dtype=home.dtype, device=storage.device).set_(storage, *home.view))
