"""What we use of Dask's private parts. After an upgrade of Dask, these fail first."""

import asyncio
import time
from concurrent.futures import CancelledError

import pytest
from distributed import get_worker

from dask_weights.cluster import dask_private
from tests.support.clusters import private_cluster, wait_until


@pytest.fixture(scope="module")
def cluster():
    with private_cluster(2, memory_limit="2GiB") as cluster:
        yield cluster


def test_finished_waits_for_a_result_or_an_error_without_raising_it(cluster):
    futures = [cluster.client.submit(time.sleep, 0.2), cluster.client.submit(divmod, 1, 0)]

    async def statuses():
        await asyncio.gather(*map(dask_private.finished, futures))
        return [future.status for future in futures]

    assert cluster.client.sync(statuses) == ["finished", "error"]


def test_the_threshold_is_where_dask_pauses_and_none_without_a_limit(cluster):
    def thresholds(dask_worker):
        found, manager = [dask_private.worker_threshold(dask_worker)], dask_worker.memory_manager
        limit, manager.memory_limit = manager.memory_limit, None
        found.append(dask_private.worker_threshold(dask_worker))
        manager.memory_limit = limit
        return found

    for limited, unlimited in cluster.client.run(thresholds).values():
        assert tuple(limited) == (2 << 30, 0.8) and unlimited is None


def test_a_task_that_is_given_up_is_cancelled_and_what_depends_on_it_fails_as_after_any_error(cluster):
    def on_scheduler(function):
        return cluster.client.run_on_scheduler(lambda dask_scheduler: function(dask_scheduler))

    inner = cluster.client.submit(int, key="inner", workers=["nobody"])
    outer = cluster.client.submit(str, inner)
    wait_until(lambda: on_scheduler(lambda scheduler: len(scheduler.tasks) == 2))
    on_scheduler(lambda scheduler: dask_private.fail_on_scheduler(scheduler, "inner", "It is gone."))
    for future in (inner, outer):
        with pytest.raises(CancelledError, match="It is gone"):
            future.result(30)
    wait_until(inner.cancelled)
    assert outer.status == "error"


def test_a_running_task_can_tell_that_nobody_waits_for_it_any_more(cluster, tmp_path):
    def linger():
        worker = get_worker()
        while dask_private.is_wanted(worker, worker.get_current_task()):
            (tmp_path / "begun").touch()
            time.sleep(0.01)
        (tmp_path / "ended").touch()

    future = cluster.client.submit(linger)
    wait_until((tmp_path / "begun").exists)
    assert not (tmp_path / "ended").exists()
    future.release()
    wait_until((tmp_path / "ended").exists)


def test_silence_grows_while_a_worker_is_frozen_and_ends_when_it_thaws(cluster):
    node = min(cluster.workers)

    def silence(dask_scheduler):
        return dask_private.silence(dask_scheduler, dask_scheduler.workers[node])

    cluster.process(node).suspend()
    try:
        wait_until(lambda: cluster.client.run_on_scheduler(silence) > 1)
    finally:
        cluster.process(node).resume()
    wait_until(lambda: cluster.client.run_on_scheduler(silence) < 0.5)
