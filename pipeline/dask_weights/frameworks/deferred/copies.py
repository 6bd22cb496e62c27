"""Carrying out many copies from a checkpoint as one batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from dask_weights.api.open import OpenCheckpoint
from dask_weights.frameworks.deferred.views import Box, BoxView, extent

DETOUR_BYTES = 64 << 20


class QueuedCopy(NamedTuple):
    source: BoxView
    target: torch.Tensor  # of the source's shape


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, dtype.name)


def new_memory(checkpoint: OpenCheckpoint, name: str, box: Box) -> torch.Tensor:
    """For a box as it is stored."""
    return torch.empty(extent(box), dtype=torch_dtype(checkpoint[name].dtype), device="cpu")


def carry_out(
    checkpoint: OpenCheckpoint,
    copies: Iterable[QueuedCopy],
    visit: Callable[[str, Box, torch.Tensor], None] | None = None,
) -> None:
    """The targets must not overlap. A view that is no plain box of its tensor takes a detour.

    `visit` is called first with each other box and the tensor that takes it.
    """
    requests: list[tuple[str, Box, torch.Tensor]] = []
    detours: list[tuple[QueuedCopy, torch.Tensor]] = []
    held = 0

    def read() -> None:
        checkpoint.read(requests, reuse=True)
        for (source, target), values in detours:
            target.copy_(source.taken_from(values))
        requests.clear()
        detours.clear()

    for copy in copies:
        (name, dtype, box, *_), out = copy.source, copy.source.as_box(copy.target)
        stored = torch_dtype(checkpoint[name].dtype)
        if out is not None and dtype != stored:  # the engine takes the bits for another dtype
            out = out.view(stored) if out.dtype == dtype else None
        if out is None:
            out = new_memory(checkpoint, name, box)
            detours.append((copy, out))
            held += out.nbytes
        elif visit is not None:
            visit(name, box, out)
        requests.append((name, box, out))
        if held >= DETOUR_BYTES:
            read()
            held = 0
    if requests:
        read()
