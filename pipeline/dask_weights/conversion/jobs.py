"""Independent jobs as a Dask graph, on a cluster or on this process's threads, within a memory budget."""

from __future__ import annotations

import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dask_weights.cluster.client.connection import Connection
from dask_weights.errors import CancelledError, ClusterError, ConfigError
from dask_weights.progress import TaskContext

T = TypeVar("T")
Progress = Callable[[int, int], object]

THREADS = 8
# What the jobs of one process may hold at once, however many threads its worker has.
MEMORY_BYTES = 448 << 20
_JOB_BYTES = 64 << 20
_JOB_ITEMS = 32

_memory = threading.Condition()
_held = 0


class Job(NamedTuple):
    run: Callable[[TaskContext], Any]
    nbytes: int


def batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that are worth a task each."""
    batch, nbytes = [], 0
    for item in items:
        batch.append(item)
        nbytes += size(item)
        if nbytes >= _JOB_BYTES or len(batch) >= _JOB_ITEMS:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


@contextmanager
def holding(nbytes: int) -> Iterator[None]:
    """Wait until the process can afford `nbytes`. More than the whole budget runs alone."""
    global _held
    with _memory:
        _memory.wait_for(lambda: not _held or _held + nbytes <= MEMORY_BYTES)
        _held += nbytes
    try:
        yield
    finally:
        with _memory:
            _held -= nbytes
            _memory.notify_all()


@contextmanager
def chosen_client(client: Any, scheduler: str | None) -> Iterator[Any]:
    """The client given, one for `scheduler`, or the current one; None means this process's threads."""
    unasked = client is None and scheduler is None
    # A task that waits for its own cluster may hold the only thread there is.
    connection = None if unasked and _in_a_task() else Connection.existing(client, scheduler)
    if connection is None or (unasked and (connection.client.asynchronous or not connection.usable)):
        yield None
        return
    with closing(connection):
        if connection.client.asynchronous or not connection.usable:
            raise ConfigError("client= must be an open, synchronous Client.")
        yield connection.client


def run_jobs(
    name: str, jobs: Sequence[Job], client: Any, progress: Progress | None, patience: float
) -> list[Any]:
    """The jobs' results, in order. `progress` is called in this thread."""
    token = uuid.uuid4().hex  # Dask would answer a key that it knows with an earlier result
    by_key = {(f"{name}-{token}", number): job for number, job in enumerate(jobs)}
    done, total = 0, sum(job.nbytes for job in jobs)

    def finished(key: Any) -> None:
        nonlocal done
        done += by_key[key].nbytes if key else 0
        if progress is not None:
            progress(done, total)

    finished(None)
    return (
        _on_threads(by_key, finished) if client is None else _on_cluster(by_key, finished, client, patience)
    )


def _in_a_task() -> bool:
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker() is not None
    return False


def _on_threads(jobs: dict[Any, Job], finished: Callable[[Any], None]) -> list[Any]:
    from dask import threaded
    from dask.task_spec import Task

    context, causes = TaskContext(), []

    def run(job: Job) -> Any:
        try:
            context.check()
            return job.run(context)
        except Exception as error:
            if not isinstance(error, CancelledError):
                causes.append(error)
            raise

    graph = {key: Task(key, partial(run, job)) for key, job in jobs.items()}
    callbacks = [(None, None, None, lambda key, *_: finished(key), None)]
    # Leaving the pool waits for the jobs at work, so nothing is written after the return.
    with ThreadPoolExecutor(THREADS, thread_name_prefix="dask-weights-job") as pool:
        try:
            return list(threaded.get(graph, list(graph), pool=pool, callbacks=callbacks))
        except CancelledError:
            pass  # another job's failure stopped this one
        finally:
            context.stop.set()
    raise causes[0] if causes else CancelledError("The work was stopped.")


def _on_cluster(
    jobs: dict[Any, Job], finished: Callable[[Any], None], client: Any, patience: float
) -> list[Any]:
    from dask.task_spec import Task
    from distributed import KilledWorker, as_completed

    graph = {key: Task(key, partial(_run_alone, job.run)) for key, job in jobs.items()}
    futures = client.get(graph, list(graph), sync=False)
    results: dict[Any, Any] = {}
    try:
        arriving = as_completed(futures, with_results=True, raise_errors=False, loop=client.loop)
        staffed = time.monotonic()
        while len(results) < len(futures):
            batch = arriving.next_batch(block=False)
            for future, result in batch:
                results[future.key] = result if future.status == "finished" else future.result()
                finished(future.key)
            if batch:
                staffed = time.monotonic()
                continue
            time.sleep(0.01)
            if time.monotonic() - staffed > patience:
                if not client.nthreads():
                    raise ClusterError(
                        "The cluster has no workers. Start some and run the same command again."
                    )
                staffed = time.monotonic()
    except KilledWorker as error:
        raise ClusterError(f"Workers died while running {error.task}. Each needs 1 GiB of memory.") from None
    except _lost_cluster() as error:
        raise ClusterError(f"The cluster dropped the work ({error}). Run the same command again.") from None
    finally:
        with suppress(Exception):
            client.cancel(futures)
    return [results[key] for key in jobs]


def _lost_cluster() -> tuple[type[BaseException], ...]:
    import concurrent.futures

    from distributed.comm import CommClosedError

    return concurrent.futures.CancelledError, CommClosedError


def _run_alone(run: Callable[[TaskContext], Any]) -> Any:
    return run(TaskContext())
