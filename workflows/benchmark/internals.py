"""All that the cases need of dask-weights beyond its public API."""

from contextlib import contextmanager
from unittest.mock import patch

from dask_weights.memory.devices import visible_gpus

__all__ = ["tasks_that_read_nothing", "visible_gpus"]


@contextmanager
def tasks_that_read_nothing():
    """For workers in this process."""
    with (
        patch("dask_weights.cluster.worker.tasks.read_batch", lambda *args, **kwargs: None),
        # Arenas that nobody writes to take no memory.
        patch("dask_weights.transfer.this_node.host_memory_available", lambda: 1 << 60),
    ):
        yield
