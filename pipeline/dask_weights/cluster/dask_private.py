"""What we use of Dask that it does not promise to keep. Its tests fail first when that changes."""

from __future__ import annotations

import logging
from collections import defaultdict
from typing import Any

NODE_LOST = "node lost"


async def finished(future: Any) -> None:
    """Wait without a fetch, which hangs on a frozen worker. `distributed.wait` needs a default client."""
    await future._state.wait()


def open_client(*args: Any, **options: Any) -> Any:
    """A Client that is not the default one, and that leaves nothing behind if it cannot connect.

    Dask's own would keep its thread, and be closed by the garbage collector. That takes a lock which all
    clients share, so it deadlocks if the collection comes while another client is starting.
    """
    from distributed import Client

    client = Client.__new__(Client)
    try:
        Client.__init__(client, *args, set_as_default=False, **options)
    except BaseException:
        if hasattr(client, "_loop_runner"):
            close_client(client)
        raise
    return client


def close_client(client: Any, **options: Any) -> None:
    """End its thread too, which `close` does not once the client has given up on its scheduler."""
    try:
        client.close(**options)
    finally:
        client._loop_runner.stop()


def worker_threshold(worker: Any) -> tuple[int, float] | None:
    """A worker's memory limit, and the part of it at which it is paused or killed."""
    import dask.config

    manager = worker.memory_manager
    kill = dask.config.get("distributed.worker.memory.terminate", False) if worker.nanny else False
    fractions = [fraction for fraction in (manager.memory_pause_fraction, kill) if fraction]
    return (manager.memory_limit, min(fractions)) if manager.memory_limit and fractions else None


def cancel_on_scheduler(scheduler: Any, key: Any, message: str) -> None:
    """Cancel a task, and all that depend on it, for every client that waits for them."""
    # `stimulus_cancel` fails on a task that only other tasks wait for.
    wanted, seen = defaultdict(list), set()
    pending = [scheduler.tasks[key]] if key in scheduler.tasks else []
    while pending:
        task = pending.pop()
        if task not in seen:
            seen.add(task)
            pending += task.dependents
            for client in task.who_wants or ():
                wanted[client.client_key].append(task.key)
    for client, keys in wanted.items():
        scheduler.client_send(
            client, {"op": "cancelled-keys", "keys": keys, "reason": NODE_LOST, "msg": message}
        )
        scheduler.client_releases_keys(keys=keys, client=client, stimulus_id="dask-weights-node-lost")


def silence(scheduler: Any, ws: Any) -> float:
    """Seconds since a worker was heard from, less what a large cluster adds between heartbeats."""
    from distributed.metrics import time
    from distributed.scheduler import heartbeat_interval

    slower = heartbeat_interval(len(scheduler.workers)) - heartbeat_interval(1)
    return float(max(0.0, time() - ws.last_seen - slower))


def span_of(scheduler: Any, key: Any) -> str | None:
    return scheduler.tasks[key].group.span_id  # type: ignore[no-any-return]


def forget_span(scheduler: Any, identity: str, prefix: str) -> bool:
    """Drop a span that has ended, stands alone and holds only tasks whose keys begin with `prefix`."""
    spans = scheduler.extensions["spans"]
    span = spans.spans[identity]
    if span.id != identity or span.parent or span.children or not span.done:
        return False
    if not all(group.name.startswith(prefix) for group in span.groups):
        return False
    spans.root_spans.remove(span)
    for index, name in ((spans.spans_search_by_name, span.name), (spans.spans_search_by_tag, span.name[0])):
        index[name].remove(span)
        if not index[name]:
            del index[name]
    # A late heartbeat may name the span, and fails if it is unknown. So its id stays, leading to a sink.
    if prefix not in spans.spans:
        spans.spans[prefix] = type(span)((prefix,), prefix, None, scheduler.total_nthreads_history)
    spans.spans[identity] = spans.spans[prefix]
    return True


def forget_span_metrics(worker: Any, span: str) -> None:
    for metrics in (worker.digests_total, worker.digests_max, worker.digests or {}):
        for key in [key for key in metrics if isinstance(key, tuple) and key[1:2] == (span,)]:
            del metrics[key]


def dependency_transfer_seconds(worker: Any) -> float:
    """How long the worker spent fetching the running task's inputs from other workers."""
    task = worker.state.tasks.get(worker.get_current_task())
    spans = list(task.startstops) if task else []  # Dask books a transfer on the task that it was for
    return max((span["stop"] - span["start"] for span in spans if span["action"] == "transfer"), default=0.0)


def flatten_logged_errors(worker: Any) -> bool:
    """Turn the tracebacks in a worker's log into text. True if there were any.

    The log keeps its records, and the frames of a transfer that failed hold the blocks that it carried.
    """
    records = [record for record in list(worker._deque_handler.deque) if record.exc_info]
    for record in records:
        record.exc_text = record.exc_text or logging.Formatter().formatException(record.exc_info)
        record.exc_info = None
    return bool(records)
