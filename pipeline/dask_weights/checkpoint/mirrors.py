"""Opens a checkpoint together with those of its mirrors that hold the same contents."""

from __future__ import annotations

from dask_weights.checkpoint.formats import open_checkpoint
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.config import WeightLoadingConfig


def open_mirrored(loading: WeightLoadingConfig) -> Checkpoint:
    return open_checkpoint(loading)
