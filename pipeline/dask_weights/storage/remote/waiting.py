"""Waits for calls that cannot be interrupted, under a deadline and with an eye on the stop flag."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dask_weights.progress import TaskContext
from dask_weights.storage.retries import STOP_POLL, TIMEOUT, Fault

T = TypeVar("T")

LEAST_PROGRESS = 64 << 10  # an answer that brings less within a deadline counts as stalled
IDLE_SECONDS = 10.0

# The queues of threads that have nothing to do. A ThreadPoolExecutor would hold the GIL several times as
# long for each call, and would keep the process from exiting while a call hangs.
_idle: list[SimpleQueue[Any]] = []
os.register_at_fork(after_in_child=_idle.clear)


def call_in_thread(call: Callable[[], T], deadline: float, context: TaskContext) -> T:
    """The result of a blocking call. One that takes too long is left behind in its thread."""
    try:
        calls = _idle.pop()
    except IndexError:
        calls = SimpleQueue()
        threading.Thread(target=_serve, args=(calls,), name="weights-request", daemon=True).start()
    outcomes: SimpleQueue[tuple[Any, list[BaseException]]] = SimpleQueue()
    until = time.monotonic() + deadline
    calls.put((call, outcomes))
    while True:
        try:
            result, errors = outcomes.get(timeout=STOP_POLL)
        except Empty:
            _check(until, deadline, context)
            continue
        if errors:
            raise errors.pop()  # a name for it here would form a cycle with its traceback
        return result


def call_on_loop(loop: Any, work: Coroutine[Any, Any, T], deadline: float, context: TaskContext) -> T:
    """The result of a coroutine on fsspec's event loop. One that takes too long is cancelled."""
    future, until = asyncio.run_coroutine_threadsafe(work, loop), time.monotonic() + deadline
    try:
        while not wait([future], STOP_POLL).done:
            _check(until, deadline, context)
        return future.result()
    finally:
        future.cancel()


@contextmanager
def holding(lock: threading.Lock, context: TaskContext) -> Iterator[None]:
    """For a lock whose holder may be waiting for a server."""
    while not lock.acquire(timeout=STOP_POLL):
        context.check()
    try:
        yield
    finally:
        lock.release()


def _check(until: float, deadline: float, context: TaskContext) -> None:
    context.check()
    if time.monotonic() > until:
        raise Fault(f"the server stalled for {deadline:g} s", TIMEOUT)


def _serve(calls: SimpleQueue[Any]) -> None:
    while True:
        try:
            _run(calls, *calls.get(timeout=IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # a caller has just taken this thread
                _idle.remove(calls)
                return


def _run(calls: SimpleQueue[Any], call: Callable[[], Any], outcomes: SimpleQueue[Any]) -> None:
    result, errors = None, []
    try:
        result = call()
    except BaseException as error:
        errors.append(error)
    _idle.append(calls)
    outcomes.put((result, errors))
