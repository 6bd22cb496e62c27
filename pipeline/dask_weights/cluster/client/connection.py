"""The Dask client that a loader works through, and the way onto its event loop."""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import dask.config

from dask_weights.cluster.client.local_cluster import LocalWorkers
from dask_weights.cluster.dask_private import close_client, open_client
from dask_weights.config import Tuning
from dask_weights.errors import ClusterError, ConfigError, ModelStateError
from dask_weights.storage.secrets import redact

T = TypeVar("T")

_START_SECONDS = 120.0
_CLEAN_UP_SECONDS = 15.0


class Connection:
    """Closing it closes only what it opened."""

    def __init__(self, client: Any, owned: ExitStack | None = None, owns_cluster: bool = False) -> None:
        self.client, self.owns_cluster = client, owns_cluster
        self._owned, self._pid = owned, os.getpid()
        if owned is not None:
            atexit.register(self.close)

    @classmethod
    def existing(cls, client: Any = None, scheduler: str | None = None) -> Connection | None:
        """To `client`, `scheduler`, the current Client or Dask's configured scheduler, if there is one."""
        if client is not None and scheduler is not None:
            raise ConfigError("Give client= or scheduler=, not both.")
        if client is None and scheduler is None and "distributed" in sys.modules:
            with suppress(ValueError):
                client = sys.modules["distributed"].Client.current()
        if client is not None:
            if not hasattr(client, "run_on_scheduler"):
                raise ConfigError(f"client must be a distributed.Client, not a {type(client).__name__}.")
            return cls(client)
        scheduler = scheduler or dask.config.get("scheduler-address", None)
        if scheduler is None:
            return None

        where = {"scheduler_file": scheduler} if scheduler.endswith(".json") else {"address": scheduler}
        owned = ExitStack()
        try:
            if "scheduler_file" in where:
                os.stat(scheduler)  # the Client would wait for it without end
            client = open_client(**where)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise unreachable(scheduler, error) from None
        owned.callback(close_client, client)
        return cls(client, owned)

    @classmethod
    def local(cls, processes: LocalWorkers, workers: int, gpus: int, tuning: Tuning) -> Connection:
        """To a new cluster on loopback, which takes over `processes`. Worker n has GPU n as its first."""
        with ExitStack() as owned:
            owned.callback(processes.close)
            from distributed import LocalCluster, Security

            security = Security()

            cluster = LocalCluster(
                n_workers=0,
                host="127.0.0.1",
                protocol="tls://" if security.require_encryption else "tcp://",
                security=security,
                dashboard_address=f"127.0.0.1:{_dashboard_port()}" if tuning.dashboard else None,
                scheduler_kwargs={}
                if tuning.dashboard
                else {"dashboard_address": "127.0.0.1:0", "dashboard": False},
                silence_logs=logging.ERROR,
            )
            owned.callback(cluster.close)
            owned.callback(processes.close)  # before the scheduler goes, which they would complain of
            processes.start(
                cluster.scheduler_address, [_gpu_order(n, gpus) for n in range(workers)], dask.config.config
            )
            client = open_client(cluster)
            owned.callback(close_client, client)
            deadline = time.monotonic() + _START_SECONDS
            while len(cluster.scheduler.running) < workers:
                if not processes.alive or time.monotonic() > deadline:
                    raise ClusterError("The local workers did not start; their own error, if any, is above.")
                time.sleep(0.005)
            return cls(client, owned.pop_all(), owns_cluster=True)

    @property
    def usable(self) -> bool:
        return bool(self.client.status == "running")

    def call(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run `work` on the client's loop: awaitable for an asynchronous client, and else its result."""
        if self.client.asynchronous:
            return work
        if not self.usable:
            work.close()
            raise ClusterError("The Dask client is closed, or has lost its scheduler.")
        loop, ended = self.client.loop.asyncio_loop, threading.Event()
        tasks: list[asyncio.Future[Any]] = []

        def begin() -> None:
            tasks.append(background(work))
            tasks[0].add_done_callback(lambda _: ended.set())

        try:
            loop.call_soon_threadsafe(begin)
            while not ended.wait(1) and loop.is_running():
                pass
        except BaseException:  # Ctrl-C: the work frees what it took before the caller goes on
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else ended.set())
                ended.wait(_CLEAN_UP_SECONDS)
            raise
        if not ended.is_set() or tasks[0].cancelled():
            raise ClusterError("The Dask client was closed meanwhile.")
        return tasks.pop().result()

    async def awaited(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run `work` on the client's loop, from any loop."""
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)
        )

    def close(self) -> None:
        # A forked child inherits the exit handler, but the cluster is its parent's.
        if self._owned is not None and os.getpid() == self._pid:
            atexit.unregister(self.close)
            self._owned.close()


async def ask(scheduler: Any, op: str, seconds: float, **fields: Any) -> Any:
    """Call a handler of our scheduler plugins. `scheduler` is an RPC to it, such as `client.scheduler`."""
    if scheduler is None:
        raise ClusterError("The Dask client is closed, or has lost its scheduler.")
    try:
        answer = await asyncio.wait_for(getattr(scheduler, f"weights_{op}")(**fields), seconds)
    except (OSError, RuntimeError) as error:  # RuntimeError: the client's connections were closed
        raise unreachable(scheduler.address, error) from None
    if answer is None:  # Dask's reply where it has no such handler
        raise ClusterError("The Dask scheduler was replaced, and its models went with it. Load again.")
    if isinstance(answer, dict) and "error" in answer:
        raise ModelStateError(answer["error"])
    return answer


def background(work: Any) -> asyncio.Future[Any]:
    """A task whose error is not logged if nobody waits for it any more."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


async def in_own_thread(function: Callable[[], T]) -> T:
    """For reading storage, which may stall: a client cannot close while its loop's own threads are busy."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="dask-weights-planner", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def unreachable(address: str, error: Exception) -> ClusterError:
    cause = str(error) or "it did not answer in time"
    return ClusterError(redact(f"Cannot reach the Dask scheduler at {address}: {cause}. Check the address."))


def _gpu_order(worker: int, gpus: int) -> dict[str, str]:
    if not gpus:
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:gpus] if listed else [str(number) for number in range(gpus)]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[worker % gpus :] + names[: worker % gpus])}


def _dashboard_port() -> int:
    """Dask's usual port, or any if that is taken."""
    try:
        socket.create_server(("127.0.0.1", 8787)).close()
    except OSError:
        return 0
    return 8787
