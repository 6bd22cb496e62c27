"""The pool of reader threads that all of a process's tasks share, so that one task thread is enough."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from dask_weights import native
from dask_weights.errors import CancelledError
from dask_weights.memory.destination import Destination
from dask_weights.progress import TaskContext
from dask_weights.transfer.batch import Batch
from dask_weights.transfer.fetching import Fetcher
from dask_weights.transfer.files import FileReader
from dask_weights.transfer.pieces import ENCODED, Pieces, tabulated
from dask_weights.transfer.placing import PieceWriter
from dask_weights.transfer.requests import byte_ranges, warm_requests
from dask_weights.transfer.source import Source

TICK_SECONDS = 0.5
_WARMTH_SAMPLES = 6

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
    """Carry out the items in parallel. On return, with or without an error, nothing writes any more."""
    # What goes into the cache under a digest must have that digest, whatever this load asked for.
    verify = source.verify or source.cache_dir is not None
    with tabulated(batch.items, destination, min(source.piece_bytes, request_bytes), verify) as pieces:
        if len(pieces):
            _read_pieces(source, batch, pieces, destination, context, request_bytes, observer or Observer())


def _read_pieces(
    source: Source,
    batch: Batch,
    pieces: Pieces,
    destination: Destination,
    context: TaskContext,
    request_bytes: int,
    observer: Observer,
) -> None:
    fast = source.policy.fast_paths
    files = fast and native.compiled is not None and source.cache_dir is None
    warm = files and source.local and _is_warm(source, batch, pieces)
    # Reading from memory waits for nothing, and more threads than cores only spoil the CPU's caches.
    size = max(1, int(source.cores)) if warm else source.readers
    queue = deque(
        warm_requests(pieces, size) if warm else byte_ranges(pieces, range(len(pieces)), request_bytes)
    )
    # Mirrors share the work, unless it costs this host nothing or they would bring the gaps of a column cut.
    files = files and (warm or not source.mirrors or any(item.strided for item in batch.items))
    emptied = threading.Event()

    def drain() -> None:
        try:
            with destination.writer(context) as writer:
                reader = FileReader(source, pieces, destination, context, warm) if files else None
                placer = PieceWriter(pieces, destination, writer, context, fast)
                fetcher = Fetcher(source, batch, pieces, placer, reader, context)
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


def _is_warm(source: Source, batch: Batch, pieces: Pieces) -> bool:
    storage, samples = source.connect(), range(0, len(pieces), -(-len(pieces) // _WARMTH_SAMPLES))
    return ENCODED not in pieces.ways and all(
        storage.is_warm(batch.objects[pieces.object[piece]].path, pieces.start[piece], pieces.stop[piece])
        for piece in samples
    )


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
