"""Filling this host's chunk cache, for `dask-weights cache warm`."""

from __future__ import annotations

from functools import partial

from dask_weights import plugins
from dask_weights.batch import BatchTask, ByteProgress, TaskBatch, in_bytes, run_here
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.config import WeightLoadingConfig
from dask_weights.telemetry.statistics import DistributedStats, distributed_stats
from dask_weights.transfer.job import describe_source
from dask_weights.transfer.warming import warm_cache


def warm(loading: WeightLoadingConfig, progress: ByteProgress | None = None) -> DistributedStats:
    """Read every tensor through `loading.cache_dir`."""
    checkpoint = open_checkpoint(loading, plugins.formats)
    task = BatchTask(partial(warm_cache, checkpoint, loading), checkpoint.nbytes)
    batch = TaskBatch("warm", [task], loading, describe_source(checkpoint, loading))
    return distributed_stats(run_here(batch, in_bytes(progress))[1])
