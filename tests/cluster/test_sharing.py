"""Each byte is read once for the whole cluster, as counted at the server."""

import dask
import pytest

import dask_weights as dw
from tests.support.checkpoints import assert_shards, expected_shard, llama, save
from tests.support.proxy import fault_proxy
from tests.support.servers import http_server, shared_s3


@pytest.mark.parametrize(
    ("form", "layout"),
    [
        ("model.zarr", {"dp": 4}),
        ("plain", {"tp": 4}),
        ("plain", {"tp": 2, "dp": 2}),
        ("model.zarr", {"tp": 8}),
    ],
)
def test_s3_sends_the_checkpoint_once(medium, client, form, layout):
    root, tensors = medium
    s3 = shared_s3()
    source = s3.upload(root / form, f"weights/sharing/{form}")
    with (
        fault_proxy(s3.endpoint) as proxy,
        dask.config.set({"weights.block-bytes": "1MiB", "weights.staging-bytes": "4MiB"}),
    ):
        options = {"client": client, "storage_options": s3.options_via(proxy.url), "ranks_per_device": 2}
        with dw.load(source, **options, **layout) as model:
            assert_shards(model.run(dict), tensors, tp=layout.get("tp", 1), kv_heads=4)
            assert proxy.bytes_sent <= 1.05 * sum(tensor.nbytes for tensor in tensors.values())
            assert model.stats.bytes_from_peers == sum(rank.bytes_from_peers for rank in model.plan.ranks) > 0
            assert "Sharing reads between ranks is on" in model.plan.summary()


def test_a_tied_embedding_is_read_once_for_both_stages_and_cast_on_each(tmp_path, client):
    tensors, config = llama(tied=True)
    name = "model.embed_tokens.weight"
    with (
        http_server(save(tmp_path, tensors, config)) as server,
        dw.load(server.url, pp=2, dtype="float64", client=client) as model,
    ):
        assert model.stats.bytes_transferred == sum(tensor.nbytes for tensor in tensors.values())
        for embedding in model.run(lambda shard: shard[name]):
            assert embedding.dtype == "float64" and (embedding == tensors[name]).all()


def test_without_sharing_each_replica_reads_for_itself(tiny, client):
    with http_server(tiny[0]) as server, dw.load(server.url, dp=3, share=False, client=client) as model:
        assert model.stats.bytes_transferred == 3 * sum(t.nbytes for t in expected_shard(tiny[1], 0).values())
        assert model.stats.bytes_from_peers == 0
