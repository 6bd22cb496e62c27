import json

import pytest

import dask_weights as dw
from dask_weights.telemetry.record import LoadRecord
from dask_weights.telemetry.statistics import distributed_stats, tensor_parallel_stats
from tests.support.telemetry import description, event, node


@pytest.fixture
def snapshot():
    record = LoadRecord(description(ranks=2, layers=1, layer_bytes=100))
    seconds = {"read": 1, "peer": 2, "upload": 4, "decode": 8, "verify": 16, "cast": 32, "place": 64}
    record.apply(event(0, {f"seconds:{phase}": s for phase, s in seconds.items()}, task=(10, 11)))
    record.apply(event(0, {"source_bytes": 150, "verified_bytes": 120, "retry:timeout": 2}, task=(11, 14)))
    record.apply(event(1, {"retry:timeout": 1, "retry:reset": 1}, task=(20, 20.5, "It broke.")))
    record.apply(event(1, {"peer_bytes": 100, "cache_hits": 3, "cache_misses": 1}, task=(21, 22)))
    return record.snapshot()


def test_fresh_statistics_and_their_rates_are_zero():
    assert not any(dw.DistributedStats().to_dict().values())
    assert not any(dw.TensorParallelismStatistics().to_dict().values())


def test_statistics_can_be_built_in_the_order_of_their_fields():
    stats = dw.DistributedStats(3, 1, 6.0, {"a": [6.0]}, 10, 9, 1, 3, {"timeout": 2})
    assert (stats.average_load_time(), stats.success_rate(), stats.cache_hit_rate()) == (2, 0.75, 0.25)
    assert (stats.bytes_transferred, stats.bytes_verified, stats.retries_by_cause) == (10, 9, {"timeout": 2})


def test_distributed_stats(snapshot):
    stats = distributed_stats(snapshot)
    assert (stats.successful_loads, stats.failed_loads, stats.total_load_time) == (3, 1, 5)
    assert stats.node_load_times == {node(0): [1, 3], node(1): [1]}
    assert (stats.bytes_transferred, stats.bytes_verified, stats.bytes_from_peers) == (150, 120, 100)
    assert stats.retries_by_cause == {"timeout": 3, "reset": 1}
    assert json.loads(json.dumps(stats.to_dict()))["cache_hit_rate"] == 0.75


def test_tensor_parallel_stats(snapshot):
    efficiency = pytest.approx(200 / 250 * 3 / 4)  # the ranks took 4 s and 2 s
    expected = dw.TensorParallelismStatistics(15, 8, 7, 56, 250, efficiency, {0: 100, 1: 100})
    assert tensor_parallel_stats(snapshot, 1) == expected


def test_a_load_that_moved_nothing_wasted_nothing():
    record = LoadRecord(description(ranks=1))
    assert tensor_parallel_stats(record.snapshot(), 0).efficiency_score == 0
    record.apply(event(0, {"cache_bytes": 100}, task=(0, 1)))
    assert tensor_parallel_stats(record.snapshot(), 0).efficiency_score == 1


def test_a_rank_that_is_not_there_is_refused(snapshot):
    with pytest.raises(dw.ConfigError, match=r"no rank 2 .* from 0 to 1"):
        tensor_parallel_stats(snapshot, 2)
