"""All that the cases need of dask-weights beyond its public API."""

from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from dask_weights.memory.devices import visible_gpus

__all__ = ["PROFILER_PRELOAD", "tasks_that_read_nothing", "visible_gpus"]

# Dask's profiler stays on, as by default, and on Python 3.11 needs this defence against a deadlock.
# An earlier release, run for comparison, has no such module and defends itself on import.
_PRELOAD = ["dask_weights.preload"] if find_spec("dask_weights.preload") else []
PROFILER_PRELOAD = {"distributed.worker.preload": _PRELOAD, "distributed.scheduler.preload": _PRELOAD}


@contextmanager
def tasks_that_read_nothing():
    """For workers in this process."""
    with (
        patch("dask_weights.cluster.worker.tasks.read_batch", lambda *args, **kwargs: None),
        # Arenas that nobody writes to take no memory.
        patch("dask_weights.transfer.this_node.host_memory_available", lambda: 1 << 60),
    ):
        yield
