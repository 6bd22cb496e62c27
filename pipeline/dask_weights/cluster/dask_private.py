"""What we use of Dask that it does not promise to keep. Its tests fail first when that changes."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

NODE_LOST = "node lost"


async def finished(future: Any) -> None:
    """Wait without a fetch, which hangs on a frozen worker. `distributed.wait` needs a default client."""
    await future._state.wait()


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


def dependency_transfer_seconds(worker: Any) -> float:
    """How long the worker spent fetching the running task's inputs from other workers."""
    task = worker.state.tasks.get(worker.get_current_task())
    spans = [span for dependency in list(task.dependencies) for span in dependency.startstops] if task else []
    return max((span["stop"] - span["start"] for span in spans if span["action"] == "transfer"), default=0.0)
