import asyncio
import subprocess
import sys
from concurrent.futures import CancelledError

import dask
import psutil
import pytest
from distributed import Client

import dask_weights as dw
from tests.support.checkpoints import assert_shards


def loader_of(source, client=None, **sizes):
    return dw.DistributedWeightLoader(dw.WeightLoadingConfig(source), dw.DistributedConfig(**sizes), client)


def test_a_loader_starts_a_cluster_on_loopback_and_leaves_no_process(tiny):
    before = set(psutil.Process().children(recursive=True))
    with dask.config.set({"weights.dashboard": False}):
        loader = loader_of(tiny[0], tp=2)
    assert loader.get_stats() == dw.DistributedStats()
    asyncio.run(loader.initialize())
    assert [node.host for node in loader.nodes] == ["127.0.0.1"] * 2
    started = set(psutil.Process().children(recursive=True)) - before
    listening = [c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}

    model = loader.load()
    assert_shards(model.run(dict), tiny[1], tp=2)
    assert loader.get_stats() == model.stats
    loader.close()

    assert not any(process.is_running() for process in started)
    assert loader.get_stats().bytes_transferred == model.plan.bytes_to_read


def test_a_script_needs_no_main_guard(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import dask_weights as dw\nprint(dw.load({str(tiny[0])!r}, pp=2).run(lambda s: dw and len(s)))"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[19, 20]\n", "")


def test_with_an_asynchronous_client_everything_is_awaitable(tiny, client):
    async def main():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as own:
            loader = loader_of(tiny[0], own, tp=2)
            await loader.initialize()
            model = await loader.load()
            assert_shards(await model.run(dict), tiny[1], tp=2)
            assert await own.gather(model.submit(len)) == [39, 39]
            assert await model.health() and loader.get_stats().successful_loads == 2
            await loader.close()
            async with await dw.load(tiny[0], pp=2, client=own) as second:
                assert await second.run(len) == [19, 20]
            assert model.closed and second.closed

    asyncio.run(main())


def test_the_graph_is_a_delayed_for_each_rank_that_does_nothing_until_computed(tiny, client):
    with loader_of(tiny[0], client, tp=2, pp=2) as loader:
        graph = loader.graph()
        assert len(graph) == 4 and loader.get_stats().bytes_transferred == 0

        refs = dask.compute(*graph, scheduler=client)

        shards = [client.submit(lambda ref: dict(ref.shard()), ref, workers=[ref.node]) for ref in refs]
        assert_shards(client.gather(shards), tiny[1], tp=2, pp=2)
        read = loader.get_stats().bytes_transferred
        model = loader.load()
        assert read == model.stats.bytes_transferred == model.plan.bytes_to_read
        assert_shards(model.run(dict), tiny[1], tp=2, pp=2)


def test_a_task_that_takes_a_ref_runs_where_its_shard_is(tiny, client):
    def rank_of(ref, *_):
        return ref.shard().rank

    with loader_of(tiny[0], client, tp=2, pp=2) as loader:
        graph = loader.graph()
        # Dask would take a task to the larger of its inputs.
        bait = client.submit(bytes, 20 << 20, workers=[loader.nodes[0].address])
        lazy = [dask.delayed(rank_of)(ref, bait) for ref in graph]
        assert dask.compute(*lazy, scheduler=client) == (0, 1, 2, 3)
        futures = client.compute(graph)
        for refs in (futures, client.gather(futures), futures):
            assert client.gather([client.submit(rank_of, ref, bait, pure=False) for ref in refs]) == [
                0,
                1,
                2,
                3,
            ]

        assert client.submit(lambda *refs: len(refs), *futures).result() == 4
        elsewhere = client.submit(rank_of, futures[0], workers=[futures[1].result().node])
        with pytest.raises(dw.ModelStateError, match="running elsewhere"):
            elsewhere.result()
        gone = futures[0].result()._replace(node="a worker that has left")
        with pytest.raises(CancelledError, match="lost with worker a worker that has left"):
            client.submit(rank_of, gone).result(30)


def test_a_bad_source_is_refused_before_a_cluster_is_left_running(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(dw.WeightsError, match="nothing-here"):
        dw.load(tmp_path / "nothing-here", tp=2)
    assert set(psutil.Process().children(recursive=True)) <= before
