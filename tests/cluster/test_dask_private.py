"""What we use of Dask's private parts. After an upgrade of Dask, these fail first."""

import asyncio
import time
from concurrent.futures import CancelledError

import dask
import numpy as np
import pytest
from distributed import get_worker, span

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


def test_cancelling_an_inner_task_tells_the_client_that_waits_for_its_dependent(cluster):
    with dask.annotate(workers=["nobody"]):
        inner = dask.delayed(int)(dask_key_name="inner")
    outer = cluster.client.compute(dask.delayed(str)(inner), optimize_graph=False)
    wait_until(
        lambda: cluster.client.run_on_scheduler(lambda dask_scheduler: "inner" in dask_scheduler.tasks)
    )
    cluster.client.run_on_scheduler(
        lambda dask_scheduler: dask_private.cancel_on_scheduler(dask_scheduler, "inner", "It is gone.")
    )
    with pytest.raises(CancelledError, match="It is gone"):
        outer.result(30)
    assert not cluster.client.run_on_scheduler(lambda dask_scheduler: "inner" in dask_scheduler.tasks)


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


def test_the_time_to_fetch_a_dependency_is_found_only_where_one_was_fetched(cluster):
    def seconds(_):
        return dask_private.dependency_transfer_seconds(get_worker())

    here, there = cluster.workers
    data = cluster.client.submit(np.ones, 1 << 20, workers=[here])
    near, far = (cluster.client.submit(seconds, data, workers=[at], pure=False) for at in (here, there))
    assert near.result() == 0 and far.result() > 0


def test_a_forgotten_span_is_gone_and_a_late_heartbeat_for_it_does_no_harm(cluster):
    def forget(key, prefix, dask_scheduler):
        spans, identity = dask_scheduler.extensions["spans"], dask_private.span_of(dask_scheduler, key)
        forgotten = dask_private.forget_span(dask_scheduler, identity, prefix)
        spans.heartbeat(None, {("execute", identity, "ours", "thread-cpu", "seconds"): 1.0})
        listed = [span.id for span in spans.merge_all().children]
        return forgotten, identity in listed, "old" in spans.spans_search_by_tag

    def has_metrics(dask_worker):
        return any(identity in key for key in [*dask_worker.digests_total, *dask_worker.digests_max])

    client = cluster.client
    client.submit(abs, 1).result()  # so that a span remains
    with span("old") as identity:
        future = client.submit(abs, -2, key="ours-1")
    future.result()
    assert tuple(client.run_on_scheduler(forget, future.key, "theirs-")) == (False, True, True)
    assert tuple(client.run_on_scheduler(forget, future.key, "ours")) == (True, False, False)

    assert any(client.run(has_metrics).values())
    client.run(lambda dask_worker: dask_private.forget_span_metrics(dask_worker, identity))
    assert not any(client.run(has_metrics).values())
