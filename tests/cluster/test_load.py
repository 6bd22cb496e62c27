import json
from concurrent.futures import ThreadPoolExecutor

import dask
import ml_dtypes
import numpy as np
import psutil
import pytest

import dask_weights as dw
from tests.support.checkpoints import assert_shards, llama, save
from tests.support.servers import http_server, shared_s3


@pytest.mark.parametrize("layout", [{"tp": 4}, {"pp": 4}, {"tp": 2, "pp": 2}, {"tp": 2, "dp": 2}])
def test_each_rank_holds_its_slices_on_a_worker_of_its_own(tiny, client, layout):
    with dw.load(tiny[0], client=client, **layout) as model:
        assert_shards(model.run(dict), tiny[1], tp=layout.get("tp", 1), pp=layout.get("pp", 1))
        where = model.run(lambda shard: (shard.rank, __import__("distributed").get_worker().address))
        assert where == list(enumerate(model.plan.participating_nodes))


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("form", ["plain", "model.zarr"])
@pytest.mark.parametrize("storage", ["path", "http", "s3"])
def test_every_source_gives_the_same_shards_and_its_plan(medium, client, storage, form, fast_paths):
    root, tensors = medium
    with (
        http_server(root) as server,
        dask.config.set({"weights.fast-paths": fast_paths, "weights.task-bytes": "2MB"}),
    ):
        source, options = {"path": root / form, "http": f"{server.url}/{form}"}.get(storage), None
        if storage == "s3":
            source, options = shared_s3().upload(root / form, f"weights/load/{form}"), shared_s3().options
        with dw.load(source, tp=2, pp=2, client=client, storage_options=options) as model:
            assert_shards(model.run(dict), tensors, tp=2, pp=2, kv_heads=4)
            plan, stats = model.plan, model.stats
    assert stats.bytes_transferred == plan.bytes_to_read
    assert stats.bytes_placed == plan.bytes_kept
    assert (stats.successful_loads, stats.failed_loads) == (sum(rank.tasks for rank in plan.ranks), 0)
    assert stats.bytes_verified == (stats.bytes_transferred if form == "model.zarr" else 0)
    assert ("unverified" in plan.summary()) == (form == "plain")
    assert form == "plain" or stats.bytes_transferred <= 1.05 * plan.bytes_kept


def test_with_no_sizes_a_load_is_pipelined_over_the_workers(tiny, client):
    with client.as_current(), dw.load(tiny[0]) as model:
        assert model.client is client
        assert_shards(model.run(dict), tiny[1], pp=4)


def test_a_cast_changes_floating_tensors_only(tmp_path, client):
    tensors, config = llama()
    save(tmp_path, tensors | {"steps": np.arange(3)}, config)
    with dw.load(tmp_path, tp=2, dtype="bf16", client=client) as model:
        shards = model.run(dict)
    assert [shard.pop("steps").tolist() for shard in shards] == [[0, 1, 2]] * 2
    assert_shards(shards, {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}, tp=2)


def test_ranks_share_a_worker_only_when_asked_to(tiny, client):
    with pytest.raises(dw.ClusterError, match="needs 8 ranks"):
        dw.load(tiny[0], tp=4, pp=2, client=client)
    with dw.load(tiny[0], tp=4, pp=2, ranks_per_device=2, client=client) as model:
        assert_shards(model.run(dict), tiny[1], tp=4, pp=2)


def test_statistics_describe_the_cut(tiny_store, client):
    with dw.load(tiny_store[0], tp=2, client=client) as model:
        stats, parallel = model.stats, model.tensor_parallel_stats(rank=1)
        assert model.run(lambda shard: shard.stats.bytes_transferred) == [87168, 87168]
    # Seven matrices in each of four layers, the embedding and the head.
    assert (parallel.total_partitions, parallel.local_partitions) == (60, 30)
    assert parallel.memory_usage_per_device == {0: 87168, 1: 87168}
    assert parallel.communication_volume == 2 * 87168 and 0 < parallel.efficiency_score <= 1
    assert set(stats.node_load_times) == set(model.plan.participating_nodes)
    assert stats.total_load_time == pytest.approx(sum(map(sum, stats.node_load_times.values())))
    assert stats.success_rate() == 1
    json.dumps(model.plan.to_dict())


def test_loads_at_the_same_time_keep_their_weights_and_statistics_apart(tiny, medium, client):
    jobs = [(tiny[0], {"tp": 4}), (medium[0] / "model.zarr", {"pp": 4})]
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda job: dw.load(job[0], client=client, **job[1]), jobs)
    with first, second:
        assert_shards(first.run(dict), tiny[1], tp=4)
        assert_shards(second.run(dict), medium[1], pp=4)
        assert [m.stats.bytes_transferred for m in (first, second)] == [
            m.plan.bytes_to_read for m in (first, second)
        ]


def test_submit_gives_futures_for_further_work(tiny, client):
    name = "lm_head.weight"
    with dw.load(tiny[0], tp=2, client=client) as model:
        halves = model.submit(lambda shard, name, scale: shard[name] * scale, name, scale=2)
        np.testing.assert_array_equal(client.submit(np.concatenate, halves).result(), tiny[1][name] * 2)


def test_a_functions_error_reaches_the_caller_with_its_rank(tiny, client):
    with dw.load(tiny[0], tp=2, client=client) as model:
        with pytest.raises(ZeroDivisionError, match="rank 1"):
            model.run(lambda shard: 1 / (shard.rank - 1))
        assert model.run(len) == [39, 39]


def test_closing_frees_the_memory_and_refuses_further_use(tmp_path, client):
    save(tmp_path, {"w": np.ones(50_000_000, np.float32)})
    model = dw.load(tmp_path, client=client)
    [pid] = model.run(lambda shard: __import__("os").getpid())
    loaded = psutil.Process(pid).memory_info().rss
    model.close()
    assert psutil.Process(pid).memory_info().rss < loaded - 190_000_000
    model.close()
    with pytest.raises(dw.ModelStateError, match="closed"):
        model.run(len)


def test_padding_is_zero_and_counts_as_placed(tmp_path, client):
    tensors, config = llama(vocab=101)
    save(tmp_path, tensors, config)
    with dw.load(tmp_path, tp=2, strategy_options={"pad_vocab_to": 64}, client=client) as model:
        head = model.run(lambda shard: shard["lm_head.weight"])[1]
        assert model.stats.bytes_placed == model.plan.bytes_kept
    np.testing.assert_array_equal(head, np.pad(tensors["lm_head.weight"][64:], ((0, 27), (0, 0))))


def test_the_plan_names_the_workers_or_else_ranks(tiny, client):
    alone = dw.plan(tiny[0], tp=2, pp=2)
    assert alone.participating_nodes == ["rank-0", "rank-1", "rank-2", "rank-3"] and alone.total_layers == 4
    assert alone.summary().splitlines()[-4].split()[:8] == [
        "3",
        "rank-3",
        "auto",
        "2-3",
        "20",
        "42.6",
        "KiB",
        "42.6",
    ]
    placed = dw.plan(tiny[0], tp=2, pp=2, client=client)
    assert set(placed.participating_nodes) == set(client.nthreads())
    assert [slices for _, slices in placed.distributions] == [slices for _, slices in alone.distributions]
    assert dw.LoadDistributionPlan(alone.distributions, 4).bytes_kept == alone.bytes_kept
