"""The pool of reader threads that all of a process's tasks share, so that one task thread is enough."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from dask_weights.errors import CancelledError
from dask_weights.memory.destination import Destination
from dask_weights.progress import REUSED_BYTES, TaskContext
from dask_weights.transfer.batch import Batch, Order
from dask_weights.transfer.fetching import Fetcher
from dask_weights.transfer.pieces import Piece, pieces_of, requests_of
from dask_weights.transfer.placing import count_placed
from dask_weights.transfer.source import Source

TICK_SECONDS = 0.5
_WARMTH_SAMPLES = 4

_lock = threading.Lock()
_pools: dict[tuple[str, int], ThreadPoolExecutor] = {}
_users: Counter[tuple[str, int]] = Counter()


class Observer:
    """Called in the thread that waits for the readers."""

    def tick(self) -> None:
        """A few times a second."""

    def tail(self) -> None:
        """Once, when every request has a reader and others may follow."""


def read_batch(
    source: Source,
    batch: Batch,
    destination: Destination,
    context: TaskContext,
    request_bytes: int,
    observer: Observer | None = None,
) -> None:
    """Carry out the orders in parallel. On return, with or without an error, nothing writes any more."""
    observer = observer or Observer()
    limit = min(source.piece_bytes, request_bytes)
    pieces = [piece for order in batch.orders for piece in pieces_of(order, limit)]
    queue = deque(requests_of(pieces, request_bytes))
    if not queue:
        return
    emptied = threading.Event()
    warm = source.local and _is_warm(source, batch, pieces)

    def drain() -> None:
        try:
            with destination.writer(context) as writer:
                fetcher = Fetcher(source, batch.objects, destination.slices, writer, context, warm)
                while True:
                    try:
                        request = queue.popleft()
                    except IndexError:
                        return
                    if not queue:
                        emptied.set()
                    context.check()
                    fetcher.fetch(request)
        except BaseException:
            context.stop.set()
            emptied.set()
            raise

    size = source.warm_readers if warm else source.readers
    with _pool(source.location.label, size) as pool:
        readers: list[Future[None]] = []
        try:
            for _ in range(min(size, len(queue))):
                readers.append(pool.submit(drain))
            _until(emptied.wait, observer)
            observer.tail()
            # A reader that has not begun by now would find nothing to do.
            readers = [reader for reader in readers if not reader.cancel()]
            _until(lambda seconds: not wait(readers, seconds).not_done, observer)
        except BaseException:
            context.stop.set()
            wait([reader for reader in readers if not reader.cancel()])
            raise
    errors = [error for reader in readers if (error := reader.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, CancelledError))


def count_kept(orders: Sequence[Order], destination: Destination, context: TaskContext) -> None:
    context.add(
        REUSED_BYTES, count_placed([(order, order.targets) for order in orders], destination.slices, context)
    )


def _is_warm(source: Source, batch: Batch, pieces: Sequence[Piece]) -> bool:
    storage = source.connect()
    samples = pieces[:: -(-len(pieces) // _WARMTH_SAMPLES)]
    return all(storage.is_warm(batch.objects[p.object].path, p.start, p.start + p.length) for p in samples)


def _until(done: Callable[[float], bool], observer: Observer) -> None:
    while not done(TICK_SECONDS):
        observer.tick()


@contextmanager
def _pool(label: str, size: int) -> Iterator[ThreadPoolExecutor]:
    """A pool per source, so that a stalled one cannot starve another. It ends with its last user."""
    key = (label, size)
    with _lock:
        if key not in _pools:
            _pools[key] = ThreadPoolExecutor(size, thread_name_prefix="dask-weights-reader")
        pool = _pools[key]
        _users[key] += 1
    try:
        yield pool
    finally:
        with _lock:
            _users[key] -= 1
            last = not _users[key]
            if last:
                del _pools[key], _users[key]
        if last:
            pool.shutdown()
