"""A scheduler that goes, and nodes that lack the package or have another version of it."""

import time
from contextlib import suppress
from pathlib import Path

import pytest

import dask_weights as dw
from tests.support.checkpoints import assert_shards
from tests.support.clusters import midway, private_cluster, wait_until


def test_a_scheduler_that_dies_ends_the_load_at_once_and_its_workers_free_it(link):
    def arenas():
        count = 0
        for worker in workers:
            with suppress(OSError):  # it has exited
                count += Path(f"/proc/{worker.pid}/maps").read_text().count("memfd:")
        return count

    def strike(nodes):
        seen.update(arenas=arenas(), at=time.monotonic())
        cluster.scheduler.kill()

    with private_cluster(2) as cluster:
        workers, seen = [cluster.process(address) for address in cluster.workers], {}
        with pytest.raises(dw.ClusterError, match="scheduler"):
            dw.load(f"{link.url}/plain", pp=2, name="m", client=cluster.client, progress=midway(link, strike))
        assert time.monotonic() - seen["at"] < 10 and seen["arenas"] > 0
        wait_until(lambda: not arenas())


def test_a_model_whose_scheduler_was_replaced_says_so(tiny):
    with private_cluster(1) as cluster:
        model = dw.load(tiny[0], client=cluster.client)
        cluster.scheduler.kill()
        with pytest.raises(dw.ClusterError, match="scheduler"):
            model.run(len)

        cluster.scheduler.wait(30)
        cluster.start_scheduler(port=int(cluster.address.rpartition(":")[2]))
        wait_until(lambda: cluster.client.status == "running")
        with pytest.raises(dw.ClusterError, match="scheduler"):
            model.health()
        model.close()
        cluster.add_workers()
        assert_shards(dw.load(tiny[0], client=cluster.client).run(dict), tiny[1])


def test_a_frozen_scheduler_ends_the_load_and_frees_it_when_it_thaws(link):
    with private_cluster(2) as cluster:
        froze = []
        progress = midway(link, lambda nodes: (cluster.scheduler.suspend(), froze.append(time.monotonic())))
        with pytest.raises(dw.ClusterError, match="did not answer in time"):
            dw.load(f"{link.url}/plain", pp=2, client=cluster.client, progress=progress, timeout=4)
        assert time.monotonic() - froze[0] < 8
        cluster.scheduler.resume()
        assert cluster.await_clean() == {}


def test_models_are_found_by_name_after_the_cluster_was_restarted(tiny):
    with private_cluster(1) as cluster:
        before = dw.load(tiny[0], client=cluster.client)
        cluster.client.restart(wait_for_workers=False)
        assert before.health().lost_ranks == [0]
        cluster.add_workers()
        dw.load(tiny[0], name="after", client=cluster.client)
        assert [model["name"] for model in dw.resident_models(scheduler=cluster.address)] == ["after"]


def uninstaller():
    def uninstall():  # nested, so that it travels by value
        import sys

        sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("dask_weights")))

    return uninstall


def downgrader():
    def downgrade():
        import sys

        for name, module in sys.modules.items():
            if name.startswith("dask_weights") and "__version__" in vars(module):
                module.__version__ = "0.0.1"

    return downgrade


def test_nodes_without_this_version_are_named_before_anything_is_read(tiny):
    install = f"Install dask-weights {dw.__version__} on the scheduler and on every worker"
    with private_cluster(2) as cluster:
        client, odd = cluster.client, max(cluster.workers)
        client.run(downgrader(), workers=[odd])
        with pytest.raises(dw.ClusterError, match=f"Worker {odd} has dask-weights 0.0.1. {install}"):
            dw.load(tiny[0], client=client)
        client.run(uninstaller(), workers=[odd])
        with pytest.raises(dw.ClusterError, match=f"Worker {odd} cannot run dask-weights.*{install}"):
            dw.load(tiny[0], client=client)

        client.run_on_scheduler(downgrader())
        with pytest.raises(dw.ClusterError, match=f"The scheduler has dask-weights 0.0.1. {install}"):
            dw.load(tiny[0], client=client)
        assert [load["world_size"] for load in dw.telemetry_of(client=client)["loads"]] == [0, 0]
        client.run_on_scheduler(uninstaller())
        with pytest.raises(dw.ClusterError, match=f"The scheduler cannot run dask-weights.*{install}"):
            dw.load(tiny[0], client=client)
